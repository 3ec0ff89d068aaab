import copy
import warnings

import pytest
import torch
from support import (
    Net,
    assert_exact,
    calibrated,
    images,
    same_state,
    sqnr,
    state_of,
    train_steps,
)
from torch import nn

import bittrue as bt


def scales(qmodel):
    return qmodel.quantizers.levels().scale.detach()


@pytest.mark.parametrize("ranges", ["learned", "tracked", "frozen"])
@pytest.mark.sweep
def test_training_lowers_the_loss_and_the_export_stays_exact(ranges):
    qmodel = calibrated().train().configure_training(ranges=ranges)
    before = scales(qmodel)
    losses = train_steps(qmodel, torch.optim.Adam(qmodel.parameters(), 0.02), images(25))
    assert losses[-1] < 0.85 * losses[0]
    assert torch.equal(before, scales(qmodel)) == (ranges == "frozen")
    assert_exact(qmodel, images())


def test_gradients_are_near_the_float_models():
    model, data = Net(), images(rows=16)
    qmodel = calibrated(model.eval(), data).train().configure_training(freeze_batch_norm=True)
    for each in (model, qmodel):
        each(data[0]).square().sum().backward()
    for ours, theirs in zip(qmodel.model.parameters(), model.parameters(), strict=True):
        assert sqnr(theirs.grad, ours.grad) > 15


def test_no_gradient_reaches_a_clipped_input():
    qmodel = calibrated(nn.Linear(2, 2), [torch.randn(99, 2)], wide_outputs=True).train()
    x = torch.tensor([[0.1, 50.0]], requires_grad=True)
    qmodel(x).sum().backward()
    assert x.grad[0, 0] != 0 and x.grad[0, 1] == 0


@pytest.mark.parametrize(
    "make",
    [lambda p: torch.optim.SGD(p, 1e6), lambda p: torch.optim.AdamW(p, 0.5, weight_decay=1.9)],
)
def test_no_optimizer_ruins_the_scales(make):
    qmodel = calibrated().train()
    before = scales(qmodel)
    train_steps(qmodel, make(qmodel.quantizers.parameters()), images(15))
    assert ((scales(qmodel) / before).log().abs() < 15).all()
    assert_exact(qmodel, images())


def test_weight_decay_does_not_collapse_the_scales():
    qmodel = calibrated().train().configure_training(freeze_batch_norm=True)
    before = scales(qmodel)
    train_steps(
        qmodel, torch.optim.SGD(qmodel.quantizers.parameters(), 0.1, weight_decay=5), images(30)
    )
    assert (scales(qmodel) > 0.8 * before).all()


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_degenerate_batch_norm(per_channel, frozen):
    model = Net()
    model.bn1.weight.data[:2] = torch.tensor([0.0, -1.5])
    model.bn1.running_var[2] = 1e-12
    qmodel = calibrated(model, overrides={"conv*": {"per_channel": per_channel}})
    qmodel.train().configure_training(freeze_batch_norm=frozen)
    losses = train_steps(qmodel, torch.optim.Adam(qmodel.parameters(), 1e-3), images())
    assert torch.tensor(losses).isfinite().all()
    assert all(p.grad.isfinite().all() for p in qmodel.parameters())
    assert_exact(qmodel, images())


def test_nothing_is_lost_between_per_tensor_training_and_the_file():
    model = nn.Sequential(
        nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    )
    model[1].weight.data = torch.logspace(-3, 1, 8)
    data = images(20, channels=8)
    qmodel = calibrated(model, data, overrides={"*": {"per_channel": False}}).train()
    optimizer = torch.optim.Adam(qmodel.parameters(), 1e-3)
    train_steps(qmodel, optimizer, data)
    train_steps(qmodel.configure_training(freeze_batch_norm=True), optimizer, data[:3])
    trained, deployed = qmodel(data[0]), qmodel.eval()(data[0])
    assert sqnr(trained, deployed) > 45
    assert_exact(qmodel, data[:2])


def test_train_mode_applies_equalization_and_rounding_as_eval_does():
    data = images(8, rows=8)
    qmodel = calibrated(data=data, weight_bits=3)
    bt.equalize(qmodel, data)
    bt.adaround(qmodel, data)
    deployed = qmodel(data[0])
    assert sqnr(deployed, qmodel.train().configure_training(freeze_batch_norm=True)(data[0])) > 40


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_batch_leaves_no_trace(bad):
    qmodel, data = calibrated().train().configure_training(ranges="tracked"), images(6)
    optimizer = bt.GradBoost(torch.optim.SGD(qmodel.parameters(), 0.01))
    train_steps(qmodel, optimizer, data[:2])
    before = state_of(qmodel)
    data[2][1, 1, 1, 1] = bad
    with pytest.warns(bt.QuantizationWarning, match="'conv1'"):
        train_steps(qmodel, optimizer, data[2:3])
    assert same_state(before, state_of(qmodel))
    assert all(entry["high"].isfinite().all() for entry in optimizer.statistics.values())
    with warnings.catch_warnings(action="error"):
        assert torch.tensor(train_steps(qmodel, optimizer, data[3:])).isfinite().all()


def test_a_nan_target_does_not_reach_the_weights():
    qmodel = calibrated().train()
    with pytest.warns(bt.QuantizationWarning, match="Check the targets"):
        (qmodel(images()[0]) - torch.nan).square().mean().backward()
    assert all(p.grad.isfinite().all() for p in qmodel.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [8, 16])
