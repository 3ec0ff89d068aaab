"""The command's scores for detectors, for models that make pictures, and for transcripts."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import bittrue as bt
from bittrue.cli.images import Preprocessing
from bittrue.cli.labels import csv_labels
from bittrue.cli.tasks.box_labels import coco_boxes, yolo_boxes
from bittrue.cli.tasks.heads import head_of
from bittrue.cli.tasks.restoration import references

# Each cell of 8 pixels is a box. It is an object of the class 0 if it is red, and of 1 if green.
DETECTOR = """
import torch
from torch import nn

class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.Conv2d(3, 3, 8, 8)
        colours = torch.tensor([[1.0, 1, -2], [1, -1, 0], [-1, 1, 0]])
        self.cells.weight.data = colours[..., None, None].repeat(1, 1, 8, 8) * 10 / 64
        self.cells.bias.data = torch.tensor([-5.0, 0, 0])
        centres = torch.cartesian_prod(torch.arange(4), torch.arange(4)).flip(1) * 8.0 + 4
        self.register_buffer("boxes", torch.cat([centres, torch.full((16, 2), 8.0)], 1))

    def forward(self, x):
        scores = self.cells(x).flatten(2).transpose(1, 2).sigmoid()
        return torch.cat([self.boxes + 0 * scores[..., :1], scores], 2)
