"""Below 8 bits, only what gains from it is narrowed."""

import pytest
import torch
import trained
from support import assert_exact, calibrated
from torch import nn

import bittrue as bt

NARROW = {"weight_bits": 4, "activation_bits": 4}


def widths(qmodel, kind):
    return {row.name: row.format.bits for row in qmodel.plan if row.kind == kind and row.format}


def narrow(qmodel, kind):
    return {name for name, bits in widths(qmodel, kind).items() if bits < 8}


def prepared(**options):
    return bt.prepare(trained.classifier(), trained.batches()[0][0], **NARROW | options)


def test_small_ends_and_what_no_product_reads_keep_8_bits():
    qmodel = prepared()
    assert narrow(qmodel, "weight") == {
        f"{x}.0.weight" for x in ("first", "second", "down", "last")
    }
    activations = list(widths(qmodel, "activation").values())
    assert activations.count(4) == 4 and activations[0] == activations[-1] == 8
    bt.calibrate(qmodel, trained.batches()[:2])
    assert_exact(qmodel, trained.batches()[:1])


def test_an_end_that_holds_many_of_the_weights_is_narrowed():
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 100))
    qmodel = bt.prepare(model, torch.randn(2, 4), weight_bits=4)
    assert narrow(qmodel, "weight") == {"2.weight", "3.weight"}


def test_the_user_has_the_last_word():
    assert "fc.weight" in narrow(prepared(overrides={"fc": {"weight_bits": 4}}), "weight")
    everything = prepared(narrow_all=True)
    assert {*widths(everything, "weight").values(), *widths(everything, "activation").values()} == {
        4
    }


@pytest.mark.parametrize("has_record", [True, False])
def test_a_state_that_narrowed_everything_still_loads(has_record):
    data = trained.batches()[:2]
    old = calibrated(trained.classifier(), data, narrow_all=True, **NARROW)
    state = {k: x for k, x in old.state_dict().items() if has_record or "_extra_state" not in k}
    assert has_record or len(state) < len(old.state_dict())
    (new := prepared().eval()).load_state_dict(state)
    assert torch.equal(new(data[0][0]), old(data[0][0]))
