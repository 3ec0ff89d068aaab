"""The record of a run of `finetune`."""

from dataclasses import dataclass

from bittrue.terminal import table


@dataclass(frozen=True)
class Check:
    """The deployed model after `step` steps, on held-back data. `kept` if it was the best yet."""

    step: int
    loss: float
    metric: float | None
    kept: bool


@dataclass(frozen=True, repr=False)
class Curve:
    """What `qmodel.curve` holds: the `checks` of a run that was to take `steps` steps."""

    steps: int
    checks: tuple[Check, ...]

    @property
    def best(self) -> Check:
        """That of the state which the model has."""
        return next(check for check in reversed(self.checks) if check.kept)

    @property
    def is_complete(self) -> bool:
        return self.checks[-1].step >= self.steps

    def __repr__(self) -> str:
        has_metric = self.best.metric is not None
        rows = [
            (
                x.step,
                f"{x.loss:.4g}",
                f"{x.metric:.6g}" if has_metric else "",
                "kept" * (x is self.best),
            )
            for x in self.checks
        ]
        return table([("step", "held-back loss", "metric" * has_metric, ""), *rows])