"""
DETECT = "detector.py:Detector --size 32 --mean 0 --std 1 --data set/images"


@pytest.fixture
def photographs(run):
    """Of 64 by 32 pixels, so that they are halved and padded. One box is in the wrong class."""
    Path("detector.py").write_text(DETECTOR)
    coco = {"images": [], "annotations": [], "categories": [{"id": 7}, {"id": 3}]}
    for folder in "images", "labels":
        Path("set", folder).mkdir(parents=True)
    for index in range(16):
        column, row, kind = index % 4, index // 4 % 2, index // 8
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[16 * row : 16 * row + 16, 16 * column : 16 * column + 16, kind] = 255 - 70 * (
            index == 7
        )
        Image.fromarray(pixels).save(f"set/images/{index}.png")
        kind = 1 if index == 7 else kind
        line = f"{kind} {column / 4 + 1 / 8} {row / 2 + 1 / 4} 0.25 0.5\n"
        Path(f"set/labels/{index}.txt").write_text(line)
        coco["images"].append({"id": index, "file_name": f"{index}.png", "width": 64, "height": 32})
        box = {"bbox": [16 * column, 16 * row, 16, 16], "category_id": (3, 7)[kind]}
        coco["annotations"].append(box | {"image_id": index})
    Path("coco.json").write_text(json.dumps(coco))


def test_a_detector_is_scored_by_its_mean_average_precision(run, photographs):
    code, out, _ = run(f"quantize {DETECT} --eval-data set/images --json")
    result = json.loads(out)
    # The mislabelled box is the faintest of the red ones, and one of nine green ones is missed.
    assert code == 0 and result["metric"]["name"] == "mAP"
    assert result["metric"]["float"] == pytest.approx(100 * (1 + 89 / 101) / 2)
    assert abs(result["metric"]["drop"]) < 1
    assert result["preprocessing"]["letterbox"] == "centre"
    assert result["quality"]["outputs"][0]["kind"] == "boxes with scores"
    assert Path("out/report.html").read_text().count("data:image/jpeg") == 8
    code, out, _ = run(f"verify {DETECT} --labels coco.json --json")
    assert json.loads(out)["metric"] == pytest.approx(result["metric"])
    moved, swapped = (
        json.loads(run(f"verify {DETECT} {flag} --json")[1])["metric"]["float"]
        for flag in ("--letterbox-corner", "--bgr")
    )
    assert moved == pytest.approx(result["metric"]["float"]) and swapped < 60


def test_a_classifier_is_not_letterboxed_for_the_boxes_beside_its_images(run, photographs):
    job = "net.py:build --weights weights.pt --size 8 --mean 0 --std 1 --data set/images"
    result = json.loads(run(f"quantize {job} --effort fast --json")[1])
    assert "letterbox" not in result["preprocessing"]


def test_labels_of_another_task_are_refused(run, photographs):
    code, _, err = run(
        "quantize net.py:build --size 8 --mean 0 --std 1 --data data --labels coco.json"
    )
    assert code == 2 and "is taken for boxes" in err
    Path("classes.csv").write_text("0.png,1")
    code, _, err = run(f"quantize {DETECT} --labels classes.csv")
    assert code == 2 and "holds no boxes" in err


def test_max_drop_searches_for_a_model_that_meets_it(run):
    job = "net.py:build --weights weights.pt --data data --size 8 --mean 0 --std 1 --json"
    state = {"0.weight": (1 + 0.2 * torch.eye(3)).view(3, 3, 1, 1), "0.bias": torch.zeros(3)}
    torch.save(state, "weights.pt")
    code, out, _ = run(f"quantize {job} --weight-bits 2 --effort fast")
    assert json.loads(out)["accuracy"] < 0.7
    code, out, _ = run(f"quantize {job} --weight-bits 2 --effort fast --max-drop 1")
    result = json.loads(out)
    assert (code, result["accuracy"]) == (0, 1) and "steered" in result["data"]
    assert "more weight bits for '0'" in result["improvements"][0]["detail"]


def test_a_poor_file_is_written_and_the_command_exits_with_3(run):
    job = "net.py:build --data data --size 8 --mean 0 --std 1 --weights weights.pt"
    torch.save(
        {"0.weight": torch.eye(3).view(3, 3, 1, 1), "0.bias": torch.full((3,), 900.0)}, "weights.pt"
    )
    code, out, err = run(f"quantize {job} --effort fast")
    assert code == 3 and "POOR" in out and "far from the float model" in err
    assert Path("out/model.onnx").exists()
    code, out, _ = run(f"quantize {job}")
    assert code == 0 and "more activation bits" in out
    assert "more activation bits" in Path("out/report.html").read_text()


SIZE, BOX = (64, 64), torch.tensor([16.0, 8, 40, 24])


def _one_object(form):
    rows = torch.zeros(1, 84, 8)
    rows[..., :4] = torch.tensor([28.0, 16, 24, 16])
    rows[0, 9, 4], rows[0, 9, 6] = 0.9, 1
    scores = rows[..., 5:] * rows[..., 4:5]
    if form == "yolox":  # the anchor 9 is the cell (1, 1), at a stride of 8
        rows[..., :4] = torch.tensor([2.5, 1, math.log(3), math.log(2)])
        rows[0, 0, 2] = -1
    return {
        "yolov5": [rows],
        "yolox": [rows],
        "yolov8": [torch.cat([rows[..., :4], scores], 2).mT],
        "in shares": [torch.cat([rows[..., :4] / 64, scores], 2).mT],
        "end to end": [torch.tensor([[[*BOX, 0.9, 1], [0, 0, 0, 0, 0, 0]]])],
        "ssd": [
            torch.cat([1 - scores.sum(2, keepdim=True), scores], 2),
            (BOX / 64).expand(1, 84, 4),
        ],
    }[form]


@pytest.mark.parametrize("form", ["yolov5", "yolox", "yolov8", "in shares", "end to end", "ssd"])
def test_the_usual_heads(form):
    outputs = _one_object(form)
    if form == "in shares":
        outputs[0][0, 0, 0] = 1.01  # some box always passes the edge
    boxes, scores = head_of(outputs, SIZE)([y[0] for y in outputs])
    ((anchor, kind),) = scores.nonzero().tolist()
    assert (kind, float(scores.max())) == (1, pytest.approx(0.9))
    assert torch.allclose(boxes[anchor], BOX)


SHARES = st.integers(1, 99).map(lambda n: n / 200)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 79), SHARES, SHARES, SHARES, SHARES), max_size=3),
    st.sampled_from([(" ", "."), ("\t", "."), (",", "."), (", ", "."), (";", ","), (" ", ",")]),
    st.sampled_from(["", "\n", "class x y w h\n", "Boxes\n\n"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_label_files_as_people_save_them(tmp_path_factory, boxes, marks, title, end):
    folder = tmp_path_factory.mktemp("labels")
    lines = (marks[0].join(str(n).replace(".", marks[1]) for n in box) for box in boxes)
    (folder / "A.TXT").write_bytes((title + end.join(lines)).encode("utf-8-sig"))
    found, none = yolo_boxes(folder, ["a.jpg", "empty.jpg"])
    wanted = [(k, (x - w / 2, y - h / 2, x + w / 2, y + h / 2), False) for k, x, y, w, h in boxes]
    assert (found, none) == (wanted, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 100 50 20 20", "line 1, has numbers outside"),
        ("0 .5 .5 .1 .1\ncat .5 .5 .1 .1", "line 2, is 'cat"),
    ],
)
def test_a_label_file_that_cannot_be_used(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(bt.QuantizationError, match=message):
        yolo_boxes(tmp_path, ["a.jpg"])
    with pytest.raises(bt.QuantizationError, match="named after an image"):
        yolo_boxes(tmp_path, ["b.jpg"])


def test_a_coco_file_must_list_every_image(photographs):
    with pytest.raises(bt.QuantizationError, match=r"does not list 'x\.png'"):
        coco_boxes(Path("coco.json"), ["0.png", "x.png"])


def test_a_letterbox_keeps_the_whole_image(tmp_path):
    Image.new("RGB", (40, 20), (255, 0, 0)).save(file := tmp_path / "a.png")
    own = Preprocessing(size=(8, 8), letterbox="centre", bgr=True)
    x = (own(file) * 255).round()
    assert own.place_of(file) == (0, 2, 8, 4)
    assert x[:, 0, 0].tolist() == [114] * 3 and x[:, 2:6].mean((1, 2)).tolist() == [0, 0, 255]


ENLARGER = """
import torch
from torch import nn

