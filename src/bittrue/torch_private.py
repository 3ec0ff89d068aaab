"""Every private name of PyTorch's that bittrue needs. Look here first after a new release."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch import _check as assume
from torch import _foreach_copy_ as copy_each
from torch import _foreach_mul as multiply_each
from torch._ops import OpOverload
from torch._utils import _flatten_dense_tensors as flattened
from torch._utils import _unflatten_dense_tensors as unflattened
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as Norm
from torch.nn.modules.conv import _ConvNd as Conv
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.utils._pytree import tree_leaves, tree_map_only

PACK, PAD = "_pack_padded_sequence", "_pad_packed_sequence"  # as a function mode sees them
SOLVE_SIZES = "torch.fx.experimental.symbolic_shapes.DimConstraints.solve"
ONNX_REGISTRY = "torch.onnx._internal.exporter._registration.ONNXRegistry.from_torchlib"
COMPILED = "_orig_mod"  # the child in which torch.compile keeps a module
FLAT_WEIGHTS = "_flat_weight"  # how the names of a recurrent module's caches begin
FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
TENSOR_TABLES = "_parameters", "_buffers", "_non_persistent_buffers_set"


@contextmanager
def precision_untouched() -> Iterator[None]:
    """`torch.export` turns cuDNN and oneDNN off by calls that also set their precisions.

    cuDNN's raises if a precision is set by operator.
    """

    def switch(read: Callable[[], bool], write: Callable[[bool], None]) -> Callable[..., Any]:
        def set_flags(enabled: bool, *_: Any) -> tuple[bool]:
            before = read()
            write(enabled)
            return (before,)

        return set_flags

    cudnn = switch(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled)
    mkldnn = switch(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled)
    with (
        mock.patch.object(torch.backends.cudnn, "set_flags", cudnn),
        mock.patch.object(torch.backends.mkldnn, "set_flags", mkldnn),
    ):
        yield


def schema_of(overload: Any) -> torch.FunctionSchema:
    return overload._schema


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def storage_of(tensor: Tensor) -> int:
    """Fake tensors have no address, but they have this."""
    return tensor.untyped_storage()._cdata


def function_of(grad_fn: Any) -> type:
    return grad_fn._forward_cls


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    vars(module)["_modules"] = children


def no_hooks() -> dict[str, Any]:
    """The attributes of a module that has no hook."""
    return {name: value for name, value in vars(nn.Module()).items() if "hook" in name}


def tensors_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters | module._buffers


def every_module(root: nn.Module, path: str = "") -> list[tuple[str, nn.Module]]:
    """`named_modules(remove_duplicate=False)`, without the cost of nested generators."""
    found = [(path, root)]
    for name, child in root._modules.items():
        found += () if child is None else every_module(child, f"{path}.{name}" if path else name)
    return found


def convert(module: nn.Module, function: Any, recurse: bool) -> None:
    """What `to`, `half` and `cuda` do."""
    module._apply(function, recurse)


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those before its call, and those after it."""
    return module._forward_pre_hooks, module._forward_hooks


def hooks_with_keywords(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs


def backward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._backward_pre_hooks, module._backward_hooks


def save_own_state(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Without its children's, and without its hooks."""
    module._save_to_state_dict(state, prefix, False)
