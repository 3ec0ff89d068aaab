"""`GradBoost`: noise that enlarges gradients, for quantized training from scratch."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.optim import Optimizer

from bittrue.errors import QuantizationError, check_choice

Rule = Literal["released", "corrected"]
_KEY = "gradboost"


class GradBoost(Optimizer):
    """Wraps any `torch.optim` optimizer, and shares its parameter groups and its state.

    Each step adds to a random half of the gradient's elements (all, without `toss_coin`) an
    exponential noise with the element's own sign, at most `clip_by` (0: no limit). Its scale is
    the element's recent range of magnitudes, times `1 - noise_decay` for each boosted step.

    No noise is added for the first `warmup_steps` steps, or while `is_warmup` is set. `rule` is
    "released" for the statistics of the authors' code, or "corrected". `beta` smooths them, and
    defaults to Adam's first beta, or else 0.9.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        rule: Rule = "released",
        clip_by: float = 1e-3,
        toss_coin: bool = True,
        noise_decay: float = 1e-2,
        beta: float | None = None,
        warmup_steps: int = 0,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(
            optimizer, GradBoost | torch.optim.LBFGS
        ):
            raise QuantizationError(
                f"GradBoost cannot wrap a {type(optimizer).__name__}. Pass an optimizer that takes "
                "one gradient a step, such as GradBoost(torch.optim.SGD(...))."
            )
        check_choice("rule", rule, get_args(Rule))
        if not 0 <= noise_decay <= 1 or not 0 <= (beta or 0) < 1 or warmup_steps < 0:
            raise QuantizationError(
                f"GradBoost got noise_decay={noise_decay}, beta={beta} and "
                f"warmup_steps={warmup_steps}. "
                "The first two must lie from 0 to 1, beta below 1, and the last cannot be negative."
            )
        self.optimizer = optimizer
        self.statistics: dict[tuple[int, int], dict[str, Any]] = {}  # by position in the groups
        self.settings: dict[str, Any] = {
            "rule": rule, "clip_by": clip_by, "toss_coin": toss_coin, "noise_decay": noise_decay,
            "beta": beta, "warmup_steps": warmup_steps, "is_warmup": False, "steps": 0,
            # Noise has its own stream, so a resumed run and every DDP rank draw the same.
            "seed": _fresh_seed(),
        }  # fmt: skip
        super().__setstate__({})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    @property
    def is_warmup(self) -> bool:
        return self.settings["is_warmup"] or self.settings["steps"] < self.settings["warmup_steps"]

    @is_warmup.setter
    def is_warmup(self, value: bool) -> None:
        self.settings.update(is_warmup=bool(value), warmup_steps=0)

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("optimizer", "statistics", "settings")}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        statistics = {
            f"{group}.{index}": dict(entry) for (group, index), entry in self.statistics.items()
        }
        return self.optimizer.state_dict() | {
            _KEY: {"settings": dict(self.settings), "statistics": statistics}
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(
            {key: value for key, value in state_dict.items() if key != _KEY}
        )
        if _KEY in state_dict:
            self.settings, self.statistics = dict(state_dict[_KEY]["settings"]), {}
            for key, entry in state_dict[_KEY]["statistics"].items():
                group, index = map(int, key.split("."))
                device = self.param_groups[group]["params"][index].device
                self.statistics[group, index] = {
                    name: value.to(device, copy=True) if isinstance(value, Tensor) else value
                    for name, value in entry.items()
                }

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        originals: list[tuple[Tensor, Tensor]] = []
        try:
            with torch.no_grad():
                self._boost_all(originals)
            self.optimizer.step()
        finally:
            for parameter, grad in originals:
                parameter.grad = grad
        self.settings["steps"] += 1
        return loss

    def _boost_all(self, originals: list[tuple[Tensor, Tensor]]) -> None:
        generators: dict[torch.device, torch.Generator] = {}
        for g, group in enumerate(self.param_groups):
            for index, parameter in enumerate(group["params"]):
                if parameter.grad is None or parameter.grad.is_sparse:
                    continue
                if parameter.device not in generators:
                    seed = self.settings["seed"] + self.settings["steps"]
                    generators[parameter.device] = torch.Generator(parameter.device).manual_seed(
                        seed
                    )
                noise = self._noise(
                    self.statistics.setdefault((g, index), {}),
                    group,
                    parameter,
                    generators[parameter.device],
                )
                if noise is not None:
                    originals.append((parameter, parameter.grad))
                    parameter.grad = parameter.grad + noise.to(parameter.grad.dtype)

    def _noise(
        self,
        entry: dict[str, Any],
        group: dict[str, Any],
        parameter: Any,
        generator: torch.Generator,
    ) -> Tensor | None:
        settings, grad = self.settings, parameter.grad.float()
        beta = (
            float(group.get("betas", (0.9,))[0]) if settings["beta"] is None else settings["beta"]
        )
        if isinstance(self.optimizer, torch.optim.Adam) and not group.get("decoupled_weight_decay"):
            grad = grad + group["weight_decay"] * parameter  # as released: Adam decays first
        if not entry:
            entry.update(step=0, boosted=0, low=torch.zeros_like(grad), high=torch.zeros_like(grad))
        entry["step"] += 1
        size, low, high = grad.abs(), entry["low"], entry["high"]
        if settings["rule"] == "released":
            # Its minimum starts at zero and so stays there, and its correction compounds.
            new = low, (beta * high + (1 - beta) * high.maximum(size)) / (1 - beta ** entry["step"])
        elif entry["step"] == 1:
            new = size, size
        else:  # envelopes that jump to a new extreme, and relax toward the present
            new = low.lerp(size, 1 - beta).minimum(size), high.lerp(size, 1 - beta).maximum(size)
        sound = (size + new[1]).isfinite()
        entry["low"], entry["high"] = (
            torch.where(sound, new[0], low),
            torch.where(sound, new[1], high),
        )
        if self.is_warmup:
            return None
        entry["boosted"] += 1
        noise = torch.empty_like(grad).exponential_(generator=generator)
        noise *= (entry["high"] - entry["low"]) * (1 - settings["noise_decay"]) ** entry["boosted"]
        if settings["toss_coin"]:
            noise *= torch.empty_like(grad).bernoulli_(0.5, generator=generator)
        if settings["clip_by"] > 0:
            noise.clamp_(max=settings["clip_by"])
        return torch.where(sound, noise * grad.sign(), 0)


def _fresh_seed() -> int:
    """Follows `torch.manual_seed`, without using up any of the global generator's numbers."""
    seed = [torch.initial_seed() % 2**62]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(seed)
    return seed[0]
