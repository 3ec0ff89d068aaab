"""Arrays, texts, sounds and pictures in the forms in which people keep them."""

import csv
import json

import numpy as np
import onnx
import pytest
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper, parser
from PIL import Image
from torch import nn

import bittrue as bt
from bittrue.cli import speech
from bittrue.cli.arrays import read_arrays
from bittrue.cli.data import load_samples
from bittrue.cli.images import Preprocessing
from bittrue.cli.models import Source, load_model
from bittrue.cli.texts import read_texts

TEXTS = ['A "good" film, über alles.', "It was long; too long.", "Nothing more to say"]
OTHERS = ["The first reply.", "A second one", "And a third"]
IMAGES = Source(nn.Conv2d(3, 3, 1), Preprocessing(size=(4, 4), mean=[0.5], std=[0.5]))


def batch_of(path, source):
    return next(iter(load_samples(path, source, 4)))


@settings(max_examples=40)
@given(
    form=st.sampled_from([".jsonl", ".json", ".txt", ".csv", ".tsv"]),
    names=st.sampled_from(
        [("Text",), ("tweet",), ("sentence1", "sentence2"), ("Query", "passage")]
    ),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.booleans(),
)
def test_texts_in_records_and_tables(tmp_path, form, names, delimiter, encoding, title):
    samples = [pair[: len(names)] for pair in zip(TEXTS, OTHERS, strict=True)]
    is_table = form.endswith("sv")
    names = ("text",) if is_table and names == ("tweet",) else names
    records = [
        {"id": n, **dict(zip(names, each, strict=True)), "label": n % 2}
        for n, each in enumerate(samples)
    ]
    with (path := tmp_path / f"data{form}").open("w", encoding=encoding, newline="") as file:
        if is_table:
            rows = [["My data"], []] * title + [records[0], *(x.values() for x in records), []]
            csv.writer(file, delimiter=delimiter).writerows(map(list, rows))
        else:
            lines = [json.dumps(records, indent=1)] if form == ".json" else map(json.dumps, records)
            file.write("\r\n\r\n".join(lines))
    found = read_texts(path, "The data")
    assert (found.samples, found.labels) == (samples, ["0", "1", "0"])


def test_a_table_with_no_header_and_lines_that_are_no_table(tmp_path):
    with (path := tmp_path / "data.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(zip(TEXTS, OTHERS, (2.5, 0.0, 4.2), strict=True))
    assert read_texts(path, "x").samples == list(zip(TEXTS, OTHERS, strict=True))
    path.write_text("\n".join(TEXTS), "utf-8")
    assert read_texts(path, "x").samples == [(text,) for text in TEXTS]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": "one two", "b": "three four", "c": "five six"}', "several fields.*'a', 'b', 'c'"),
        ('{"messages": [{"role": "user"}]}', "no field with the text.*'messages'"),
        ('{"text": "one"}\n{"text": ""}', "no text as 'text' in record 2"),
        ('{"text": "one"}\n{"text": ', "record 2, is not JSON"),
        ("[" * 100_000, "is not JSON"),
    ],
    ids=["several", "none", "empty", "cut", "deep"],
)
def test_ambiguous_records_name_their_cause(tmp_path, text, cause):
    (tmp_path / "data.jsonl").write_text(text)
    with pytest.raises(bt.QuantizationError, match=cause):
        read_texts(tmp_path / "data.jsonl", "x")


def test_a_pair_is_encoded_as_a_pair(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    (tmp_path / "data.csv").write_text("query,passage\ngood,good film\n")
    batch = batch_of(tmp_path / "data.csv", Source(nn.Identity(), Preprocessing(), tokenizer))
    assert batch["input_ids"].tolist() == [[2, 5, 3, 5, 6, 3]]
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]


@pytest.mark.parametrize("labels", [np.eye(3)[[2, 0, 1]], np.array([b"2", b"0", b"1"])])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_pixels_are_prepared_as_images_are(tmp_path, order, labels):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), np.uint8)
    np.savez(tmp_path / "data.npz", x=pixels.transpose(order), y=labels)
    samples = load_samples(tmp_path / "data.npz", IMAGES, 4)
    assert (samples.kind, samples.labels) == ("images", ["2", "0", "1"])
    expected = torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    torch.testing.assert_close(next(iter(samples)), expected)