def test_autocast_keeps_the_float32_grid(dtype, bits):
    qmodel, x = calibrated(activation_bits=bits), images()[0]
    deployed, step = qmodel(x), scales(qmodel)[-1]
    with torch.autocast("cpu", dtype):
        assert torch.equal(qmodel(x), deployed)
        y = qmodel.train().configure_training(ranges="learned", freeze_batch_norm=True)(x)
    assert y.dtype == torch.float32 and ((y / step) - (y / step).round()).abs().max() < 0.02
    y.sum().backward()
    assert all(p.grad.isfinite().all() for p in qmodel.parameters())


def test_accumulated_gradients_equal_those_of_the_whole_batch():
    qmodel, x = calibrated().train().configure_training(freeze_batch_norm=True), images(rows=8)[0]
    twin = copy.deepcopy(qmodel)
    qmodel(x).sum().backward()
    first, second = twin(x[:4]), twin(x[4:])
    first.sum().backward()
    second.sum().backward()
    for ours, theirs in zip(qmodel.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3)


def test_an_ema_copy_follows_and_exports():
    qmodel, x = calibrated().train(), images()[0]
    swa = torch.optim.swa_utils
    ema = swa.AveragedModel(qmodel, multi_avg_fn=swa.get_ema_multi_avg_fn(0.5), use_buffers=True)
    start, optimizer = ema.eval()(x), torch.optim.SGD(qmodel.parameters(), 0.05)
    for batch in images(5):
        train_steps(qmodel, optimizer, [batch])
        ema.update_parameters(qmodel)
    assert not torch.equal(start, ema(x))
    assert_exact(ema, images())


def test_eval_sees_writes_through_data():
    qmodel, x = calibrated(), images()[0]
    before = qmodel(x)
    qmodel.model.fc.weight.data.mul_(0.5)
    assert not torch.equal(before, qmodel(x))


def test_torch_compile_takes_the_same_steps():
    qmodel, data = calibrated().train(), images()
    compiled = torch.compile(copy.deepcopy(qmodel), backend="aot_eager")
    losses = [
        train_steps(m, torch.optim.SGD(m.parameters(), 0.1), data) for m in (qmodel, compiled)
    ]
    assert losses[0] == losses[1]
    assert_exact(compiled, data)


def test_stochastic_rounding_is_for_training_only():
    qmodel, x = calibrated().configure_training(stochastic_rounding=True), images()[0]
    assert torch.equal(qmodel(x), qmodel(x))
    qmodel.train().configure_training(freeze_batch_norm=True, ranges="frozen")
    assert not torch.equal(qmodel(x), qmodel(x))


def test_float_weights_go_back_to_the_original_class():
    qmodel, model = calibrated().train(), Net()
    train_steps(qmodel, torch.optim.SGD(qmodel.parameters(), 0.1), images())
    model.load_state_dict(qmodel.float_state_dict())
    assert torch.equal(model.fc.weight, qmodel.model.fc.weight)


def test_statassist_carries_the_optimizer_and_its_scheduler_over():
    model, data = Net(), images()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train_steps(model, optimizer, data)
    momentum, before = optimizer.state[model.fc.weight]["momentum_buffer"].clone(), state_of(model)
    qmodel = bt.prepare(model, data[0], optimizer=optimizer)
    assert torch.equal(optimizer.state[qmodel.model.fc.weight]["momentum_buffer"], momentum)
    bt.calibrate(qmodel, data)
    train_steps(qmodel, optimizer, data)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.05 and qmodel.quantizers.range_gain.any()
    assert same_state(before, state_of(model))
    assert not torch.equal(model.fc.weight, qmodel.model.fc.weight)
    with pytest.raises(bt.QuantizationError, match="none of the model's parameters"):
        bt.prepare(model, data[0], optimizer=optimizer)


def test_lightning(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = calibrated().train()

        def training_step(self, x):
            return self.net(x).square().mean()

        def validation_step(self, x):
            self.log("loss", self.net(x).square().mean())

        def configure_optimizers(self):
            return bt.GradBoost(torch.optim.Adam(self.parameters(), 1e-2))

    task, loader = Task(), torch.utils.data.DataLoader(images(rows=16)[0], 4)
    before = task.net.model.fc.weight.clone()
    trainer = lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        default_root_dir=tmp_path,
        logger=False,
        gradient_clip_val=1,
    )
    trainer.fit(task, loader, loader)
    restored = Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, "cpu")
    assert not torch.equal(before, task.net.model.fc.weight)
    assert same_state(state_of(task), state_of(restored))


def test_training_does_not_move_the_scales_under_rounded_weights():
    qmodel = calibrated()
    bt.adaround(qmodel, images())
    clips = qmodel.quantizers.current_clips().detach()
    train_steps(qmodel.train(), torch.optim.AdamW(qmodel.parameters(), 0.01), images())
    assert torch.equal(clips, qmodel.quantizers.current_clips())
    assert qmodel.quantizers.range_gain.any()


@pytest.mark.parametrize("variance", [1e-3, 100.0])
def test_gradients_are_sound_though_calibration_saw_wrong_running_statistics(variance):
    parts = [(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU()) for _ in range(5)]
    model, (x, *_) = nn.Sequential(*(layer for part in parts for layer in part)), images()
    for conv, norm, _ in parts:
        conv.bias.data.zero_()
        norm.running_var.fill_(variance)
    qmodel = calibrated(model.eval(), [x]).train()
    ours, theirs = qmodel(x), model.train()(x)
    for y in (ours, theirs):
        y.square().mean().backward()
    size = qmodel.model[0].weight.grad.norm() / model[0].weight.grad.norm()
    assert 0.3 < size < 3 and sqnr(theirs, ours) > 5
    assert qmodel.model[1].num_batches_tracked == 1
