"""What `verify` returns."""

from collections import Counter
from dataclasses import dataclass

from bittrue.terminal import table


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` returns. It is true if the file is exact.

    - `exact` says whether every output of the file equals that of `eval()`. An output of another
      shape or type is never exact. `equal` of the `values` were equal.
    - `max_steps` is the largest difference, in multiples of the output's scale. An output that has
      no scale counts in 255ths of its range.
    - `float_ops` are the nodes that did float arithmetic in a real run on ONNX Runtime, or for a
      vendor's target those that the file leaves unquantized. `float_layers` has the layer of each.
    - `first_difference` names the first layer that differs, and `cause` says why in words.
    - `float_rounding_only` is set if every integer layer, given the runtime's own inputs, still
      gave the runtime's result. `rounding_only` also accepts a target that rounds otherwise than
      the runtime, and on ExecuTorch a difference no larger than float rounding can cause.
    - `chip` is set if Qualcomm's emulator had to imitate a newer chip than `eval()` models.
    """

    exact: bool
    max_steps: float
    float_ops: list[str]  # the type of each node that the runtime computes in float
    float_layers: list[str]  # the layer of each of those nodes
    values: int
    equal: int
    first_difference: str | None
    float_rounding_only: bool
    runtime: str
    rounding_only: bool = False
    cause: str | None = None
    chip: str | None = None  # set if the emulator ran another than the one that eval() models
    not_run: str | None = None  # set if the file's real runtime cannot be had here

    def __bool__(self) -> bool:
        return self.exact

    def __repr__(self) -> str:
        counts = Counter(self.float_ops)
        layers = list(dict.fromkeys(self.float_layers))
        rows = [
            ("runtime", self.runtime + f", as {self.chip}" * bool(self.chip)),
            ("exact", "yes" if self.exact else "NO"),
            ("equal outputs", f"{self.equal:,} of {self.values:,}"),
            ("max steps", f"{self.max_steps:.3g}"),
            ("float ops", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()) or "none"),
        ]
        if self.not_run:
            rows.insert(1, ("not run", self.not_run))
        if layers:
            rows.append(
                (
                    "float layers",
                    ", ".join(layers[:4]) + f" and {len(layers) - 4} more" * (len(layers) > 4),
                )
            )
        if not self.exact:
            rows += [("first difference", str(self.first_difference)), ("cause", str(self.cause))]
        return table(rows)
