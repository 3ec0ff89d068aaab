"""Causal language models: `generate`, their cache, and the file that a client decodes with."""

import copy
import json
import os
import warnings

import onnx
import onnxruntime as ort
import pytest
import tokenizers
import torch
import transformers
from language_cases import (
    FAMILIES,
    TINY,
    WORDS,
    empty_cache,
    greedy,
    greedy_from_file,
    language_model,
    texts,
)
from support import Lambda, run_file, run_file_on, sqnr, verified

import bittrue as bt
import bittrue.backends.onnx.per_token
from bittrue.exporting.client_files import write_client_files
from bittrue.ir import ops


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = language_model("llama")
    return model, bt.quantize(model, texts(), weight_bits=4, block_size=32)


@pytest.fixture(scope="module")
def llama_file(llama, tmp_path_factory):
    return bt.export(llama[1], tmp_path_factory.mktemp("llama") / "model.onnx", cache=True)


def padded_prompts():
    mask = (torch.arange(7) >= torch.tensor([[0], [3], [6]])).long()
    return texts(1, 3, 7)[0] * mask, mask


def assert_says_the_same(qmodel, path):
    prompts, mask = padded_prompts()
    text, logits = greedy(qmodel, prompts, 20, mask)
    file_text, file_logits = greedy_from_file(path, prompts, 20, mask)
    assert torch.equal(text, file_text) and torch.equal(logits, file_logits)
    assert torch.equal(logits[0], qmodel(text[:1]).logits[0, 6:-1])
    assert len(logits.unique()) > logits.numel() // 4


_OTHERS = [(name, None) for name in FAMILIES if name != "gpt2"] + [
    ("llama", "eager"),
    ("gpt2", "eager"),
]


@pytest.mark.parametrize(
    ("family", "attention"),
    [("gpt2", None), *(pytest.param(*case, marks=pytest.mark.slow) for case in _OTHERS)],
)
def test_a_family_says_the_same_in_its_file(family, attention, tmp_path):
    model = language_model(family, attention)
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        qmodel = bt.quantize(model, texts())
        path = bt.export(qmodel, tmp_path / "model.onnx", cache=True)
    (longer,) = texts(1, 2, 40)
    assert sqnr(model(longer).logits, qmodel(longer).logits) > 22
    assert_says_the_same(qmodel, path)
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "plain.onnx"), [longer]).exact


@pytest.mark.slow
def test_four_bits_say_the_same_in_their_file(llama, llama_file):
    assert_says_the_same(llama[1], llama_file)
    result = bt.verify(llama[1], llama_file, texts(2, 2, 30))
    assert result.exact and result.equal == result.values > 2 * 2 * 30 * WORDS


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_the_file_needs_no_optimizer_and_takes_any_threads(llama, llama_file, level):
    options, (prompts,) = ort.SessionOptions(), texts(1, 2, 50)
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.intra_op_num_threads = 3
    ours, theirs = (
        greedy(llama[1], prompts, 2),
        greedy_from_file(llama_file, prompts, 2, None, options),
    )
    assert torch.equal(ours[1], theirs[1])


@pytest.mark.parametrize("cpu", os.environ.get("OTHER_CPUS", "").split())
def test_other_cpus_give_the_same_bits(llama_file, cpu):
    (tokens,), session = texts(1, 2, 9), ort.InferenceSession(llama_file)
    past = [torch.from_numpy(x) for x in empty_cache(session, 2)]
    for start, stop in (0, 8), (8, 9):
        positions = torch.arange(start, stop).repeat(2, 1)
        inputs = tokens[:, start:stop].contiguous(), torch.ones(2, stop).long(), positions, *past
        here, there = run_file(llama_file, *inputs), run_file_on(cpu, llama_file, *inputs)
        assert all(map(torch.equal, here, there))
        past = here[1:]


