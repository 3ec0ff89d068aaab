"""A name or a call of another tool's that is not offered here is an error with the native way."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from bittrue.errors import QuantizationError

Function = TypeVar("Function", bound=Callable[..., Any])
_PACKAGE = __name__.rpartition(".")[0]
_ELSEWHERE = "Use bittrue.quantize, calibrate and export; docs/migration.md lists what maps to what"
# By a part of the name, in lower case and without underscores. The first that fits is given.
_NATIVE_WAYS = {
    ("autoquant", "seqmse", "sequentialmse"): 'Use bittrue.quantize with effort="best"',
    ("mixedprecision", "mixbit", "quantizergroup"): "Use bittrue.mix_precision",
    ("reestimat",): "Use bittrue.reestimate_batch_norm",
    ("correctbias", "biascorr", "quantparams"): "Use bittrue.correct_bias",
    ("crosslayer", "highbias", "clsset"): "Use equalize_model, or bittrue.equalize",
    ("fold", "fuse"): "Batch norm is always folded, so leave this call out",
    ("compress", "prun", "svd"): "bittrue does not prune or compress; do that before quantizing",
    ("visual", "histogram", "layeroutput", "dump"): "Use bittrue.analyze",
    ("checker", "inspect"): "Use bittrue.inspect",
    ("encoding", "range", "quantizer"): "Use qmodel.encodings, or bittrue.load_encodings",
    ("export", "onnx", "deploy", "convert"): "Use bittrue.export",
    ("freeze", "observer"): "Use qmodel.configure_training",
    ("checkpoint", "statedict"): "Use bittrue.save and bittrue.load",
    ("qat", "train"): "Use bittrue.prepare and calibrate, and train the result",
}


class UnknownName(QuantizationError, AttributeError):
    pass


class UnknownImport(QuantizationError, ImportError):
    pass


class UnfitCall(QuantizationError, TypeError):
    pass


def _absence(owner: str, name: str) -> str:
    plain = name.lower().replace("_", "")
    ways = (way for parts, way in _NATIVE_WAYS.items() if any(part in plain for part in parts))
    return f"{owner} does not offer {name!r}. {next(ways, _ELSEWHERE)}."


def lacking(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def look_up(name: str) -> Any:
        raise UnknownName(_absence(module, name))

    return look_up


class _Imports:
    """`from package import name` drops an AttributeError's words, and then looks for a module."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(f"{_PACKAGE}."):
            raise UnknownImport(_absence(*name.rsplit(".", 1)), name=name)


sys.meta_path.append(_Imports)


def checked(function: Function) -> Function:
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            name = function.__qualname__.removesuffix(".__init__")
            taken = ", ".join(key for key in signature.parameters if key != "self") or "nothing"
            raise UnfitCall(f"{name} cannot take this call: {error}. It takes {taken}.") from None
        return function(*args, **kwargs)

    return call  # type: ignore[return-value]


class Foreign:
    """The base of each class that stands for another tool's. It goes before `nn.Module`."""

    def __init_subclass__(cls) -> None:
        for name, member in list(vars(cls).items()):
            public = name == "__init__" or not name.startswith("_")
            if public and name != "forward" and inspect.isfunction(member):
                setattr(cls, name, checked(member))

    def _lacks(self, name: str) -> UnknownName:
        return UnknownName(_absence(type(self).__name__, name))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            raise self._lacks(name) from None
