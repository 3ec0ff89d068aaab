"""A quantized model that looks like the user's own, as scripts for other tools expect."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

import bittrue as bt
from bittrue import torch_private
from bittrue.compat.recording import Recording
from bittrue.compat.unknown_names import Foreign, UnknownName

_ADDED = {"bittrue_ranges": "quantizers", "bittrue_built_for": "built_for"}


def refuse_tracing() -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise bt.QuantizationError(
            "PyTorch's exporters cannot trace a quantized model. In place of that call, write "
            'bittrue.export(model, "model.onnx"), which stores integer weights.'
        )


class Facade(Foreign, nn.Module):
    """Its modules and parameters have their original names. bittrue's functions all take it.

    While it has a `recording`, calls are kept there and computed in float.
    """

    qmodel: bt.QuantizedModel

    def __init__(self, qmodel: bt.QuantizedModel, recording: Recording | None = None) -> None:
        super().__init__()
        owner = qmodel.model
        vars(self).update(qmodel=qmodel, recording=recording, training=qmodel.training)
        for shared in torch_private.TENSOR_TABLES:
            vars(self)[shared] = vars(owner)[shared]

    @property
    def _modules(self) -> dict[str, Any]:
        # A change of plan replaces the model's quantizers, so they are looked up each time.
        added = {ours: getattr(self.qmodel, theirs) for ours, theirs in _ADDED.items()}
        return torch_private.children_of(self.qmodel.model) | added

    @_modules.setter
    def _modules(self, empty: dict[str, Any]) -> None:
        vars(self)["_modules"] = empty

    def __getattr__(self, name: str) -> Any:
        if "qmodel" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        found = self._modules | self._parameters | self._buffers
        try:
            return found[name] if name in found else getattr(self.qmodel, name)
        except AttributeError as error:
            if hasattr(self.qmodel.model, name) and not name.startswith("_"):  # a float method
                raise UnknownName(str(error)) from None
            raise self._lacks(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            raise bt.QuantizationError(
                f"{name!r} cannot be replaced in a model that is captured already. Change the "
                "float model, and wrap it again."
            )
        super().__setattr__(name, value)

    def __getitem__(self, index: Any) -> Any:
        return self.qmodel.model[index]  # type: ignore[index]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        refuse_tracing()
        if self.recording is None:
            return self.qmodel(*args, **kwargs)
        self.recording.add(args, kwargs)
        with torch.no_grad():
            return self.qmodel.model.eval()(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self.training = self.qmodel.train(mode).training
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        torch_private.convert(self.qmodel, fn, recurse)
        return self

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Takes its own state, or the float model's."""
        if not any(key.partition(".")[0] in _ADDED for key in state_dict):
            return self.qmodel.model.load_state_dict(state_dict, strict, assign)

        def renamed(key: str) -> str:
            head, _, rest = key.partition(".")
            return f"{_ADDED[head]}.{rest}" if head in _ADDED else f"model.{key}"

        state = {renamed(key): value for key, value in state_dict.items()}
        return self.qmodel.load_state_dict(state, strict, assign)

    def take_over(self, original: nn.Module) -> Self:
        """Turn `original` itself into this facade. Its parameters stay the same objects."""
        for path, parameter in original.named_parameters(remove_duplicate=False):
            module, _, name = path.rpartition(".")
            holder = self.qmodel.model.get_submodule(module)
            parameter.data = holder.get_parameter(name).data
            setattr(holder, name, parameter)
        state = dict(vars(self))
        vars(original).clear()
        vars(original).update(state)
        object.__setattr__(original, "__class__", type(self))
        return original  # type: ignore[return-value]
