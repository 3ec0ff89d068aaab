import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import torchvision
import transformers
from language_cases import TINY, WORDS, language_model
from scipy.io import wavfile
from support import Lambda, is_near, run_file, run_python
from transformer_cases import SIZES, TEXT

COMMON = "net.py:build --weights weights.pt --size 8 --mean 0 --data data"


def test_quantize_verify_and_analyze(run, tmp_path):
    code, out, _ = run(f"quantize {COMMON} --json")
    result = json.loads(out)
    assert (code, result["exact"], result["accuracy"], result["samples"]) == (0, True, 1, 6)
    assert "held back" in result["data"] and (tmp_path / "out/report.html").is_file()
    code, out, _ = run(f"verify {COMMON} --max-drop 0")
    assert code == 0 and "100.0%; float has 100.0%" in out and "24 samples" in out
    code, _, err = run(f"verify {COMMON} --min-sqnr 200")
    assert code == 3 and "--min-sqnr 200 is missed" in err
    code, out, _ = run(f"analyze {COMMON} --json")
    assert code == 0 and "0" in [layer["name"] for layer in json.loads(out)["layers"]]

    model = onnx.load("out/model.onnx")
    weight = next(t for t in model.graph.initializer if t.name == "0.weight")
    weight.raw_data = weight.raw_data[3:] + weight.raw_data[:3]
    onnx.save(model, "out/model.onnx")
    assert run(f"verify {COMMON}")[0] == 1


def test_the_preprocessing_travels_with_the_file(run, tmp_path):
    code, out, _ = run(f"quantize {COMMON} --mean 0.25 --std 0.5 --effort fast")
    described = "central 8x8, pixels 0 to 1, mean 0.25, std 0.5"
    assert (
        code == 0 and described in out and described in (tmp_path / "out/report.html").read_text()
    )
    entries = {entry.key: entry.value for entry in onnx.load("out/model.onnx").metadata_props}
    stored = json.loads(entries["bittrue.preprocessing"])
    bare = "net.py:build --weights weights.pt --data data"
    code, out, _ = run(f"verify {bare} --json")
    result = json.loads(out)
    assert (code, result["preprocessing"], result["warnings"]) == (0, stored, [])
    assert stored["mean"] == [0.25] and result["sqnr"] > 30
    code, _, err = run(f"verify {bare} --size 32")
    assert code == 2 and "images of 8x8" in err and "dynamic_shapes" not in err

    code, out, _ = run(f"analyze {bare} --std 0.01 --json")
    result, report = json.loads(out), (tmp_path / "out/report.html").read_text()
    assert code == 0 and result["exact"] and len(result["warnings"]) == 2
    for words in ("calibrated with the std [0.5]", "far from the float model"):
        assert words in "".join(result["warnings"]) and words in report


def test_a_recipe_and_flags_over_it(run, tmp_path):
    (tmp_path / "r.toml").write_text('size = 8\nweight_bits = 1\n[overrides]\n2 = "float"')
    assert run("inspect net.py:build --recipe r.toml")[0] == 2
    code, out, _ = run(f"quantize {COMMON} --recipe r.toml --weight-bits 4 --effort fast --json")
    assert (code, json.loads(out)["float_ops"]) == (0, {"GlobalAveragePool": 1})


def test_folders_that_are_no_classes_give_no_score(run, tmp_path):
    (tmp_path / "data/a red").rename(tmp_path / "data/z red")  # sorts into another order
    code, out, err = run(f"quantize {COMMON} --effort fast --json")
    assert code == 0 and json.loads(out)["accuracy"] is None and "guessing" in err
    (tmp_path / "data/z red").rename(tmp_path / "red")
    code, out, err = run(f"verify {COMMON} --max-drop 1")
    assert code == 0 and "accuracy" not in out and "not one of the model's classes" in err


def test_arrays_with_labels(run):
    x = torch.rand(40, 3, 1, 1).expand(-1, -1, 4, 4).double()
    np.savez("data.npz", images=x.numpy(), labels=x[..., 0, 0].argmax(1).numpy())
    code, out, _ = run("quantize net.py:build --weights weights.pt --data data.npz --json")
    assert code == 0 and json.loads(out)["float_accuracy"] == 1


