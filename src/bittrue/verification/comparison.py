"""`verify`: the exported file on the real runtime, against `eval()`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bittrue.backends.protocol import DECODER
from bittrue.files import PathLike, as_path
from bittrue.model import batches
from bittrue.model.host import needs_float64
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.planning import Kind
from bittrue.terminal import progress as progress_bar
from bittrue.verification.causes import Cause, gravest, other_form, steps_apart
from bittrue.verification.decoding import has_cache, verify_cached
from bittrue.verification.differences import Locator
from bittrue.verification.result import Verification
from bittrue.verification.runner import Piece, Runner

# The emulator dequantizes 16-bit codes with an error in float32's last bits.
_SAME_CODE = 0.05
_EXPLAINED = 8  # batches, each the worst of its shape


@needs_float64
def verify(
    qmodel: QuantizedModel,
    path: PathLike,
    data: Any,
    *,
    runtime: str | None = None,
    progress: bool | None = None,
) -> Verification:
    """Run the file and `qmodel.eval()` on the batches of `data`, and compare every output.

    `runtime` defaults to the target's: `"onnxruntime"`, `"qnn-htp"` (if it is installed),
    `"litert"`, `"litert-reference"`, `"tflite-micro"` or `"executorch"`. A runtime that cannot run
    the file is an error, and no other takes its place. A file with a cache also decodes each text's
    last tokens.
    """
    qmodel, file = unwrap(qmodel, "verify"), as_path(path)
    qmodel.simulation.require_calibration("Verification")
    if qmodel.simulation.setup.options.seq2seq and not file.is_file():
        pair = (file if file.is_dir() else file.parent) / DECODER
        file = pair if pair.is_file() else file
    file = file / "model.onnx" if (file / "model.onnx").is_file() else file
    if has_cache(file):
        return verify_cached(qmodel, file, data, runtime, progress)
    return compare(Runner(qmodel, file, runtime), data, progress)


def compare(
    runner: Runner, data: Any, progress: bool | None, visit: Callable[[Piece], None] | None = None
) -> Verification:
    """`visit` is shown each run of the file."""
    qmodel = runner.qmodel
    floats: list[tuple[str, str]] | None = None
    values = equal = samples = 0
    worst: dict[object, tuple[float, Piece, str]] = {}  # a file may be wrong at one size only
    with progress_bar("Verifying", batches.count(data), progress) as advance, runner.drawing():
        given = batches.iterate(data, "verification")
        for whole in qmodel.simulation.calls(given, "Verification batch"):
            for piece in runner.pieces(whole):
                call = piece.call
                floats = runner.float_nodes(call) if floats is None else floats
                shapes = tuple(tensor.shape for tensor in call.tensors)
                samples += any(tensor.numel() for tensor in call.tensors)
                for name, steps in differences(runner, piece, qmodel.simulation.run(call)):
                    values, equal = values + steps.numel(), equal + int((steps == 0).sum())
                    if steps.numel() and steps.max() > worst.get(shapes, (0,))[0]:
                        worst[shapes] = float(steps.max()), piece, name
                worst = dict(sorted(worst.items(), key=lambda item: -item[1][0])[:_EXPLAINED])
                if visit:
                    visit(piece)
            advance()
    if floats is None or not samples:
        raise batches.no_data("verification")
    with runner.drawing():
        locator = Locator(runner)
        found = gravest([locator.explain(piece, name) for _, piece, name in worst.values()])
    return Verification(
        exact=found is None,
        max_steps=max((steps for steps, *_ in worst.values()), default=0.0),
        float_ops=[kind for kind, _ in floats],
        float_layers=[layer for _, layer in floats],
        values=values,
        equal=equal,
        first_difference=found.layer if found else None,
        float_rounding_only=found is not None and found.cause in (Cause.FLOAT, Cause.ORDER),
        runtime=runner.session.runtime,
        rounding_only=found is not None and found.cause.is_rounding,
        cause=str(found) if found else None,
        chip=runner.other_chip,
        not_run=runner.session.not_run,
    )


def differences(runner: Runner, piece: Piece, expected: list[Any]) -> Iterator[tuple[str, Tensor]]:
    """Each output's node, and how many steps each of its values is off in the file."""
    graph = runner.qmodel.simulation.graph
    whole = zip(expected, piece.outputs, strict=True)
    cropped = zip(
        runner.cropped(piece, expected), runner.cropped(piece, piece.outputs), strict=True
    )
    for name, (y, deployed), (ours, theirs) in zip(graph.outputs, whole, cropped, strict=True):
        if other_form(torch.as_tensor(y), deployed):
            yield name, torch.full((max(ours.numel(), 1),), math.inf)
            continue
        if ours.numel() != theirs.numel():  # only one of them has a batch axis to crop
            ours, theirs = torch.as_tensor(y), deployed
        steps = steps_apart(ours, theirs, step := _step_of(runner.qmodel, name))
        if step and runner.session.emulated:
            steps[steps < _SAME_CODE] = 0
        yield name, steps


def _step_of(qmodel: QuantizedModel, name: str) -> float | None:
    step = qmodel.plan.producers.get(name)
    return (
        qmodel.simulation.deployment().grid_of(name).scale
        if step and step.kind is not Kind.QUANTIZE
        else None
    )