def build():
    conv = nn.Conv2d(3, 12, 1, bias=False)
    conv.weight.data = torch.eye(3).repeat_interleave(4, 0)[..., None, None]
    return nn.Sequential(conv, nn.PixelShuffle(2))
"""


def test_pictures_are_scored_by_their_psnr_at_their_own_size(run):
    Path("enlarger.py").write_text(ENLARGER)
    for folder in "low", "high":
        Path(folder).mkdir()
    for index in range(4):
        small = np.indices((10 + index, 12, 3)).sum(0).astype(np.uint8) * 7
        Image.fromarray(small).save(f"low/{index}_LR.png")
        Image.fromarray(small.repeat(2, 0).repeat(2, 1) + 5).save(f"high/{index}_HR.png")
    job = "enlarger.py:build --mean 0 --std 1 --data low --labels high --json"
    code, out, _ = run(f"quantize {job} --eval-data low")
    metric = json.loads(out)["metric"]
    assert code == 0 and metric["float"] == pytest.approx(20 * math.log10(255 / 5))
    assert abs(metric["drop"]) < 0.5 and json.loads(run(f"verify {job}")[1])["metric"] == metric
    with pytest.raises(bt.QuantizationError, match=r"no picture for '9\.png'"):
        references(Path("high"), ["9.png"])


@pytest.mark.parametrize(
    "text",
    [
        'a YES, "he" said\nb it\'s',
        'a\tYES, "he" said\r\n\r\nb\tit\'s',
        'Path,Votes,Sentence\na.flac,1,"YES, ""he"" said"\nb.flac,2,it\'s',
    ],
)
def test_transcripts_as_people_save_them(tmp_path, text):
    (file := tmp_path / "said.txt").write_bytes(text.encode())
    found = csv_labels(file, ["a.flac", "b.flac"], is_prose=True)
    assert found == ['YES, "he" said', "it's"]


@pytest.mark.slow
def test_a_speech_model_is_scored_by_its_word_error_rate(run):
    Path("letters.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "<unk>": 3}))
    hf.Wav2Vec2CTCTokenizer("letters.json").save_pretrained("ctc")
    hf.Wav2Vec2FeatureExtractor().save_pretrained("ctc")
    front = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    more = {
        "num_hidden_layers": 1,
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    }
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=4, **front, **sizes, **more))
    model.lm_head.bias.data[2] = 9  # so that it always says "A"
    model.save_pretrained("ctc")
    Path("heard").mkdir()
    for name, length in ("one", 2000), ("two", 2400):
        soundfile.write(f"heard/{name}.flac", 0.1 * torch.randn(length).numpy(), 16_000)
    Path("said.txt").write_text("one a.\ntwo a b, c\n")
    code, out, _ = run(
        "quantize hf:ctc --data heard --eval-data heard --labels said.txt --effort fast --json"
    )
    result = json.loads(out)
    assert (code, result["exact"]) == (0, True)
    assert result["metric"] == {"name": "word error rate", "quantized": 50, "float": 50, "drop": 0}
    assert "<td>A</td>" in Path("out/report.html").read_text()


def test_a_budget_that_cannot_be_counted_writes_the_files_and_exits_with_3(run):
    Path("map.py").write_text("import torch\ndef build(): return torch.nn.Conv2d(3, 2, 3)")
    np.save("data.npy", torch.randn(40, 3, 8, 8).numpy())
    code, _, err = run("quantize map.py:build --data data.npy --max-drop 1")
    assert code == 3 and "--max-drop cannot be checked" in err and Path("out/model.onnx").is_file()