@pytest.mark.slow
def test_a_text_model_from_a_folder(run, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("bert")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("bert")
    (tmp_path / "lines.txt").write_bytes(b"good film\r\n\r\nbad\r\nbad bad good film\r\nfilm\r\n")
    code, out, _ = run("quantize hf:bert --data lines.txt --batch-size 2 --effort fast --json")
    assert (code, json.loads(out)["samples"]) == (0, 4)


@pytest.mark.parametrize("target", [pytest.param("onnxruntime", marks=pytest.mark.slow), "litert"])
def test_embeddings_are_judged_by_their_cosine(run, tmp_path, target):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("bert")
    TEXT["bert"]().save_pretrained("bert")
    (tmp_path / "lines.txt").write_text("good film\nbad\nbad bad good film\nfilm\n")
    job = "hf:bert --data lines.txt --batch-size 2"
    code, out, _ = run(f"quantize {job} --target {target} --effort fast --json")
    result = json.loads(out)
    assert (code, result["exact"], result["agreement"]) == (0, True, None)
    assert 0.98 < result["least_cosine"] < result["cosine"] < 1
    assert result["preprocessing"].get("padded_to") == (6 if target == "litert" else None)
    code, out, _ = run(f"verify {job}")
    assert code == 0 and f"cosine to float {result['cosine']:.4f}" in out


@pytest.mark.parametrize("target", ["onnxruntime", pytest.param("litert", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_language_model_is_judged_by_its_perplexity_and_its_words(run, tmp_path, target):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(WORDS - 5))]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("gpt")
    (model := language_model("gpt2", **TINY)).save_pretrained("gpt")
    tokens = torch.randint(5, WORDS, (5 * 32 + 9,))
    lines = (" ".join(words[token] for token in line) for line in tokens.split(13))
    (tmp_path / "text.txt").write_text("\r\n\r\n".join(lines))
    code, out, _ = run(f"quantize hf:gpt --data text.txt --target {target} --effort fast --json")
    result = json.loads(out)
    assert (code, result["exact"], result["samples"]) == (0, True, 2)
    assert "held back" in result["data"] and 0 < result["kl"] < 0.01 and result["agreement"] > 0.8
    assert result["continuations"][0]["quantized"].startswith("w")
    page = (tmp_path / "out/report.html").read_text()
    assert "perplexity" in page
    assert not any(
        " ".join(words[t] for t in four) in page + out for four in tokens.unfold(0, 4, 1)
    )
    if target == "onnxruntime":
        assert len(transformers.AutoTokenizer.from_pretrained("out/generation")) == WORDS
        assert "past_key_values.0.key" in str(onnx.load("out/generation/model.onnx").graph.input)
    code, out, _ = run("verify hf:gpt --data text.txt --json")
    losses = [model(x[None], labels=x[None]).loss * (len(x) - 1) for x in tokens.split(32)]
    expected = float((sum(losses) / (len(tokens) - len(losses))).detach().exp())
    assert code == 0 and json.loads(out)["float_perplexity"] == pytest.approx(expected, 1e-4)


def saved_speech_model(name):
    if name == "whisper":
        transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(name)
        sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32}
        config = transformers.WhisperConfig(max_source_positions=50, **sizes)
        return transformers.WhisperForConditionalGeneration(config).save_pretrained(name)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(name)
    front = {"conv_dim": (16, 16), "conv_kernel": (40, 8), "conv_stride": (20, 8)}
    config = transformers.Wav2Vec2Config(**SIZES, **front, num_conv_pos_embeddings=8)
    return transformers.Wav2Vec2ForCTC(config).save_pretrained(name)


@pytest.mark.parametrize("name", ["whisper", pytest.param("wav2vec2", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_speech_model_and_a_folder_of_recordings(run, tmp_path, name):
    saved_speech_model(name)
    (tmp_path / "sounds").mkdir()
    for index in range(5):
        noise = np.random.default_rng(index).integers(-9000, 9000, 2000 + 700 * index, np.int16)
        wavfile.write(tmp_path / f"sounds/{index}.WAV", 8000, noise)
    target = "litert" if name == "whisper" else "onnxruntime"  # which has no cache for a decoder
    code, out, err = run(f"quantize hf:{name} --data sounds --target {target} --effort fast --json")
    result = json.loads(out)
    assert (code, result["exact"], result["samples"]) == (0, True, 5)
    assert result["preprocessing"]["sample_rate"] == 16_000
    assert ("encoder is quantized" in err) == (name == "whisper")
    assert result["cosine" if name == "whisper" else "agreement"] > 0.8
    assert run(f"verify hf:{name} --data sounds")[0] == 0
    assert "holds no .wav" in run(f"quantize hf:{name} --data data")[2]
    assert "holds recordings" in run("quantize net.py:build --size 8 --data sounds")[2]


def test_inspect_takes_the_shape_from_the_model(run, tmp_path):
    import timm

    torch.save(timm.create_model("test_resnet", num_classes=7).state_dict(), "tuned.pt")
    code, out, _ = run("inspect timm:test_resnet --weights tuned.pt --json")
    assert code == 0 and json.loads(out)["pieces"] >= 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize net.py:build --data nowhere", "does not exist"),
        ("quantize net.py:biuld --data data", "Did you mean 'build'"),
        ("quantize resnet18 --data data", "timm:NAME"),
        ("quantize timm:resnet81 --data data", "Did you mean"),
        ("quantize net.py:build --data data", "--size"),
        ("quantize net.py:build --data net.py", "no tokenizer"),
        ("quantize net.py:build --data data --weights net.py", "plain tensors"),
        (f"quantize {COMMON} --std 1,0,1", "'std'"),
        (f"quantize {COMMON} --mean 1,2", "3 channels"),
        (f"quantize {COMMON} -o net.py", "is a file"),
        (f"verify {COMMON}", "bittrue quantize wrote"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(run, tmp_path, line, message):
    code, _, err = run(line)
    assert code == 2 and message in err and not (tmp_path / "out").exists()


def test_a_damaged_image_is_named(run, tmp_path):
    file = tmp_path / "data/c blue/c0.PNG"
    file.write_bytes(file.read_bytes()[:99])
    code, _, err = run(f"quantize {COMMON} --eval-data data")
    assert code == 2 and "c0.PNG" in err


def test_the_demo(run, tmp_path):
    code, out, _ = run("demo")
    assert code == 0 and "exact        yes" in out and (tmp_path / "out/demo/model.onnx").is_file()


def test_help_does_not_import_torch():
    check = "import sys, bittrue.cli as c; c.app(['--help'], standalone_mode=False); "
    assert run_python("-c", check + "print('torch' in sys.modules)").endswith("False\n")


@pytest.mark.parametrize("target", ["vitis-dpu", "qualcomm-htp"])
def test_a_vendors_target(run, tmp_path, target):
    code, out, _ = run(f"quantize {COMMON} --effort fast --target {target} --json")
    result = json.loads(out)
    assert code == 0 and is_near(SimpleNamespace(**result)) and result["accuracy"] > 0.9
    assert len(list((tmp_path / "out").glob("model.*"))) == 2 + (target != "tidl-am68a")  # xmodel
    assert result["milliseconds"] is None
    assert sorted(result["files"].values()) == sorted(map(str, Path("out").iterdir()))
    assert target in run("targets")[1]


@pytest.mark.parametrize(
    ("target", "files", "words"),
    [
        ("litert", ["model.tflite"], "latency"),
        ("litert-micro", ["model.tflite", "model.cc", "model.h"], "tflite-micro"),
        ("ethos-u85", ["model.tflite"], "operators on the Ethos_U85_256"),
        pytest.param("executorch", ["model.pte"], "latency", marks=pytest.mark.slow),
    ],
)
@pytest.mark.sweep
def test_each_target_gets_its_own_format(run, target, files, words):
    pytest.importorskip("tflite_micro")
    code, printed, _ = run(f"quantize {COMMON} --target {target} --effort fast -o out")
    assert code == 0 and words in printed and words in Path("out/report.html").read_text()
    written = {file.name for file in Path("out").iterdir()}
    assert written == {*files, "checkpoint.safetensors", "report.html"}
    code, printed, _ = run("verify net.py:build --weights weights.pt --data data -o out --json")
    found = json.loads(printed)
    assert code == 0 and found["exact"] and found["preprocessing"]["size"] == [8, 8]
    assert found["vela"]["cycles"] > 0 if "ethos" in target else found["vela"] is None


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_an_onnx_file_is_a_model_too(run, layout):
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.AdaptiveAvgPool2d(1))
    net.load_state_dict({"0.weight": torch.eye(3).view(3, 3, 1, 1), "0.bias": torch.zeros(3)})
    order, x = (0, 3, 1, 2) if layout == "NHWC" else (0, 1, 2, 3), torch.zeros(1, 3, 8, 12)
    model = Lambda(lambda self, x: self.net(x.permute(order)).view(1, 3), net=net)
    x = x.permute(0, 2, 3, 1) if layout == "NHWC" else x
    torch.onnx.export(model, (x,), "model.onnx", dynamo=False, input_names=["frame"])
    before = Path("model.onnx").read_bytes()
    code, _, errors = run("quantize model.onnx --data data --mean 0 -o .")
    assert code == 2 and "which is the float model" in errors
    assert Path("model.onnx").read_bytes() == before
    for command in "quantize --mean 0", "verify":
        code, printed, _ = run(f"{command} model.onnx --data data --json")
        result = json.loads(printed)
        assert (code, result["exact"], result["accuracy"]) == (0, True, 1.0)
        assert result["preprocessing"]["size"] == [8, 12]
    assert onnx.load("out/model.onnx").graph.input[0].name == "frame"
    assert run("inspect model.onnx")[0] == 0


@pytest.mark.parametrize("size", ["--size 8x12", "--size 8,12", "--recipe r.toml"])
@pytest.mark.slow
def test_images_need_not_be_square(run, size):
    Path("r.toml").write_text("size = [8, 12]")
    assert run(f"quantize net.py:build --data data --mean 0 --effort fast {size}")[0] == 0
    shape = onnx.load("out/model.onnx").graph.input[0].type.tensor_type.shape
    assert [axis.dim_value for axis in shape.dim[2:]] == [8, 12]
    code, _, errors = run("verify net.py:build --data data --size 12x8")
    assert code == 2 and "takes images of 8x12, and the size 12x8" in errors
    code, _, errors = run("inspect net.py:build --size 8x12x3")
    assert code == 2 and "HEIGHTxWIDTH" in errors


@pytest.mark.parametrize("target", ["onnxruntime", "tidl-am68a", "litert"])
@pytest.mark.sweep
def test_a_cameras_frame_goes_straight_in(run, target):
    flags = f"{COMMON.replace('--size 8', '--size 6x8').replace('--mean 0', '')} --json"
    code, out, err = run(f"quantize {flags} --mean .4,.5,.3 --std .25 --camera --target {target}")
    assert code == 0, err
    for result in json.loads(out), json.loads(run(f"verify {flags}")[1]):
        assert result["sqnr"] > 30 and result["accuracy"] == 1 and not result["float_ops"]
        assert result["preprocessing"]["camera"]
    assert "normalizes its frames itself" in run(f"verify {flags} --mean .5")[2]
    if target != "litert":
        frame = torch.tensor([250, 150, 20], dtype=torch.uint8).expand(1, 6, 8, 3).contiguous()
        expected = ((frame[0, 0, 0] / 255 - torch.tensor([0.4, 0.5, 0.3])) / 0.25).relu()
        (y,) = run_file("out/model.onnx", frame)
        torch.testing.assert_close(y[0, 1:], expected[1:], atol=0.03, rtol=0)


def test_a_target_without_unsigned_bytes_refuses_frames(run):
    code, _, err = run(f"quantize {COMMON} --camera --target vitis-dpu")
    assert code == 2 and "Leave out --camera" in err


@pytest.mark.slow
def test_a_detector_of_torchvision(run):
    name = "ssdlite320_mobilenet_v3_large"
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3)
    for module in model.modules():
        module.momentum = None
    model.head(list(model.backbone(torch.rand(2, 3, 320, 320) * 2 - 1).values()))
    torch.save(model.state_dict(), "ssd.pt")
    flags = f"torchvision:{name} --weights ssd.pt --data blue --json --min-sqnr 10"
    Path("data/c blue").rename("blue")
    code, out, err = run(f"quantize {flags} --effort fast --batch-size 2")
    assert code == 0 and json.loads(out)["exact"], err
    assert run(f"verify {flags}")[0] == 0


def test_without_a_terminal_each_stage_is_a_line(run, monkeypatch):
    monkeypatch.setattr("bittrue.terminal._SECONDS_BETWEEN_LINES", 0)
    code, out, err = run(f"quantize {COMMON} --json --batch-size 6")
    assert code == 0 and json.loads(out)["exact"] and "\x1b" not in err
    stages = (
        "Tracing the model",
        "Calibrating",
        "Rounding weights",
        "Writing the files",
        "Verifying",
    )
    places = [err.index(f"{stage}...\n") for stage in stages]
    assert places == sorted(places) and "Calibrating: 1 of 3, about 0:00:" in err
