"""The command's folders in the real clients, which `make clients` installs.

The models are tiny and random. Their tokenizers and processors are those of pretrained ones.
"""

import sys

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from clients.environments import in_node, in_python, is_installed
from PIL import Image

import bittrue as bt
from bittrue.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not is_installed(), reason="make clients")]
TEXTS = ["A short one.", "The second sentence is a good deal longer than the first."]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def quantized(tmp_path, monkeypatch):
    """Runs the command, and gives the model of its checkpoint."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS * 3))

    def run(name, model, data="texts.txt"):
        line = f"bittrue quantize hf:{name} --data {data} --effort fast --min-sqnr 0"
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == 0
        return bt.load("out/checkpoint.safetensors", model)

    return run


def shrunk(name, kind, processor=hf.AutoTokenizer, **sizes):
    """Saved as "tiny", with that model's processor and settings."""
    model = kind.from_config(hf.AutoConfig.from_pretrained(name, **sizes)).eval()
    if model.config.model_type == "whisper":
        model.generation_config = hf.GenerationConfig.from_pretrained(name, max_length=12)
    if model.can_generate():  # each client has its own idea of these
        model.generation_config.update(forced_bos_token_id=None, forced_eos_token_id=None)
        model.generation_config.update(no_repeat_ngram_size=None)
    (processor := processor.from_pretrained(name)).save_pretrained("tiny")
    model.save_pretrained("tiny")
    return model, processor


def test_embeddings(quantized, tmp_path):
    qmodel = quantized(MINILM, hf.AutoModel.from_pretrained(MINILM, use_cache=False))
    batch = hf.AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
    outputs, out = qmodel(**batch), tmp_path / "out"
    sums = (outputs.last_hidden_state * batch.attention_mask[..., None]).sum(1)
    expected, pooled = torch.nn.functional.normalize(sums), {"pooling": "mean", "normalize": True}
    for found in (
        in_python("embeddings", out, texts=TEXTS),
        in_node("pipeline", out, task="feature-extraction", input=TEXTS, options=pooled),
    ):
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-6, rtol=0)
    inputs = {
        name: {"type": "int64", "shape": list(x.shape), "values": x.flatten().tolist()}
        for name, x in batch.items()
    }
    for y, found in zip(outputs.values(), in_node("web", out, inputs=inputs), strict=True):
        assert torch.equal(y.flatten(), torch.tensor(found))


def test_a_convolutional_file_is_exact_in_a_browsers_runtime(tmp_path):
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.Hardswish(), torch.nn.Conv2d(8, 8, 3, groups=8)
    x = torch.randn(2, 3, 12, 12)
    qmodel = bt.quantize(torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 4, 1)), [x, 2 * x])
    bt.export(qmodel, tmp_path / "model.onnx", input_names=["x"])
    inputs = {"x": {"type": "float32", "shape": list(x.shape), "values": x.flatten().tolist()}}
    assert torch.equal(
        qmodel(x).flatten(), torch.tensor(in_node("web", tmp_path, inputs=inputs)[0])
    )


def test_a_text_classifier(quantized, tmp_path):
    model, tokenizer = shrunk(
        MINILM, hf.AutoModelForSequenceClassification, **SIZES, use_cache=False
    )
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    logits, out = quantized("tiny", model)(**batch).logits, tmp_path / "out"
    assert torch.equal(torch.tensor(in_python("text_logits", out, texts=TEXTS)), logits)
    found = in_node("pipeline", out, task="text-classification", input=TEXTS)
    assert [x["score"] for x in found] == pytest.approx(logits.softmax(1).amax(1).tolist(), 1e-6)


def test_an_image_classifier(quantized, tmp_path):
    name, out = "google/vit-base-patch16-224", tmp_path / "out"
    model, processor = shrunk(
        name, hf.AutoModelForImageClassification, hf.AutoImageProcessor, **SIZES
    )
    (tmp_path / "images").mkdir()
    for index in range(4):
        pixels = np.random.default_rng(index).integers(0, 256, (224, 224, 3), np.uint8)
        (image := Image.fromarray(pixels)).save(file := tmp_path / f"images/{index}.png")
    logits = quantized("tiny", model, "images")(**processor(image, return_tensors="pt")).logits
    found = torch.tensor(in_python("image_logits", out, image=file))
    torch.testing.assert_close(found, logits, atol=0.02, rtol=0)  # its pixels round otherwise
    best = in_node("pipeline", out, task="image-classification", input=file)[0]
    assert best["score"] == pytest.approx(float(logits.softmax(1).max()), 0.02)


def test_a_language_model(quantized, tmp_path):
    name, out = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out"
    sizes = SIZES | {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 64}
    model, tokenizer = shrunk(
        name, hf.AutoModelForCausalLM, **sizes, use_cache=False, dtype="float32"
    )
    options = {"max_new_tokens": 8, "do_sample": False, "repetition_penalty": 1.5}
    said = quantized("tiny", model).generate(**tokenizer(TEXTS[0], return_tensors="pt"), **options)
    assert in_python("continuation", out / "generation", text=TEXTS[0], **options) == said.tolist()
    (found,) = in_node("pipeline", out, task="text-generation", input=TEXTS[0], options=options)
    assert found["generated_text"] == tokenizer.decode(said[0], skip_special_tokens=True)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/bart-large-cnn"])
def test_a_translator(quantized, tmp_path, name):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2}
    sizes |= {"num_layers": 2, "num_decoder_layers": 2}
    if "bart" in name:
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3}
        sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_position_embeddings": 40}
        sizes |= {"force_bos_token_to_be_generated": False, "task_specific_params": None}
        sizes |= {"prefix": None, "forced_eos_token_id": None}  # which only transformers.js applies
    (model, tokenizer), out = shrunk(name, hf.AutoModelForSeq2SeqLM, **sizes), tmp_path / "out"
    qmodel, batch = quantized("tiny", model), tokenizer(TEXTS, padding=True, return_tensors="pt")
    for beams in 3, 1:
        options = {"max_new_tokens": 8, "min_length": 0, "num_beams": beams}
        said = qmodel.generate(**batch, **options)
        assert in_python("translation", out, texts=TEXTS, **options) == said.tolist()
    (found,) = in_node(
        "pipeline", out, task="text2text-generation", input=TEXTS[1], options=options
    )
    assert (
        found["generated_text"].split()
        == tokenizer.decode(said[1], skip_special_tokens=True).split()
    )


def test_a_transcriber(quantized, tmp_path):
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32}
    kinds = hf.AutoModelForSpeechSeq2Seq, hf.AutoProcessor
    model, processor = shrunk("openai/whisper-tiny", *kinds, **sizes, init_std=0.3)
    (tmp_path / "sounds").mkdir()
    for index in range(4):
        wave = np.random.default_rng(index).uniform(-0.3, 0.3, 8000).astype(np.float32)
        soundfile.write(tmp_path / f"sounds/{index}.flac", wave, 16_000)
    np.save(sound := tmp_path / "sound.npy", wave)
    batch, out = processor(wave, sampling_rate=16_000, return_tensors="pt"), tmp_path / "out"
    options = {"language": "en", "task": "transcribe", "max_new_tokens": 6}
    said = quantized("tiny", model, "sounds").generate(**batch, **options)
    assert in_python("transcription", out, sound=sound, **options) == said.tolist()
    request = {"task": "automatic-speech-recognition", "sound": wave.tolist(), "options": options}
    assert isinstance(in_node("pipeline", out, **request)["text"], str)
