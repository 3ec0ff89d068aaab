"""`per_token` for single layers."""

import pytest
import torch
from support import calibrated, sqnr, verified
from torch import nn
from transformer_cases import TEXT, first, tokens

import bittrue as bt
from bittrue.planning import Kind


def by_token(qmodel):
    return {step.name for step in qmodel.plan.layers.values() if step.kind is Kind.PER_TOKEN}


def test_a_plain_network_follows_inputs_beyond_its_calibration():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
    data, large = [torch.randn(16, 32)], 50 * torch.randn(16, 32)
    qmodel = calibrated(model, data, overrides={"*": {"per_token": True}})
    assert (
        sqnr(model(large), qmodel(large))
        > 35
        > 5
        > sqnr(model(large), calibrated(model, data)(large))
    )
    assert verified(qmodel, [large]).exact


@pytest.mark.parametrize(("form", "wanted"), [("integer", True), ("per_token", False)])
def test_one_layer_of_a_transformer(form, wanted):
    model, data, name = TEXT["bert"](), [tokens(), tokens()], "encoder.layer.0.output.dense"
    usual = calibrated(model, data, transformers=form)
    qmodel = calibrated(model, data, transformers=form, overrides={name: {"per_token": wanted}})
    assert by_token(qmodel) ^ by_token(usual) == {name}
    deployed = first(qmodel(**data[0]))
    assert sqnr(first(model(**data[0])), deployed) > 25 and verified(qmodel, data).exact
    first(qmodel.train()(**data[0])).sum().backward()
    assert qmodel.model.get_submodule(name).weight.grad.any()


@pytest.mark.parametrize(
    ("target", "message"), [("litert", "cannot do"), ("onnxruntime", "no linear layer")]
)
def test_it_is_refused_where_it_would_do_nothing(target, message):
    with pytest.raises(bt.QuantizationError, match=message):
        calibrated(target=target, overrides={"conv1": {"per_token": True}})
