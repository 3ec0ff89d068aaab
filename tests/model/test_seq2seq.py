"""An encoder and a decoder: their data, `generate`, and the two files that a client runs."""

import json
import warnings

import onnx
import onnxruntime as ort
import pytest
import safetensors.torch
import torch
from seq2seq_cases import FAMILIES, WORDS, bart, batches, made, t5
from support import TESTS, sqnr

import bittrue as bt
from bittrue.model.encoder_decoder import EncoderDecoder
from bittrue.model.padding import tokens_of

ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"


@pytest.fixture(scope="module")
def translator():
    model = made("t5")
    return model, bt.quantize(model, batches(model))


@pytest.fixture(scope="module")
def folder(translator, tmp_path_factory):
    return bt.export(translator[1], tmp_path_factory.mktemp("t5") / "out", cache=True)


def greedy(model, batch, count=8, **options):
    """The texts with their first token, and the logits of each new one."""
    options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": WORDS}
    result = model.generate(**batch, max_new_tokens=count, **options)
    return result["sequences"], torch.stack(list(result["logits"]), 1)


def greedy_from_files(folder, batch, count=8, level="ORT_ENABLE_ALL"):
    """As Optimum runs them: it keeps the encoder's keys and values from the first step."""
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    encoder, decoder = (ort.InferenceSession(folder / name, options) for name in (ENCODER, DECODER))
    (states,) = encoder.run(None, {x.name: batch[x.name].numpy() for x in encoder.get_inputs()})
    feed, rows, steps = {"encoder_hidden_states": states}, len(states), []
    for x in decoder.get_inputs():
        if x.name.startswith("past"):
            kind = {"tensor(int8)": torch.int8, "tensor(float)": torch.float32}[x.type]
            feed[x.name] = torch.zeros(rows, x.shape[1], 0, x.shape[3], dtype=kind).numpy()
        elif x.name == "encoder_attention_mask":
            feed[x.name] = batch["attention_mask"].numpy()
    tokens = torch.full((rows, 1), 2).numpy()
    for step in range(count):
        feed |= {"input_ids": tokens, "use_cache_branch": torch.tensor([step > 0]).numpy()}
        logits, *present = decoder.run(None, feed)
        for y, value in zip(decoder.get_outputs()[1:], present, strict=True):
            if not (step and ".encoder." in y.name):
                feed[y.name.replace("present", "past_key_values")] = value
        steps.append(torch.from_numpy(logits[:, -1]))
        tokens = logits[:, -1:].argmax(2)
    return torch.stack(steps, 1)


def assert_says_the_same(qmodel, folder, batch, **options):
    text, logits = greedy(qmodel, batch)
    assert torch.equal(logits, greedy_from_files(folder, batch, **options))
    assert torch.equal(logits, qmodel(**batch, decoder_input_ids=text[:, :-1]).logits)
    assert len(logits.unique()) > logits.numel() // 4
    return text, logits


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "whisper")) for n in FAMILIES]
)
def test_a_family_says_the_same_in_its_files(name, tmp_path):
    model = made(name)
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        qmodel = bt.quantize(model, batches(model))
        path = bt.export(qmodel, tmp_path / "model.onnx", cache=True)
    assert path == tmp_path / DECODER
    (batch,) = batches(model, 1, 2, 11)
    text, logits = assert_says_the_same(qmodel, tmp_path, batch)
    assert sqnr(model(**batch, decoder_input_ids=text[:, :-1]).logits, logits) > 15
    kinds = {node.op_type for node in onnx.load(tmp_path / ENCODER).graph.node}
    assert ("Scan" in kinds) == (name == "long whisper")


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_the_files_take_other_sizes_and_need_no_optimizer(translator, folder, level):
    for rows, length in (1, 1), (4, 23):
        batch = batches(translator[0], 1, rows, length)[0]
        assert_says_the_same(translator[1], folder, batch, level=level)


