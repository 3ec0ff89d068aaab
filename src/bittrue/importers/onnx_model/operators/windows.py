"""The padding of a window that slides over a tensor's last axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bittrue.importers.onnx_model.operators.table import Ints

AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


@dataclass(frozen=True)
class Window:
    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints

    @classmethod
    def of(
        cls,
        sizes: Sequence[Any],
        kernel: Sequence[int],
        strides: Ints | None,
        dilations: Ints | None,
        pads: Ints | None,
        auto_pad: str,
    ) -> "Window":
        rank = len(kernel)
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or []
        ends = (pads[:rank], pads[rank:]) if pads and auto_pad == "NOTSET" else ([0] * rank,) * 2
        if auto_pad.startswith("SAME"):
            totals = [
                max(d * (k - 1) + 1 - (s if s == 1 else (n - 1) % s + 1), 0)
                for n, k, s, d in zip(sizes, kernel, strides, dilations, strict=True)
            ]
            ends = halves(totals, auto_pad == "SAME_UPPER")
        return cls(list(kernel), strides, dilations, *ends)

    @property
    def spans(self) -> Ints:
        return [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def counts(self, sizes: Sequence[Any], after: Ints, ceil: bool) -> Ints:
        """The result's sizes. A last window that starts in the padding is left out."""
        found = []
        for n, span, s, a, b in zip(
            sizes, self.spans, self.strides, self.before, after, strict=True
        ):
            count = (n + a + b - span + (s - 1) * ceil) // s + 1
            found.append(count - 1 if ceil and (count - 1) * s >= n + a else count)
        return found


def halves(totals: Ints, more_after: bool) -> tuple[Ints, Ints]:
    less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return (less, more) if more_after else (more, less)


def amounts(before: Sequence[Any], after: Sequence[Any]) -> Ints:
    """As `F.pad` takes them."""
    return [n for pair in reversed(list(zip(before, after, strict=True))) for n in pair]
