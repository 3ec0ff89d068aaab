"""The integer program as TorchScript."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

import bittrue as bt
from bittrue import torch_private
from bittrue.capture.calls import BATCH, Call
from bittrue.capture.structure import unflatten
from bittrue.errors import first_line

_WRONG = "other values"


class _Program(nn.Module):
    def __init__(self, qmodel: bt.QuantizedModel, call: Call) -> None:
        super().__init__()
        graph = qmodel.simulation.graph_for(call)
        self._interpreter, self._result = qmodel.simulation.interpreter(graph), graph.result

    def forward(self, *inputs: Tensor) -> Any:
        return unflatten(self._result, self._interpreter.run(inputs))


def traced(qmodel: bt.QuantizedModel, call: Call | None) -> Any:
    """It takes the model's tensors by position. Raises unless it equals `eval()`."""
    simulation = qmodel.simulation
    call = call or simulation.example.filled(simulation.device)
    program = _Program(qmodel, call)
    program(*call.tensors)  # its tables are made now, and so are constants of the trace

    def problem(sample: Call) -> str | None:
        try:
            pairs = zip(
                torch_private.tree_leaves(script(*sample.tensors)),
                simulation.run(sample),
                strict=True,
            )
            return None if all(torch.equal(*pair) for pair in pairs) else _WRONG
        except RuntimeError as error:
            return first_line(error)

    try:
        with warnings.catch_warnings(action="ignore"):
            script = torch.jit.trace(program, tuple(call.tensors), check_trace=False, strict=False)
        found = problem(call.with_tensors([x.flip(-1) for x in call.tensors]))
    except (RuntimeError, TypeError, AttributeError) as error:  # it turns sizes into tensors
        found = first_line(error)
    if found:
        raise bt.QuantizationError(
            f"TorchScript cannot follow this model: it gives {found}. Nothing was written. Use "
            "export_xmodel or export_onnx_model."
        )
    size = call.sizes(simulation.axes).get(BATCH)
    found = problem(call.resized(simulation.axes, {BATCH: size + 1})) if size else None
    if found == _WRONG:
        raise bt.QuantizationError(
            f"TorchScript cannot follow this model: for other batches than {size} it gives "
            f"{found}. Nothing was written. Use export_xmodel or export_onnx_model."
        )
    if found:
        warnings.warn(
            f"The TorchScript module takes batches of {size} only, as the latest input had.",
            bt.QuantizationWarning,
            stacklevel=4,
        )
    return script