@pytest.fixture
def stream(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]>
        g (int32[?,4] x, float[2,?,4] state, int64 rate) => (float[?,4] y, float[2,?,4] next)
        <int64 zero = {0}> { a = Cast<to=1>(x) h = Gather(state, zero) b = Add(a, h)
        y = MatMul(b, w) next = Add(state, y) }"""
    model = parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(torch.randn(4, 4).numpy(), "w"))
    onnx.save(model, tmp_path / "stream.onnx")
    return tmp_path / "stream.onnx"


@pytest.mark.parametrize("saved", ["as the file has it", "samples first", "stacked calls"])
def test_a_state_whose_batch_is_second_and_a_scalar(stream, tmp_path, saved):
    x, state = np.arange(20).reshape(5, 4), np.random.default_rng(0).normal(size=(2, 5, 4))
    arrays = {"x": x, "state": state, "rate": 16_000}
    if saved != "as the file has it":
        arrays |= {"state": state.swapaxes(0, 1), "rate": np.full(5, 16_000)}
    if saved == "stacked calls":
        arrays |= {"x": x[:, None], "state": arrays["state"][:, :, None]}
    np.savez(tmp_path / "data.npz", **arrays)
    batch = read_arrays(tmp_path / "data.npz", bt.from_onnx(stream), "x").read([1, 4])
    assert batch["x"].dtype == torch.int32 and batch["x"].tolist() == x[[1, 4]].tolist()
    assert torch.equal(batch["state"], torch.tensor(state[:, [1, 4]]).float())
    assert batch["rate"].tolist() == 16_000


def test_the_command_feeds_such_a_stream(run, stream):
    random = np.random.default_rng(0)
    arrays = {"x": random.integers(0, 9, (40, 4)), "state": random.normal(size=(2, 40, 4))}
    np.savez("data.npz", **arrays, rate=16_000)
    code, out, _ = run(f"quantize {stream.name} --data data.npz --effort fast --json")
    assert (code, json.loads(out)["exact"], json.loads(out)["samples"]) == (0, True, 40)
    np.savez("data.npz", **arrays, rate=np.arange(40))
    assert "rate differs between the samples" in run(f"verify {stream.name} --data data.npz")[2]


@pytest.mark.parametrize(
    ("name", "subtype"), [("a.flac", None), ("a.MP3", None), ("a.ogg", None), ("a.wav", "ULAW")]
)
def test_compressed_sound(tmp_path, name, subtype):
    tone = 0.5 * np.sin(np.arange(16_000) / 5)
    soundfile.write(tmp_path / name, tone, 16_000, subtype)
    assert np.abs(speech.read(tmp_path / name, 16_000)[:16_000] - tone)[2000:-2000].max() < 0.05


def test_avif_is_read_and_heif_is_named(tmp_path):
    Image.new("RGB", (8, 8), (255, 128, 0)).save(tmp_path / "a.avif")
    (tmp_path / "b.HEIC").touch()
    with pytest.warns(bt.QuantizationWarning, match="'b.HEIC' in HEIF"):
        colour = batch_of(tmp_path, IMAGES).mean((0, 2, 3))
    torch.testing.assert_close(colour, torch.tensor([1.0, 0, -1]), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("name", "dtype", "most", "cause"),
    [
        ("a.png", np.uint16, 4095, "fill only 8 to 14 bits"),
        ("a.tiff", np.int32, 255, "fill only 8 to 14 bits"),
        ("a.tiff", np.int32, 10**6, "32-bit numbers of unknown range"),
    ],
)
def test_deep_pixels_of_an_unknown_range(tmp_path, name, dtype, most, cause):
    Image.fromarray(np.full((4, 4), most, dtype)).save(tmp_path / name)
    with pytest.raises(bt.QuantizationError, match=cause):
        batch_of(tmp_path, IMAGES)


def test_one_dark_image_among_bright_ones_is_read(tmp_path):
    for name, value in ("a.png", 900), ("b.png", 65535):
        Image.fromarray(np.full((4, 4), value, np.uint16)).save(tmp_path / name)
    assert batch_of(tmp_path, IMAGES).mean((1, 2, 3)).round().tolist() == [-1, 1]


def test_a_hugging_face_model_uses_its_own_processor(tmp_path):
    processor = transformers.EfficientNetImageProcessor(size={"height": 16, "width": 16})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
    for part in processor, transformers.ViTModel(transformers.ViTConfig(**sizes)):
        part.save_pretrained(tmp_path / "vit")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))
    image.save(tmp_path / "a.png")
    found = batch_of(tmp_path / "a.png", load_model(f"hf:{tmp_path / 'vit'}", None))
    assert torch.equal(found, processor(image, return_tensors="pt").pixel_values)
