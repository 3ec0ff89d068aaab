import copy
import json
import tracemalloc

import pytest
import torch
from edge_models import Decoder, Mobile
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Net, calibrated, images, same_state, state_of
from torch import nn

import bittrue as bt


def old(low, high, symmetric="False", **more):
    return [{"bitwidth": 8, "is_symmetric": symmetric, "min": low, "max": high} | more]


def document(**keys):
    activations = {"input": old(-1.0, 1.55), "/0/Gemm_output_0": old(-5.19, 2.23)}
    weights = {"0.weight": old(-1.28, 1.27, "True")}
    return {"activation_encodings": activations, "param_encodings": weights} | keys


@pytest.fixture(scope="module")
def prepared():
    return bt.prepare(nn.Sequential(nn.Linear(4, 2)), torch.zeros(2, 4), target="aimet")


def listed(name, scale, offset, **more):
    entry = {"name": name, "dtype": "INT", "bw": 8, "enc_type": "PER_TENSOR", "is_sym": False}
    return entry | {"scale": [scale], "offset": [offset]} | more


SAME = {
    "0.4.0": document(),
    "stale scale and a positive offset": document(
        version="0.5.0",
        param_encodings={"0.weight": old(-1.28, 1.27, "true", scale=1, offset=128.0, dtype="int")},
    ),
    "JSON booleans": document(
        version="0.6.1",
        quantizer_args={"is_symmetric": True},
        param_encodings={"0.weight": old(-1.28, 1.27, True) * 2},
    ),
    "by module": document(
        version="1.0.0",
        activation_encodings={
            "0": {"input": {"0": old(-1, 1.55)[0]}, "output": {"0": old(-5.19, 2.23)[0]}}
        },
    ),
    "1.0.0": {
        "version": "1.0.0",
        "activation_encodings": [listed("t.1", 0.01, -100), listed("7", 7.42 / 255, -178.0)],
        "param_encodings": [listed("0.weight", 0.01, -128, is_sym="True")],
    },
    "2.0.0": {
        "version": "2.0.0",
        "encodings": [
            {"name": "input", "output_dtype": "int8", "y_scale": 0.01, "y_zero_point": -28},
            {"name": "output", "output_dtype": "uint8", "y_scale": 7.42 / 255, "y_zero_point": 178},
            {"name": "0.weight", "output_dtype": "int8", "y_scale": [0.01, 0.01], "axis": 0},
            {"name": "0.bias", "output_dtype": "int32", "y_scale": 1e-4},
        ],
    },
}


@pytest.mark.filterwarnings("error::bittrue.QuantizationWarning")
@pytest.mark.parametrize("form", SAME)
def test_every_version_gives_the_same_grids(prepared, tmp_path, form):
    (tmp_path / "m.encodings").write_text(json.dumps(SAME[form]), "utf-8-sig")
    qmodel = copy.deepcopy(prepared)
    assert sorted(bt.load_encodings(qmodel, tmp_path / "m.encodings")) == ["0", "0.weight", "input"]
    for name, scale, offset in (
        ("input", 0.01, -100),
        ("0", 7.42 / 255, -178),
        ("0.weight", 0.01, -128),
    ):
        found = qmodel.encodings.get(name)
        assert (found.scale[-1], found.offset) == (pytest.approx(scale), offset)
    assert qmodel.calibrated


def with_weight(entry):
    return document(param_encodings={"0.weight": entry})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (document(version="3.0.0"), "'version'"),
        (document(param_encoding={}), "Did you mean 'param_encodings'"),
        (document(param_encodings={"0.wieght": old(-1, 1)}), "Did you mean '0.weight'"),
        (with_weight(old(-1, 1, "__import__('os')")), "0.weight.*is_symmetric"),
        (with_weight(old(1, -1)), "0.weight.*'min' above"),
        (with_weight(old(-1, float("nan"))), "0.weight.*'max'"),
        (with_weight(old(-1, 1, "True", bitwidth=32)), "0.weight.*bits"),
        (with_weight(old(-1, 2)), "0.weight.*offset -85.*symmetric"),
        (with_weight(old(-1.28, 1.27, "True") * 3), "0.weight.*3 scales"),
        (with_weight(old(-1, 1, "True", scael=1)), "Did you mean 'scale'"),
        (document(param_encodings=[listed("0.weight", 1, -128, enc_type="LPBQ")]), "enc_type"),
        (document(param_encodings=[listed("0.weight", 0, -128)]), "'scale'"),
        ({"version": "1.0.0"}, "no entry"),
    ],
)
def test_a_wrong_file_names_the_key_and_changes_nothing(prepared, data, message):
    qmodel = copy.deepcopy(prepared)
    data = copy.deepcopy(data)
    if "activation_encodings" in data:  # a change of width comes before the fault is met
        data["activation_encodings"]["/0/Gemm_output_0"][0]["bitwidth"] = 4
    with pytest.raises(bt.QuantizationError, match=message):
        bt.load_encodings(qmodel, data)
    assert same_state(state_of(prepared), state_of(qmodel)) and qmodel.plan == prepared.plan


