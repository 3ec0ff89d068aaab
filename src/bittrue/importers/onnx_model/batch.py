"""Letting a file that was exported for one batch size take any, so that it can be calibrated."""

import torch

from bittrue.capture.calls import BATCH
from bittrue.errors import QuantizationError
from bittrue.importers.onnx_model.model import OnnxModel

_MOST_ELEMENTS = 2**26  # of the inputs that it is tried on


def free_batch(model: OnnxModel) -> None:
    """Only if a larger batch gives each sample what it gets alone."""
    leading = {x.shape[0] if x.shape else None for x in model.inputs}
    if len(leading) != 1 or not isinstance(size := leading.pop(), int):
        return
    model.scales_batch = size == 1
    if (free := _is_free(model)) is False and size == 1:
        model.fixed_batch = size if _needs_one(model) else None
    model.scales_batch &= bool(free)
    if free:
        model.axes = {name: {0: BATCH} | axes for name, axes in model.axes.items()}


def _needs_one(model: OnnxModel) -> bool:
    return any(getattr(module, "per_sample", ()) for module in model.modules())


@torch.no_grad()
def _is_free(model: OnnxModel) -> bool | None:
    """None if made-up inputs do not run."""
    shapes = [[n if isinstance(n, int) else 32 for n in x.shape or ()] for x in model.inputs]
    if sum(torch.Size(shape).numel() for shape in shapes) > _MOST_ELEMENTS:
        return None
    generator = torch.Generator().manual_seed(0)

    def made_up() -> list[torch.Tensor]:
        noise = (torch.rand(shape, generator=generator) for shape in shapes)
        pairs = zip(noise, model.inputs, strict=True)
        return [(x if i.dtype.is_floating_point else x > 0.2).to(i.dtype) for x, i in pairs]

    def run(inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return results if isinstance(results := model(*inputs), tuple) else (results,)

    batches = [made_up(), made_up()]
    try:
        alone = [run(batch) for batch in batches]
    except QuantizationError:
        return None
    try:
        together = run([torch.cat(pair) for pair in zip(*batches, strict=True)])
    except QuantizationError:
        return False
    for y, *parts in zip(together, *alone, strict=True):
        if not y.dim() or any(y.shape != (2 * len(x), *x.shape[1:]) for x in parts):
            return False
        y, first, second = (t.double().nan_to_num(0, 0, 0) for t in (y, *parts))
        # Samples may differ little, as under random weights, and must not be mixed even so.
        allowed = 1e-2 * (first - second).norm() + 1e-6 * first.norm()
        if (y - torch.cat([first, second])).norm() > allowed:
            return False
    return True