def test_a_cache_of_other_states_gets_its_cause(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": WORDS}
    config = transformers.Lfm2Config(**sizes, layer_types=["conv", "full_attention"])
    qmodel = bt.quantize(transformers.Lfm2ForCausalLM(config).eval(), texts(2))
    with pytest.raises(bt.QuantizationError, match="has conv layers, whose state is not keys"):
        bt.export(qmodel, tmp_path / "model.onnx", cache=True)


def test_the_folder_has_optimums_names_and_one_table(llama, llama_file):
    session, kept = (
        ort.InferenceSession(llama_file),
        [f"{n}.{k}" for n in (0, 1) for k in ("key", "value")],
    )
    inputs = [
        "input_ids",
        "attention_mask",
        "position_ids",
        *(f"past_key_values.{k}" for k in kept),
    ]
    assert [x.name for x in session.get_inputs()] == inputs
    assert [x.name for x in session.get_outputs()] == ["logits", *(f"present.{k}" for k in kept)]
    past = session.get_inputs()[3]
    assert (past.type, past.shape) == (
        "tensor(int8)",
        ["batch_size", 2, "past_sequence_length", 16],
    )
    stored = onnx.load(llama_file).graph.initializer
    assert sum(sorted(x.dims) == [64, WORDS] for x in stored) == 1
    assert sum(x.data_type == onnx.TensorProto.INT4 for x in stored) == 2 * 4  # the merged layers
    assert str(llama[1].plan["lm_head.weight"].format) == "8-bit narrow per-channel"
    assert transformers.AutoConfig.from_pretrained(llama_file.parent).num_key_value_heads == 2
    assert json.loads((llama_file.parent / "generation_config.json").read_text())["use_cache"]


def test_every_product_is_an_integer_one(llama):
    kinds = [type(op) for op in llama[1].program if op.aten and op.call.op == "linear"]
    assert kinds == [ops.TokenLinear] * 15
    assert "TokenProduct" in repr(llama[1].program)


def test_beams_samples_and_a_loop_of_ones_own(llama):
    qmodel, (prompts,) = llama[1], texts(1, 2, 5)
    for options in {"num_beams": 3}, {"do_sample": True, "top_k": 5}:
        results = []
        for use_cache in (True, False):
            torch.manual_seed(1)
            results.append(
                qmodel.generate(prompts, max_new_tokens=6, use_cache=use_cache, **options)
            )
        assert torch.equal(*results)
    (text,) = texts(1, 2, 9)
    whole, cache = qmodel(text).logits, transformers.DynamicCache()
    for part in slice(0, 5), slice(5, 6), slice(6, 9):
        assert torch.equal(qmodel(text[:, part], past_key_values=cache).logits, whole[:, part])
    assert cache.get_seq_length() == 9


def test_generate_gives_deployed_values_in_training_and_sees_edits(llama):
    qmodel, (prompts,) = copy.deepcopy(llama[1]), texts(1, 1, 4)
    before = greedy(qmodel, prompts, 3)[1]
    assert torch.equal(greedy(qmodel.train(), prompts, 3)[1], before) and qmodel.training
    qmodel.model.model.norm.weight.data *= 2
    assert sqnr(2 * before[:, 0], greedy(qmodel, prompts, 3)[1][:, 0]) > 25


@pytest.mark.slow
def test_training_follows_eval_and_learns(llama):
    qmodel, (text,) = copy.deepcopy(llama[1]), texts(1)
    deployed = qmodel(text).logits
    trained = qmodel.train()(text, labels=text)
    assert sqnr(deployed, trained.logits) > sqnr(deployed, llama[0](text).logits) + 10
    optimizer = torch.optim.Adam(qmodel.parameters(), 3e-3)
    for _ in range(8):
        optimizer.zero_grad()
        qmodel(text, labels=text).loss.backward()
        optimizer.step()
    after = torch.nn.functional.cross_entropy(qmodel.eval()(text).logits[:, :-1].mT, text[:, 1:])
    assert after < 0.7 * trained.loss


def test_a_checkpoint_and_a_state_dict_give_the_same_bits(llama, tmp_path):
    (model, qmodel), (text,) = llama, texts(1)
    bt.save(qmodel, tmp_path / "m.safetensors")
    fresh = bt.prepare(model, text[:1, :3], weight_bits=4, block_size=32)
    fresh.load_state_dict(qmodel.state_dict())
    for twin in fresh, bt.load(tmp_path / "m.safetensors", language_model("llama")):
        assert torch.equal(twin(text).logits, qmodel(text).logits)


@pytest.mark.slow
def test_second_order_rounding_gains_on_other_text(llama):
    model, data, (text,) = llama[0], texts(12, 8, 32), texts(1, 16)
    plain, rounded = (
        bt.quantize(model, data, weight_bits=4, block_size=32, effort=e)
        for e in ("fast", "default")
    )
    ratios = [sqnr(model(text).logits, each(text).logits) for each in (plain, rounded)]
    assert ratios[1] > ratios[0] + 0.5
    deployment = rounded.simulation.deployment()
    for layer in rounded.simulation.layers()[1:-1]:  # offsets of few bits still hit the grid
        assert sqnr(layer.rounded_from(), deployment.weight_of(layer.step.name).real) > 60


@pytest.mark.slow
def test_outlier_channels_and_tokens_do_no_harm():
    model, (text,) = (
        language_model("llama", num_hidden_layers=1, tie_word_embeddings=False),
        texts(1),
    )
    layer = model.model.layers[0]
    with torch.no_grad():
        layer.post_attention_layernorm.weight[3] *= 200
        for linear in layer.mlp.gate_proj, layer.mlp.up_proj:
            linear.weight[:, 3] /= 200
        model.model.embed_tokens.weight[5] *= 1000
    text[:, 0] = 5
    assert sqnr(model(text).logits, bt.quantize(model, texts())(text).logits) > 28


@pytest.mark.slow
def test_keys_hold_at_positions_that_calibration_never_saw():
    model = language_model("qwen2", num_hidden_layers=1, max_position_embeddings=4096)
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias.data[7::16] = 12  # a channel that turns very slowly
    (text,), late = texts(1), torch.arange(4000, 4016).repeat(4, 1)
    example = [{"input_ids": x, "position_ids": late - 4000} for x in texts()]
    qmodel = bt.quantize(model, example)
    assert sqnr(*(m(input_ids=text, position_ids=late).logits for m in (model, qmodel))) > 28


@pytest.mark.slow
def test_keys_that_are_too_large_for_8_bits_get_16(tmp_path):
    model, (text,) = language_model("qwen2", num_hidden_layers=1), texts(1)
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias.data[7::16], attention.q_proj.bias.data[7::16] = 200, 10
    qmodel = bt.quantize(model, texts())
    assert [key.split(".")[-1] for key in qmodel.plan.widened] == ["keys:quantized"]
    assert sqnr(model(text).logits, qmodel(text).logits) > 20
    assert_says_the_same(qmodel, bt.export(qmodel, tmp_path / "model.onnx", cache=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"weight_bits": 8, "block_size": 16, "activation_bits": 16},
        {"weight_bits": 4, "activation_bits": 6, "effort": "best"},
        {"target": "onnxruntime-vnni"},
        {
            "overrides": {
                "*wte": {"weight_bits": 4, "block_size": 32},
                "lm_head": {"weight_bits": 4, "block_size": 32},
            }
        },
    ],
    ids=str,
)
def test_other_widths_are_exact_too(options, tmp_path):
    model = language_model("gpt2", hidden_size=40, n_inner=2100, num_hidden_layers=1)
    qmodel = bt.quantize(model, texts(), **options)
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        path = bt.export(qmodel, tmp_path / "model.onnx", cache=True)
    if "target" not in options:
        assert_says_the_same(qmodel, path)


