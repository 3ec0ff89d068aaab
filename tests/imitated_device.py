"""A GPU's rules, applied to CPU tensors, so that code for CUDA and Apple's MPS runs in CI.

A tensor is "on the device" if its storage has been marked. It then reports that device, and a call
that the real one would refuse is noted with its place in bittrue. Values are computed as usual.
"""

import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bittrue.numerics import fake_quant
from bittrue.numerics.device_constants import kept_on_device

_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "convolution"} | {
    f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)
}
_TO_PYTHON = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "nonzero"}
# These take tensors from anywhere, and give none of their own.
_ACROSS = {"copy_", "_foreach_copy_", "__set__", "backward", "_has_compatible_shallow_copy_type"}
_BY_SHAPE = {"view_as", "expand_as", "reshape_as"}


def _plain(*values):
    kinds = torch.Tensor, torch.nn.Parameter
    return [x for x in tree_leaves(values) if type(x) in kinds and not x.is_sparse]


def _is_on_cuda(x):
    with torch._C.DisableTorchFunction():
        return x.is_cuda


def is_on_device(x):
    return bool(_plain(x)) and (hasattr(x.untyped_storage(), "imitated") or _is_on_cuda(x))


def _with_ten_bits(x):
    """Ten bits of the mantissa are all that TF32 keeps."""
    if x.dtype != torch.float32:
        return x
    mantissa, exponent = torch.frexp(x.detach())
    return x + (torch.ldexp((mantissa * 2048).round() / 2048, exponent) - x.detach()).nan_to_num()


class ImitatedDevice(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device, self.paused, self.forces_tf32 = torch.device(kind, 0), False, False
        self.refused, self.blocking = Counter(), Counter()

    def _note(self, counts, what):
        frames = [f for f in traceback.extract_stack() if "/bittrue/" in f.filename][-2:]
        counts[what, *(f"{f.filename.rpartition('/bittrue/')[2]}:{f.lineno}" for f in frames)] += 1

    def placed(self, result):
        for x in _plain(result):
            x.untyped_storage().imitated = True
            if self.device.type == "mps" and x.dtype in (torch.float64, torch.complex128):
                self._note(self.refused, "float64")
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], dict(kwargs or {})
        if self.paused or name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        args = args or [kwargs.pop(key) for key in ("self",) if key in kwargs]
        if name == "__get__":
            return self._attribute(function, args[0])
        if name == "register_hook" and is_on_device(args[0]):
            return function(args[0], lambda grad: args[1](self.placed(grad)))
        if name == "__deepcopy__":
            copy = function(*args, **kwargs)
            return self.placed(copy) if is_on_device(args[0]) else copy
        if name in ("to", "cpu", "cuda", "pin_memory") and _plain(args[0]):
            return self._moved(name, args[0], args[1:], kwargs)
        if (wanted := kwargs.get("device")) is not None and torch.device(wanted).type != "meta":
            return self._made(function, name, args, kwargs)
        return self._computed(function, name, args, kwargs)

    def _attribute(self, getter, x):
        name = getattr(getter.__self__, "__name__", "")
        if not is_on_device(x):
            return getter(x)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{self.device.type}"
        return self.device if name == "device" else self.placed(getter(x))

    def _moved(self, name, x, args, kwargs):
        if name == "pin_memory":
            return x
        copies = kwargs.pop("copy", False)
        given = torch._C._nn._parse_to(*args, **kwargs) if name == "to" else (torch.device(name),)
        device, dtype, is_queued, layout = (*given, None, False, None)[:4]
        if device is not None and device.type == "meta":
            return x.to(*args, **kwargs)
        there = is_on_device(x) if device is None else device.type != "cpu"
        there = is_on_device(args[0]) if _plain(args[:1]) else there
        if (crosses := there != is_on_device(x)) and not is_queued:
            self._note(self.blocking, "copy")
        y = x.to(dtype or x.dtype, copy=copies or crosses, memory_format=layout)
        return self.placed(y) if there else y

    def _made(self, function, name, args, kwargs):
        there, _ = torch.device(kwargs["device"]).type != "cpu", kwargs.pop("pin_memory", None)
        y = function(*args, **kwargs | {"device": "cpu"})
        if any(y is x and is_on_device(x) != there for x in _plain(args)):
            y = y.clone()
        if there and name in ("tensor", "as_tensor") and not is_on_device(args[0]):
            self._note(self.blocking, "copy")
        return self.placed(y) if there else y

    def _computed(self, function, name, args, kwargs):
        read = _plain(args, kwargs)
        if name in _ACROSS or not any(map(is_on_device, read)):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            self._note(self.refused, "numpy")
        if self.device.type == "mps" and name in ("frexp", "segment_reduce"):
            self._note(self.refused, f"no kernel for {name}")
        if name in _TO_PYTHON:
            self._note(self.blocking, name)
        at_home = [x for x in read if not is_on_device(x)]
        indexes = name in ("__getitem__", "__setitem__")
        if indexes and not is_on_device(args[0]):
            if any(is_on_device(x) and x.dim() for x in _plain(args[1])):
                self._note(self.refused, "indices on the device")
            return function(*args, **kwargs)
        overwrites = name.endswith("_") and name[0] != "_" and not is_on_device(args[0])
        if not (indexes or name in _BY_SHAPE) and (overwrites or any(x.dim() for x in at_home)):
            self._note(self.refused, f"two devices in {name}")
        if self.device.type == "cuda":
            function, args = self._as_cuda(function, name, list(args), kwargs)
        y = function(*args, **kwargs)
        shared = {x.untyped_storage().data_ptr() for x in at_home}
        self.placed([x for x in _plain(y) if x.untyped_storage().data_ptr() not in shared - {0}])
        return y

    def _as_cuda(self, function, name, args, kwargs):
        if name in ("div", "__truediv__") and isinstance(args[-1], int | float) and not kwargs:
            if args[0].dtype == torch.float32 and args[1]:  # it multiplies by the reciprocal
                return torch.mul, [args[0], float(1 / torch.tensor(float(args[1])))]
        elif name in _PRODUCTS:
            if not _plain(args, kwargs)[0].is_floating_point():
                self._note(self.refused, f"integer {name}")
            by_cudnn = name.startswith("conv") and torch.backends.cudnn.enabled
            setting = torch.backends.cudnn.conv if by_cudnn else torch.backends.cuda.matmul
            if self.forces_tf32 or setting.fp32_precision == "tf32":
                args[:2] = map(_with_ten_bits, args[:2])
                kwargs |= {k: _with_ten_bits(kwargs[k]) for k in ("input", "weight") if k in kwargs}
        return function, args


