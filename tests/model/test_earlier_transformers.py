"""States from before transformers were integer keep their float form."""

import pytest
import safetensors.torch
import torch
from language_cases import TINY, greedy, language_model
from support import TESTS, sqnr
from transformer_cases import Block, tokens

import bittrue as bt

RECORDED = safetensors.torch.load_file(TESTS / "data/transformer-outputs.safetensors")
BATCH = {key: RECORDED[key] for key in ("input_ids", "attention_mask")}


@pytest.mark.parametrize("target", ["onnxruntime", "qualcomm-htp"])
def test_a_checkpoint_and_a_state_dict_of_version_2(target):
    file = TESTS / f"data/transformer-v2-{target}.safetensors"
    loaded, model = bt.load(file, Block()), Block().eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    prepared = bt.prepare(model, tokens(), target=target, optimizer=optimizer)
    prepared.load_state_dict(safetensors.torch.load_file(file))
    assert prepared.target.transformers == loaded.target.transformers == "float"
    assert torch.equal(prepared(**BATCH), loaded(**BATCH))
    assert sqnr(RECORDED[target], loaded(**BATCH)) > 60  # its float layers differ by CPU
    prepared.train()(**BATCH).square().sum().backward()
    optimizer.step()
    assert prepared.quantizers.range_gain.any()


def test_a_checkpoint_of_version_5():
    qmodel = bt.load(TESTS / "data/checkpoint-v5.safetensors", Block())
    assert torch.equal(qmodel(**BATCH), RECORDED["v5"])
    earlier = bt.prepare(Block().eval(), tokens(), transformers="float")
    with pytest.raises(bt.QuantizationError, match='made for transformers="integer"'):
        earlier.load_state_dict(qmodel.state_dict())


@pytest.mark.parametrize("form", ["integer", "float"])
def test_encodings_bring_the_form_that_they_were_made_for(form, tmp_path):
    target = bt.Target.load("qualcomm-htp").changed(activations={"smoothing": False})
    model, data = Block().eval(), [tokens() for _ in range(4)]
    qmodel = bt.quantize(model, data, effort="fast", target=target, transformers=form)
    bt.export(qmodel, tmp_path / "m.onnx", form="float")
    fresh = bt.prepare(model, data[0], target=target)
    bt.load_encodings(fresh, tmp_path / "m.encodings")
    assert fresh.target.transformers == form
    assert sqnr(qmodel(**data[0]), fresh(**data[0])) > 40


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("gpt2", "onnxruntime"),
        pytest.param("llama", "onnxruntime", marks=pytest.mark.slow),
        ("llama", "qualcomm-htp"),
    ],
)
def test_a_language_model_of_version_2_keeps_its_form_and_its_length(family, target):
    recorded = safetensors.torch.load_file(TESTS / "data/language-outputs.safetensors")
    file, text = TESTS / f"data/{family}-v2-{target}.safetensors", recorded["input_ids"]
    loaded = bt.load(file, language_model(family, **TINY))
    prepared = bt.prepare(language_model(family, **TINY), text, target=target)
    prepared.load_state_dict(safetensors.torch.load_file(file))
    assert torch.equal(prepared(text).logits, loaded(text).logits)
    assert sqnr(recorded[f"{family}-{target}"], loaded(text).logits) > 60
    assert sqnr(loaded(text).logits[:, 3], greedy(loaded, text[:, :4], 1)[1][:, 0]) > 60


def test_a_checkpoint_of_version_6():
    recorded = safetensors.torch.load_file(TESTS / "data/language-outputs.safetensors")
    qmodel = bt.load(TESTS / "data/checkpoint-v6.safetensors", language_model("llama", **TINY))
    assert torch.equal(qmodel(recorded["input_ids"]).logits, recorded["v6"])
