import csv
import os

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import bittrue as bt
from bittrue.cli import hugging_face, images
from bittrue.cli.arrays import read_arrays
from bittrue.cli.classes import Classes
from bittrue.cli.labels import csv_labels, folder_labels
from bittrue.cli.recipe import load_recipe

FILES = ["cats/a.jpg", "dogs/é 1.png", "dogs/b.jpg"]
PETS = Classes(3, [["cat"], ["hot dog", "n07697537"], ["dog"]])


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "CMYK", "P", "I;16"])
def test_every_image_mode_gives_the_same_grey(mode, tmp_path):
    grey = Image.new("L", (9, 7), 102)
    image = (
        Image.fromarray(np.full((7, 9), 102 * 257, np.uint16))
        if mode == "I;16"
        else grey.convert(mode)
    )
    image.save(tmp_path / "a.tiff")
    pixels = images.Preprocessing(size=(4, 4))(tmp_path / "a.tiff")
    torch.testing.assert_close(pixels, torch.full((3, 4, 4), 0.4))


def test_exif_rotation_is_applied(tmp_path):
    image, exif = Image.fromarray(np.arange(16, dtype=np.uint8).reshape(4, 4)), Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "a.png", exif=exif)
    pixels = images.Preprocessing(1, (4, 4))(tmp_path / "a.png")[0] * 255
    assert torch.equal(pixels.round(), torch.arange(16.0).view(4, 4).rot90(-1))


def test_preprocessing_equals_torchvisions(tmp_path):
    from torchvision import transforms as t

    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (50, 77, 3), np.uint8))
    image.save(tmp_path / "a.png")
    theirs = t.Compose([t.Resize(32), t.CenterCrop(28), t.ToTensor(), t.Normalize(0.4, 0.2)])(image)
    ours = images.Preprocessing(3, (28, 28), 0.875, "bilinear", [0.4], [0.2])(tmp_path / "a.png")
    torch.testing.assert_close(ours, theirs)


def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "a.png")
    with pytest.raises(bt.QuantizationError, match="80 million pixels"):
        images.Preprocessing(size=(4, 4))(tmp_path / "a.png")


@settings(max_examples=60)
@given(
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    spell=st.sampled_from(
        [str, str.upper, lambda n: "C:\\x\\" + n.replace("/", "\\"), lambda n: n[5:]]
    ),
    above=st.sampled_from([[], [["file", "Label"]], [["My labels"], [], ["file", "class"]]]),
    order=st.permutations(range(3)),
    flipped=st.booleans(),
)
def test_a_csv_in_any_usual_form(tmp_path, delimiter, encoding, spell, above, order, flipped):
    labels = ["cat", "hot dog, big", "dog"]
    rows = above + [[spell(FILES[i]), labels[i]] for i in order] + [["absent.jpg", "cat"], []]
    with (tmp_path / "l.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(row[:: 1 - 2 * flipped] for row in rows)
    assert csv_labels(tmp_path / "l.csv", FILES) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,0\nb.jpg,1", "no row for 'dogs/é 1.png'"),
        ("a.jpg,0\na.jpg,1", "row 2.*second label"),
        ("a.jpg,0\nb.jpg,", "row 2.*no label"),
        ("a.jpg,0,5\nb.jpg,1,6", "2 columns"),
        ("x.jpg,0", "no row with one of the samples"),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, text, message):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(bt.QuantizationError, match=message):
        csv_labels(tmp_path / "l.csv", FILES)


def test_labels_meet_the_models_classes():
    assert folder_labels([f"val/{name}" for name in FILES]) == ["cats", "dogs", "dogs"]
    assert PETS.indices(["Dog", "hot_dog", "n07697537"], "x") == [2, 1, 1]
    assert PETS.indices(["2.0", "0", "1.000e+00"], "x") == [2, 0, 1]
    assert Classes(2).indices(["b", "a"], "x", folders=True) == [1, 0]
    for classes, labels, message in [
        (PETS, ["cats", "dog", "hot dog"], "Did you mean 'cat'"),
        (PETS, ["1", "n/a"], "'n/a' is not"),
        (PETS, ["1", "3"], "from 0 to 2"),
        (Classes(3), ["a", "b"], "3 unnamed classes"),
        (Classes(11), list(map(str, range(11))), "either order"),
    ]:
        with pytest.raises(bt.QuantizationError, match=message):
            classes.indices(labels, "x", folders=True)


