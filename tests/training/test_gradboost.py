import copy

import pytest
import torch
from support import Net, images, same_state, state_of, train_steps

import bittrue as bt

OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, nesterov=True, weight_decay=1e-3),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 1e-3, momentum=0.9),
    "Adam": lambda p: torch.optim.Adam(p, 1e-2, weight_decay=1e-3),
    "AdamW": lambda p: torch.optim.AdamW(p, 1e-2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_the_stock_optimizer_until_the_warm_up_ends(name):
    plain, data = Net(), images()
    boosted = copy.deepcopy(plain)
    stock = OPTIMIZERS[name](plain.parameters())
    wrapper = bt.GradBoost(OPTIMIZERS[name](boosted.parameters()), warmup_steps=3)
    for same in (True, False):
        train_steps(plain, stock, data)
        train_steps(boosted, wrapper, data)
        assert same_state(state_of(plain), state_of(boosted)) == same


def noise_after(gradients, **options):
    parameter = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = bt.GradBoost(torch.optim.SGD([parameter], 1.0), **options)
    for gradient in gradients:
        parameter.data.zero_()
        parameter.grad = gradient.clone()
        optimizer.step()
    assert torch.equal(parameter.grad, gradients[-1])
    return -parameter.detach() - gradients[-1], optimizer.statistics[0, 0]


@pytest.mark.parametrize(("steps", "expected"), [(2, 5.2632), (5, 137.91), (20, 25183)])
def test_the_released_statistics_compound_as_in_the_authors_code(steps, expected):
    statistics = noise_after([torch.ones(1)] * steps, rule="released")[1]
    assert statistics["high"].item() == pytest.approx(expected, rel=1e-4)
    assert statistics["low"].item() == 0


def test_the_corrected_statistics_follow_the_gradient():
    gradients = [torch.tensor([size]) for size in [100.0] + [1.0, 2.0] * 60]
    statistics = noise_after(gradients, rule="corrected")[1]
    assert 1 <= statistics["low"] < statistics["high"] < 2.01


def test_noise_has_the_gradients_sign_a_cap_and_reaches_half_the_elements():
    gradient = torch.randint(-1, 2, (30_000,)).float()
    noise = noise_after([gradient] * 3, rule="released", clip_by=0.25)[0]
    assert (noise * gradient >= 0).all() and not noise[gradient == 0].any()
    assert noise.abs().max() == 0.25
    assert (noise[gradient != 0] != 0).float().mean() == pytest.approx(0.5, abs=0.02)


def test_torchs_seed_controls_the_noise():
    def draw(seed):
        torch.manual_seed(seed)
        return noise_after([torch.ones(99), torch.full((99,), 2.0)])[0]

    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_an_overflow_and_a_scheduler_works(fused):
    parameter, scaler = torch.nn.Parameter(torch.ones(50)), torch.amp.GradScaler("cpu")
    optimizer = bt.GradBoost(torch.optim.SGD([parameter], 0.1, fused=fused), rule="corrected")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for size in (1.0, torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(parameter.sum() * size).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    torch.testing.assert_close(parameter.data, torch.full((50,), 1 - 0.1 - 0.025))
    assert optimizer.statistics[0, 0]["high"].max() == 1
