"""Noticing a hand-written backward pass, which a captured graph does not keep."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from bittrue import torch_private
from bittrue.capture.calls import Call
from bittrue.capture.checking import capture, isolated
from bittrue.capture.structure import flatten
from bittrue.capture.tracing import copy_module
from bittrue.errors import QuantizationError
from bittrue.graph.float_run import FloatRun


def _custom_functions(outputs: list[Tensor]) -> set[type]:
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen: set[Any] = {None}
    while pending:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            pending += [earlier for earlier, _ in function.next_functions]
    return {torch_private.function_of(f) for f in seen if isinstance(f, BackwardCFunction)}


def _gradients(outputs: list[Any], model: nn.Module) -> Tensor:
    parameters = [p for p in model.parameters() if p.requires_grad]
    terms = [y.float().sin().sum() for y in outputs if isinstance(y, Tensor) and y.requires_grad]
    if not terms:
        return torch.cat([torch.zeros_like(p).flatten() for p in parameters])
    grads = torch.autograd.grad(terms, parameters, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def _describe(functions: set[type]) -> str:
    def place(function: Any) -> str:
        code = inspect.unwrap(function.backward).__code__
        return f"{function.__name__} ({code.co_filename}:{code.co_firstlineno})"

    return ", ".join(sorted(map(place, functions)))


def check_custom_backward(model: nn.Module, call: Call) -> None:
    """A function that only saves memory passes. One that changes the gradient is refused."""

    def eager(module: nn.Module) -> list[Tensor]:
        return flatten(call.fresh().run(module))[0]

    with isolated(call.tensors[0].device), torch.enable_grad():
        scratch = copy_module(model, share_parameters=True)
        if not (functions := _custom_functions(eager(scratch))):
            return
        modes = {module: module.training for module in list(scratch.modules())[1:]}
        for module in modes:  # no dropout, so that two runs can be compared
            module.training = False
        if functions - _custom_functions(eager(scratch)):  # some are used in training only
            for module, mode in modes.items():
                module.training = mode and not isinstance(module, torch_private.Dropout)
        graph = capture(scratch, call, [{} for _ in call.tensors], thorough=False).graph
        with isolated(call.tensors[0].device), torch.enable_grad():  # both draw the same numbers
            expected = _gradients(eager(scratch), scratch)
        actual = _gradients(FloatRun(graph, scratch, call.tensors).run(), scratch)
        if not (actual - expected).norm() <= 1e-2 * expected.norm() and expected.isfinite().all():
            raise QuantizationError(
                f"{_describe(functions)} has its own backward pass, which a captured graph loses. "
                "Write it with tensor operations, as in x + (f(x) - x).detach(). Post-training "
                "quantization is not affected."
            )
