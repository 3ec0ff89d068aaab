"""Apple's GPUs have no float64, which exact rounding needs, so only training runs on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.quantized.layers import float64_device

Rest = ParamSpec("Rest")
Result = TypeVar("Result")


@contextmanager
def with_float64(qmodel: QuantizedModel) -> Iterator[None]:
    """The model is on a device that has it, and returns to its own afterwards."""
    if (device := qmodel.simulation.device) == float64_device(device):
        yield
        return
    qmodel.to(float64_device(device))
    try:
        yield
    finally:
        qmodel.to(device)


def needs_float64(
    function: Callable[Concatenate[QuantizedModel, Rest], Result],
) -> Callable[Concatenate[QuantizedModel, Rest], Result]:
    """For a function whose first argument is a quantized model."""

    @wraps(function)
    def run(qmodel: Any, *args: Rest.args, **kwargs: Rest.kwargs) -> Result:
        with with_float64(unwrap(qmodel, function.__name__)):
            return function(qmodel, *args, **kwargs)

    return run