def test_the_folder_has_optimums_names(folder):
    session = ort.InferenceSession(folder / DECODER)
    parts = [f"{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    kept = [f"past_key_values.{layer}.{part}" for layer in (0, 1) for part in parts]
    first = ["input_ids", "encoder_hidden_states", "encoder_attention_mask"]
    assert [x.name for x in session.get_inputs()] == [*first, *kept, "use_cache_branch"]
    assert {x.type for x in session.get_inputs()[3:-1]} == {"tensor(int8)"}
    assert json.loads((folder / "config.json").read_text())["is_encoder_decoder"]
    assert json.loads((folder / "generation_config.json").read_text())["use_cache"]


def test_later_steps_do_not_project_the_encoders_states(folder):
    (branch,) = (n for n in onnx.load(folder / DECODER).graph.node if n.name == "cross_attention")
    kinds = {a.name: [node.op_type for node in a.g.node] for a in branch.attribute}
    assert kinds["then_branch"] == ["Identity"] * 4
    assert kinds["else_branch"].count("MatMulInteger") == 1  # for all four, merged


def test_generate_runs_the_encoder_once_and_each_token_once(translator, monkeypatch):
    calls, (model, qmodel) = [], translator

    def noting(usual):
        return lambda self, x, *others: (
            calls.append((usual.__name__, x.shape[1])) or usual(self, x, *others)
        )

    for name in ("encode", "step"):
        monkeypatch.setattr(EncoderDecoder, name, noting(getattr(EncoderDecoder, name)))
    greedy(qmodel, batches(model)[0], 5)
    assert calls == [("encode", 7), *[("step", 1)] * 5]


def test_beams_and_prompts_give_what_they_give_without_a_cache(translator):
    (batch,), qmodel = batches(translator[0], 1), translator[1]
    for options in {"num_beams": 3}, {"decoder_input_ids": torch.tensor([[2, 7, 9]] * 3)}:
        texts = (greedy(qmodel, batch, use_cache=flag, **options)[0] for flag in (True, False))
        assert torch.equal(*texts)


def test_verify_takes_the_folder_or_a_file_and_sees_a_change(translator, folder, tmp_path):
    model, qmodel = translator
    for path in folder, folder / ENCODER, folder / "model.onnx":
        assert bt.verify(qmodel, path, batches(model, 1)).exact
    other = bt.quantize(model, batches(model, 1, 2, 3), effort="fast")
    assert not bt.verify(other, folder, batches(model, 1)).exact


def test_the_decoders_tokens_are_the_labels_or_what_float_says(translator):
    model, qmodel = translator
    (batch,), simulation = batches(model, 1), qmodel.simulation
    said = model.generate(**batch, max_length=128)[:, :-1]
    for given in batch, tuple(batch.values()), [batch, "a label"]:
        call = simulation.call_for(given, "A batch")
        assert torch.equal(call.tensors[call.names.index("decoder_input_ids")], said)
    labels = torch.tensor([[5, 6, 1, -100, -100, -100], [7, 8, 9, 9, 5, 1], [1, *[-100] * 5]])
    call = simulation.call_for(batch | {"labels": labels}, "A batch")
    assert call.tensors[-1].tolist() == [[2, 5, 6, 1, 0, 0], [2, 7, 8, 9, 9, 5], [2, 1, 0, 0, 0, 0]]
    assert tokens_of(simulation.graph, call.tensors).sum(1).tolist() == [4, 6, 2]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["input_ids"], ["input_ids", "decoder_attention_mask"]])
def test_data_with_the_decoders_tokens_and_no_mask(keys, tmp_path):
    model, tokens = made("bart"), torch.randint(3, WORDS, (3, 5))
    more = {"decoder_attention_mask": (torch.arange(5) < torch.tensor([[5], [3], [4]])).long()}
    data = [
        {k: (x | more)[k] for k in keys} | {"decoder_input_ids": tokens} for x in batches(model)
    ]
    qmodel = bt.quantize(model, data)
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path, cache=True), data).exact
    assert_says_the_same(qmodel, tmp_path, batches(model)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"weight_bits": 4, "block_size": 16},
        {"overrides": {"decoder.block.0.layer.1": "float"}},
        {"effort": "best"},
    ],
)
def test_other_options_keep_the_caches(options, tmp_path):
    model = made("t5")
    qmodel, (batch,) = bt.quantize(model, batches(model), **options), batches(model, 1)
    bt.export(qmodel, tmp_path, cache=True)
    assert sqnr(greedy(qmodel, batch, 3)[1], greedy_from_files(tmp_path, batch, 3)) > 40


@pytest.mark.slow
def test_a_target_with_no_cache_generates_from_whole_texts(tmp_path):
    model = made("bart")
    qmodel, (batch,) = bt.quantize(model, batches(model), transformers="integer"), batches(model, 1)
    text, logits = greedy(qmodel, batch, 4)
    assert torch.equal(logits[:, -1], qmodel(**batch, decoder_input_ids=text[:, :-1]).logits[:, -1])
    with pytest.raises(bt.QuantizationError, match="cannot have a cache"):
        bt.export(qmodel, tmp_path / "out", cache=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_checkpoint_and_finetune(translator, tmp_path):
    (model, qmodel), (batch,) = translator, batches(translator[0], 1)
    bt.save(qmodel, tmp_path / "m.safetensors")
    loaded = bt.load(tmp_path / "m.safetensors", t5())
    assert torch.equal(greedy(loaded, batch)[1], greedy(qmodel, batch)[1])
    bt.finetune(loaded, batches(model, 8), steps=3)
    assert_says_the_same(loaded, bt.export(loaded, tmp_path / "out", cache=True), batch)


def test_what_a_decoder_cannot_do_is_refused(translator):
    (batch,), qmodel = batches(translator[0], 1), translator[1]
    padded = {"decoder_input_ids": torch.full((3, 2), 2)}
    padded["decoder_attention_mask"] = torch.tensor([[0, 1]] * 3)
    for options, cause in ({"output_attentions": True}, "output_attentions"), (padded, "no mask"):
        with pytest.raises(bt.QuantizationError, match=cause):
            greedy(qmodel, batch, **options)
    with pytest.raises(bt.QuantizationError, match="Calibration batch 0 has no decoder_input_ids"):
        bt.calibrate(qmodel, [{"input_ids": torch.full((1, 3), 10 * WORDS)}])


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_state_dict_from_before_they_could_generate(name):
    state = safetensors.torch.load_file(TESTS / f"data/state-{name}.safetensors")
    expected, given = state.pop("logits"), {"input_ids": torch.arange(3, 13).view(2, 5)}
    if name == "t5":
        model = t5(d_model=8, d_kv=4, d_ff=8, num_layers=1, use_cache=False)
        given["decoder_input_ids"] = torch.arange(8).view(2, 4)
    else:
        model = bart(d_model=8, decoder_layers=1, use_cache=False)
    qmodel = bt.prepare(model.eval(), given)
    qmodel.load_state_dict(state)
    assert torch.equal(qmodel(**given).logits, expected)
