import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, assert_exact, calibrated, images
from torch import nn

import bittrue as bt


def load(folder, text, encoding="utf-8"):
    (folder / "chip.toml").write_text(text, encoding)
    return bt.Target.load(folder / "chip.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_extends_merges_tables(tmp_path, encoding):
    target = load(tmp_path, 'extends = "onnxruntime"\n[weights]\nper_channel = false', encoding)
    assert (target.name, target.weights.per_channel) == ("chip", False)
    assert target.weights.scheme == "symmetric"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "onnxruntime"\n[weights]\nper_chanel = true', "per_chanel.*'per_channel'"),
        ('extend = "onnxruntime"', "'extends'"),
        ('extends = "onnxruntim"', "Did you mean 'onnxruntime'"),
        ('extends = "chip.toml"', "extends itself"),
        ('extends = "onnxruntime"\n[activations]\nbits = [32]', "activations.bits"),
        ('extends = "onnxruntime"\nformat_version = 99', "format_version"),
        (
            'extends = "vitis-dpu"\n[limits.conv]\nops = ["conv"]\nrequire = {kernal = [3]}',
            "'kernel'",
        ),
        ('extends = "vitis-dpu"\n[limits.a]\nops = ["conv"]\nrequire.stride.mx = 3', "mx.*'max'"),
        ('extends = "vitis-dpu"\n[fusions]\nconv = ["rellu"]', "fusions.conv.*'relu'"),
        ('extends = "vitis-dpu"\n[shifts]\nraed = 3', "shifts.raed.*'read'"),
        ('extends = "vitis-dpu"\n[weights]\nper_channel = true', "'shifts' needs"),
        ('extends = "tidl-am68a"\n[activations]\nbits = [16]', "file.opset"),
        ("", "lacks the key"),
        ("[[[", "cannot be read"),
    ],
)
def test_a_wrong_file_names_the_key(tmp_path, text, message):
    with pytest.raises(bt.QuantizationError, match=message):
        load(tmp_path, text)


@settings(max_examples=60)
@given(st.data())
def test_a_damaged_file_loads_or_is_refused_cleanly(tmp_path, data):
    text = (TESTS / "data/target-v1.toml").read_text()
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + data.draw(st.text("[]=\"'.,0a\n", max_size=3)) + text[start + 3 :]
    try:
        assert isinstance(load(tmp_path, text), bt.Target)
    except bt.QuantizationError as error:
        assert "chip.toml" in str(error)


def test_a_version_1_file_opens_whole():
    target = bt.Target.load(TESTS / "data/target-v1.toml")
    assert (target.name, target.integer_ops) == ("small-chip", ("conv", "linear", "add"))
    assert str(target.weights.format(4)) == "4-bit narrow power-of-two half_away"
    assert str(target.activations.format(8)) == "8-bit unsigned power-of-two"


@pytest.mark.parametrize(
    "rules",
    [
        '[weights]\nscheme = "narrow"\n[activations]\nscheme = "narrow"',
        '[weights]\nscheme = "asymmetric"\nper_channel = false\n[activations]\nscheme = "unsigned"',
        '[weights]\npower_of_two = true\n[activations]\nscheme = "symmetric"\npower_of_two = true',
        '[weights]\nrounding = "half_away"',
    ],
)
def test_every_scheme_exports_exactly(tmp_path, rules):
    assert_exact(calibrated(target=load(tmp_path, f'extends = "onnxruntime"\n{rules}')), images())


def test_every_name_loads_and_every_target_cites_sources():
    targets = {name: bt.Target.load(name) for name in bt.Target.names()}
    assert all(name in (t.name, *t.aliases) and t.sources for name, t in targets.items())
    assert targets["tidl-j721e"] == targets["tidl-tda4vm"] and len(set(targets.values())) > 15


@pytest.mark.parametrize(
    ("chip", "version"),
    [
        ("Snapdragon 888", "-v68"),
        ("Snapdragon 8+ Gen 1", ""),
        ("SM8650", "-v73"),
        ("snapdragon_8_gen_2", "-v73"),
    ],
)
def test_a_snapdragons_name_chooses_its_htp(chip, version):
    assert bt.Target.load(chip).name == f"qualcomm-htp{version}"


def test_a_target_as_people_write_it(tmp_path):
    with pytest.raises(bt.QuantizationError, match="Did you mean 'tidl-am68a'"):
        bt.Target.load("TIDL-AM68")
    assert bt.Target.load("TIDL-AM68A") == bt.Target.load("tidl-am68a")
    assert load(tmp_path, 'extends = "onnxruntime"\n[weights]\nbits = 8').weights.bits == (8,)


def test_a_name_with_a_terminal_escape_stays_text(tmp_path):
    target = load(tmp_path, 'extends = "vitis-dpu"\nname = "a\\u001b[2Jb"')
    printed = str(bt.inspect(nn.Sigmoid(), images()[0], target=target))
    assert "\x1b" not in printed and r"a\x1b[2Jb" in printed