def test_unquoted_layer_names_in_a_recipe(tmp_path):
    text = 'mean = 1\n[overrides]\nlayer1.0.conv = "float"\n"f*" = {weight_bits = 4}'
    text += "\na.b.weight_bits = 6"
    (tmp_path / "r.toml").write_text(text)
    recipe = load_recipe(tmp_path / "r.toml", {})
    expected = {"layer1.0.conv": "float", "f*": {"weight_bits": 4}, "a.b": {"weight_bits": 6}}
    assert recipe.overrides == expected and recipe.mean == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("weight-bits = 4", "Did you mean 'weight_bits'"),
        ('samples = "many"', "'samples'"),
        ("", "sets nothing"),
        ("effort = best", "must be TOML"),
        ("#" * 1_000_001, "over 1 MB"),
        ("mean = [123.675, 116.28, 103.53]\nstd = [58.4, 57.1, 57.4]", "0 to 255.*--mean 0.485,"),
        ('target = "C:\\Users\\me\\chip.toml"', "Windows path with forward slashes"),
        ("a." * 15_000 + "b = 1", "over 32 dotted parts"),
    ],
    ids=["key", "type", "empty", "syntax", "size", "units", "backslashes", "depth"],
)
def test_a_wrong_recipe(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(bt.QuantizationError, match=message):
        load_recipe(tmp_path / "r.toml", {})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViTImageProcessor", {}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
        ("CLIPImageProcessor", {}),
        ("DeiTImageProcessor", {}),
    ],
)
def test_preprocessing_follows_a_hugging_face_processor(tmp_path, name, options):
    coarse = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8)
    image = Image.fromarray(coarse).resize((400, 300), Image.Resampling.BICUBIC)
    image.save(tmp_path / "a.png")
    processor = getattr(transformers, name)(**options)
    theirs = processor(image, return_tensors="pt")["pixel_values"][0]
    ours = hugging_face.preprocessing_of(processor.to_dict(), 3)(tmp_path / "a.png")
    assert (ours - theirs).abs().mean() < 0.03


@pytest.mark.parametrize(
    "text",
    [
        "id,file,label\n1,2.jpg,dog\n2,1.jpg,cat",
        "file,label,class_name\n1.jpg,cat,a cat\n2.jpg,dog,a dog",
        ",file,species\n0,1.jpg,cat\n1,2.jpg,dog",
        "train/1.jpg,dog\nval/1.jpg,cat\nval/2.jpg,dog\ntrain/2.jpg,cat",
        "File;Split;Label\n1.jpg;train;dog\n1.jpg;val;cat\n2.jpg;val;dog",
    ],
    ids=["id", "two classes", "pandas", "splits", "split column"],
)
def test_the_header_and_the_folder_decide(tmp_path, text):
    (tmp_path / "l.csv").write_text(text)
    found = csv_labels(tmp_path / "l.csv", ["1.jpg", "2.jpg"], root=tmp_path / "val")
    assert found == ["cat", "dog"]


@pytest.mark.parametrize("text", ["1,2.jpg,dog\n2,1.jpg,cat", "1,2,dog\n2,1,cat"])
def test_without_a_header_numbers_are_ambiguous(tmp_path, text):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(bt.QuantizationError, match="Put the header"):
        csv_labels(tmp_path / "l.csv", ["1.jpg", "2.jpg"])


def test_labels_in_another_code_page(tmp_path):
    (tmp_path / "l.csv").write_text("кот.jpg,0", "cp1251")
    with (
        pytest.warns(bt.QuantizationWarning, match="is not UTF-8"),
        pytest.raises(bt.QuantizationError, match="no row"),
    ):
        csv_labels(tmp_path / "l.csv", ["кот.jpg"])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_transparent_ground_is_white(tmp_path, mode):
    pixels = np.zeros((4, 4, 4), np.uint8)
    pixels[:2, :, 3] = 255
    Image.fromarray(pixels).convert(mode).save(tmp_path / "a.png")
    read = images.Preprocessing(size=(4, 4))(tmp_path / "a.png")
    assert read[:, :2].max() == 0 and read[:, 2:].min() == 1


def test_a_folder_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    def scandir(path, listing=os.scandir):
        if str(path).endswith("dogs"):
            raise PermissionError(13, "Permission denied", path)
        return listing(path)

    (tmp_path / "dogs").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)  # root can read any folder
    with pytest.raises(bt.QuantizationError, match=r"dogs' cannot be read \(Permission"):
        images.find(tmp_path)


class TwoInputs(nn.Module):
    def forward(self, x, y):
        return x + y


@pytest.mark.parametrize(
    ("model", "keys", "inputs", "labelled"),
    [
        (TwoInputs(), ("x", "y"), 2, False),
        (nn.Identity(), ("x", "y"), 1, True),
        (nn.Identity(), ("x_train", "y_train"), 1, True),
        (nn.Identity(), ("X", "Labels"), 1, True),
    ],
)
def test_which_arrays_are_inputs(tmp_path, model, keys, inputs, labelled):
    second = np.arange(3) if labelled else np.ones((3, 2))
    np.savez(tmp_path / "a.npz", **dict(zip(keys, (np.ones((3, 2)), second), strict=True)))
    stored = read_arrays(tmp_path / "a.npz", model, "x")
    count, batch, labels = stored.count, stored.read([0, 1]), stored.labels
    assert (count, len(batch) if isinstance(batch, dict) else 1) == (3, inputs)
    assert labels == (["0", "1", "2"] if labelled else None)


def test_arrays_of_several_splits_name_the_keys_wanted(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.ones((3, 2)), x_test=np.ones((3, 2)))
    with pytest.raises(bt.QuantizationError, match="'x_test', and the model takes 'input'"):
        read_arrays(tmp_path / "a.npz", nn.Identity(), "x")