@contextmanager
def imitated(kind):
    """Inside, `.to(kind)` works. On the way out, it fails if the real device would have."""
    mode = ImitatedDevice(kind)
    export, fork = torch.export.export, torch.random.fork_rng
    backward = torch.autograd.function.BackwardCFunction.apply
    engine = torch.autograd._engine_run_backward

    def traced_as_usual(*args, **kwargs):
        with mock.patch.object(mode, "paused", True):
            return export(*args, **kwargs)

    def engine_in_mode(*args, **kwargs):
        with mode:
            return engine(*args, **kwargs)

    def backward_on_device(node, *grads):  # the engine's own kernels mark nothing
        with torch._C.DisableTorchFunction():
            saved = [x for x in node.saved_tensors if x is not None]
            if not saved or any(map(is_on_device, saved)):  # or else the model has left it
                mode.placed(grads)
        return backward(node, *grads)

    event = SimpleNamespace(query=lambda: True, synchronize=lambda: None, record=lambda: None)
    replacements = {
        (torch.export, "export"): traced_as_usual,
        (torch.autograd.function.BackwardCFunction, "apply"): backward_on_device,
        (torch.autograd, "_engine_run_backward"): engine_in_mode,
        (torch.random, "fork_rng"): lambda *args, **kwargs: fork([]),
        (torch.cuda, "current_stream"): lambda *args: SimpleNamespace(record_event=lambda: event),
        (torch, "Event"): lambda *args, **kwargs: event,
        (torch.nn.RNNBase, "flatten_parameters"): lambda self: None,
        (fake_quant, "_triton"): lambda: None,
    }
    with ExitStack() as stack:
        kept_on_device.cache_clear()  # or a real GPU's constants would meet imitated ones
        stack.callback(kept_on_device.cache_clear)
        for (owner, name), replacement in replacements.items():
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield stack.enter_context(mode)
    assert not mode.refused, "\n".join(map(str, mode.refused))


def real_or_imitated(kind):
    return nullcontext() if kind == "cuda" and torch.cuda.is_available() else imitated(kind)


@contextmanager
def never_waiting(imitation=None):
    """It fails if the host waits for CUDA, or for this imitation of it."""
    if imitation:
        imitation.blocking.clear()
        yield
        assert not imitation.blocking, imitation.blocking
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