def test_float_entries_and_missing_ones(prepared):
    qmodel = copy.deepcopy(prepared)
    floats = {"0.weight": [{"dtype": "float", "bitwidth": 16}], "gone.weight": old(-1, 1)}
    data = document(version="0.5.0", param_encodings=floats)
    del data["activation_encodings"]["input"]
    bt.load_encodings(qmodel, data, strict=False)
    assert qmodel.encodings.format("0.weight") is None
    with pytest.raises(bt.QuantizationError, match="'input' has none"):
        qmodel(torch.zeros(1, 4))


def test_an_encoding_without_a_counterpart_is_reported():
    qmodel = calibrated(target="aimet")
    with pytest.warns(bt.QuantizationWarning, match="'conv1'"):
        bt.load_encodings(
            qmodel, {"activation_encodings": {"conv1": {"output": {"0": old(-1, 1)}}}}
        )


@settings(max_examples=40)
@given(st.floats(2**-20, 2**20, width=32), st.integers(0, 255))
def test_a_set_encoding_reads_back(prepared, scale, zero_point):
    qmodel = copy.deepcopy(prepared)
    for name, encoding in {
        "0": bt.Encoding(8, False, (scale,), -zero_point, 255),
        "0.weight": bt.Encoding(8, True, (scale, scale), -128, 255),
    }.items():
        qmodel.encodings.set(name, encoding)
        assert qmodel.encodings.get(name) == encoding


@settings(max_examples=150)
@given(st.sampled_from(list(SAME)), st.data())
@pytest.mark.filterwarnings("ignore::bittrue.QuantizationWarning")
def test_a_damaged_file_loads_or_is_refused_cleanly(prepared, form, draws):
    data = copy.deepcopy(SAME[form])
    holder, key = data, draws.draw(st.sampled_from(list(data)))
    while isinstance(holder[key], dict | list) and draws.draw(st.integers(0, 4)):
        holder = holder[key]
        key = draws.draw(
            st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
    holder[key] = draws.draw(
        st.sampled_from([None, [], {}, "", "x", -1, 0, 1e300, 10**30, True, [[]], [None]])
    )
    qmodel = copy.deepcopy(prepared)
    try:
        assert bt.load_encodings(qmodel, data) is not None
    except bt.QuantizationError:
        assert same_state(state_of(prepared), state_of(qmodel))


def test_frozen_encodings_travel_in_state_dicts():
    model, data = Net(), images()
    source, fresh = calibrated(model, data), calibrated(model, data)
    plain = state_of(source)
    source.encodings.freeze("fc.weight")
    fresh.load_state_dict(source.state_dict())
    assert fresh.encodings.is_frozen("fc.weight") and torch.equal(fresh(data[0]), source(data[0]))
    fresh.load_state_dict(plain)
    assert not fresh.encodings.is_frozen("fc.weight") and same_state(plain, state_of(fresh))


@pytest.mark.filterwarnings("error::bittrue.QuantizationWarning")
@pytest.mark.parametrize("target", ["aimet", "qualcomm-htp", "tidl-am68a"])
@pytest.mark.parametrize("make", [Mobile, Decoder])
@pytest.mark.sweep
def test_a_file_by_modules_restores_the_grids_of_functions_too(tmp_path, make, target):
    model, data = make().eval(), images(side=24)
    qmodel, fresh = (
        calibrated(model, data, target=target),
        bt.prepare(model, data[0], target=target),
    )
    bt.load_encodings(fresh, bt.export(qmodel, tmp_path / "m.encodings"))
    for row in qmodel.plan:
        if row.kind != "bias" and row.format:
            ours, theirs = (q.encodings.get(row.name) for q in (qmodel, fresh))
            assert theirs.scale == pytest.approx(ours.scale) and theirs.offset == ours.offset, row
    assert torch.equal(fresh.eval()(data[0]), qmodel(data[0]))


def test_nan_in_a_file_is_not_taken_for_a_repeated_key(prepared, tmp_path):
    (path := tmp_path / "m.encodings").write_text(json.dumps(with_weight(old(-1, float("nan")))))
    with pytest.raises(bt.QuantizationError, match=r"0.weight.*'max' \(nan\).*finite"):
        bt.load_encodings(copy.deepcopy(prepared), path)


def test_a_small_file_needs_little_memory(prepared, tmp_path):
    (tmp_path / "e.encodings").write_text(json.dumps(document()))
    qmodel = copy.deepcopy(prepared)
    tracemalloc.start()
    try:
        bt.load_encodings(qmodel, tmp_path / "e.encodings")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert qmodel.calibrated and peak < 20e6