@pytest.mark.parametrize(
    "options",
    [{"target": "qualcomm-htp"}, pytest.param({"transformers": "float"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_model_with_fixed_grids_generates_without_a_cache(options, tmp_path):
    model = language_model("llama", num_hidden_layers=1)
    qmodel, (prompts,) = bt.quantize(model, texts(), effort="fast", **options), texts(1, 2, 12)
    text, logits = greedy(qmodel, prompts, 6)
    assert sqnr(qmodel(text).logits[:, 11:-1], logits) > 50
    if "target" in options:
        assert qmodel.plan["model.layers.0.mlp.up_proj"].format.bits == 16
    with pytest.raises(bt.QuantizationError, match="fixed ranges"):
        bt.export(qmodel, tmp_path / "model.onnx", cache=True)
    assert not list(tmp_path.iterdir())


def test_a_file_that_differs_is_refused_and_found(llama, llama_file, tmp_path, monkeypatch):
    edited = copy.deepcopy(llama[1])
    edited.model.model.layers[1].self_attn.v_proj.weight.data *= -1
    result = bt.verify(edited, llama_file, texts(1))
    assert (result.exact, result.first_difference) == (False, "present.1.value")
    steps = bittrue.backends.onnx.per_token._TokenSteps
    monkeypatch.setattr(steps, "columns", lambda s, x, own=steps.columns: own(s, x) * 0.5)
    with pytest.raises(bt.QuantizationError, match="fails its check"):
        bt.export(llama[1], tmp_path / "model.onnx", cache=True)
    assert not list(tmp_path.iterdir())


def test_a_cached_file_must_hold_for_the_longest_text(tmp_path):
    def by_length(m, x):
        return m.norm(x) * 2 if x.shape[1] > 24 else m.norm(x)

    model = language_model("llama", **TINY)
    model.model.norm = Lambda(by_length, norm=model.model.norm)
    qmodel = bt.quantize(model, texts(2, 2, 8), effort="fast")
    with pytest.raises(bt.QuantizationError, match=r"texts of up to 2\d tokens only"):
        bt.export(qmodel, tmp_path / "model.onnx", cache=True)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_done_is_refused_with_its_cause(llama, tmp_path):
    qmodel, (prompts,), path = llama[1], texts(1, 1, 4), tmp_path / "model.onnx"
    for call, cause in [
        (
            lambda: qmodel.generate(prompts, output_attentions=True, return_dict_in_generate=True),
            "output_attentions",
        ),
        (
            lambda: qmodel.generate(prompts, max_new_tokens=2, cache_implementation="static"),
            "StaticCache",
        ),
        (lambda: bt.export(qmodel, path, cache=True, batch_size=1), "Leave out batch_size"),
        (lambda: bt.export(qmodel, path, cache=True, tokenizer="gpt2"), "tokenizer is a str"),
        (lambda: bt.export(qmodel, path, tokenizer=object()), "cache=True"),
        (lambda: bt.export(qmodel, path, encodings="1.0.0"), "scales each token"),
        (lambda: bt.prepare(llama[0], prompts).generate(prompts), "not calibrated"),
    ]:
        with pytest.raises(bt.QuantizationError, match=cause):
            call()
    assert not list(tmp_path.iterdir())
    llama[0].save_pretrained(tmp_path)
    with pytest.raises(bt.QuantizationError, match="holds a float model"):
        bt.export(qmodel, path, cache=True)


@pytest.mark.slow
def test_decoders_that_cannot_be_integer_say_so(tmp_path):
    experts = language_model("mixtral", num_key_value_heads=2, num_hidden_layers=1)
    with pytest.warns(bt.QuantizationWarning, match="experts.*stay float"):
        bt.prepare(experts, texts(1)[0])
    state_space = bt.quantize(language_model("mamba", **TINY), texts(2, 2, 6), effort="fast")
    assert state_space.generate(texts(1, 2, 3)[0], max_new_tokens=3, min_new_tokens=3).shape == (
        2,
        6,
    )
    with pytest.raises(bt.QuantizationError, match="fix that length"):
        state_space.generate(texts(1, 2, 3)[0], max_new_tokens=9, min_new_tokens=9)
    with pytest.raises(bt.QuantizationError, match="cannot have a cache"):
        bt.export(state_space, tmp_path / "model.onnx", cache=True)


@pytest.mark.slow
def test_analysis_and_mixed_precision_take_a_language_model(llama):
    qmodel, data = copy.deepcopy(llama[1]), texts()
    result = bt.analyze(qmodel, data)
    assert result.verdict.exact and 0 < result.verdict.kl < 0.2
    assert "4-bit" in result.layers[0].format
    bt.mix_precision(qmodel, data, average_bits=6.5, widths=[4, 8], effort="fast")
    assert {row.format.bits for row in qmodel.plan if "proj.weight" in row.name} == {4, 8}


@pytest.mark.slow
def test_any_transformer_can_scale_each_token_and_rows_of_zeros_stay_zero():
    layer = torch.nn.TransformerEncoderLayer(24, 2, 48, batch_first=True, bias=False).eval()
    data = [torch.randn(4, 6, 24) * torch.rand(4, 6, 1) for _ in range(4)]
    # The default effort would give the layers biases, to correct their mean errors.
    qmodel = bt.quantize(layer, data, transformers="per_token", effort="fast")
    blank = torch.zeros(1, 6, 24)
    assert sqnr(layer(data[0]), qmodel(data[0])) > 35 and not qmodel(blank).any()
    assert verified(qmodel, [blank, data[0], data[1] * 1e4]).exact
    with pytest.raises(bt.QuantizationError, match="cannot do"):
        bt.prepare(layer, data[0], transformers="per_token", target="litert")


@pytest.mark.slow
@pytest.mark.parametrize("bits", [16, "float"])
def test_wider_weights_lose_nothing(llama, bits):
    model, data, (text,) = llama[0], texts(), texts(1)
    usual, wide = (
        bt.quantize(model, data, overrides=o) for o in ({}, {"*proj": {"weight_bits": bits}})
    )
    assert (
        sqnr(model(text).logits, wide(text).logits)
        > sqnr(model(text).logits, usual(text).logits) + 2
    )


def test_the_tokenizer_is_written_as_older_clients_read_it(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<x>": 1}, unk_token="a"))
    given = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, extra_special_tokens=["<x>"]
    )
    write_client_files(language_model("gpt2"), given, tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (
        settings["additional_special_tokens"] == ["<x>"] and "extra_special_tokens" not in settings
    )
    assert "<x>" in transformers.AutoTokenizer.from_pretrained(tmp_path).all_special_tokens
