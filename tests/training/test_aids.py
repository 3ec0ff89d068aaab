import pytest
import torch
from support import Net, calibrated, images, same_state, sqnr, state_of

import bittrue as bt


def test_reestimated_statistics_are_those_of_the_data():
    qmodel, data = calibrated(Net(dropout=0.5)), images(6, rows=16)
    weight = qmodel.model.conv1.weight.clone()
    bt.reestimate_batch_norm(qmodel, data)
    assert (
        sqnr(qmodel.model.conv1(torch.cat(data)).var((0, 2, 3)), qmodel.model.bn1.running_var) > 25
    )
    assert torch.equal(weight, qmodel.model.conv1.weight)
    assert not qmodel.model.bn1.training and qmodel.model.bn1.momentum == 0.1


def test_a_failed_reestimation_changes_nothing():
    qmodel = calibrated()
    before = state_of(qmodel)
    with pytest.raises(bt.QuantizationError, match="Batch 3"):
        bt.reestimate_batch_norm(qmodel, [*images(), images()[0] * torch.nan])
    assert same_state(before, state_of(qmodel))


def test_the_penalty_stops_weights_flipping_between_codes():
    def flips(strength):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(16, 8, bias=False), torch.randn(256, 16)
        qmodel = calibrated(model, [x], weight_bits=3, wide_outputs=True)
        qmodel.configure_training(ranges="frozen")
        optimizer, history = torch.optim.SGD(qmodel.parameters(), 0.05), []
        for step in range(120):
            loss = (qmodel.train()(x) - model(x).detach()).square().mean()
            optimizer.zero_grad()
            (loss + strength * step / 120 * bt.oscillation_penalty(qmodel)).backward()
            optimizer.step()
            if step >= 100:
                history.append(qmodel.simulation.deployment().weight_of("linear").codes)
        return int((torch.stack(history).diff(dim=0) != 0).sum())

    assert flips(1.0) < flips(0.0) / 5
