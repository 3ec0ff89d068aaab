"""Holding PyTorch's process-wide settings where sums of whole numbers stay exact."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch


class _Shared:
    """A setting is the process's: the first thread in makes it, and the last one out undoes it."""

    def __init__(self, setting: Callable[[], AbstractContextManager[None]]) -> None:
        self._setting, self._lock = setting, threading.Lock()
        self._users, self._undo = 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def _direct_sums() -> Iterator[None]:
    # cudnn.flags() would also set a precision, and raises if the user has set one by operator.
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with torch.backends.nnpack.flags(enabled=False):
            yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def _whole_mantissas() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    products = backends.cuda.matmul, mkldnn.matmul
    with ExitStack() as undo:
        # PyTorch has an older switch for products too, and raises where the two disagree.
        with suppress(RuntimeError):
            if (older := torch.get_float32_matmul_precision()) != "highest":
                for each in products:
                    undo.callback(_restore, each, each.fp32_precision)
                undo.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        # cuDNN's operators follow its own setting only as long as theirs was never made.
        for each in (cudnn, cudnn.conv, cudnn.rnn, *products, mkldnn.conv, mkldnn.rnn):
            if (value := each.fp32_precision) != "ieee" and (value != "none" or each is cudnn):
                undo.callback(_restore, each, value)
                each.fp32_precision = "ieee"
        yield


def _restore(setting: Any, value: str) -> None:
    """One that only followed its backend's setting goes on doing so."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != value:
        setting.fp32_precision = value


# Keeps out Winograd and FFT convolutions, whose intermediate values are not integers.
DIRECT_SUMS = _Shared(_direct_sums)
# Keeps TF32 and bfloat16 out of float32 products.
FULL_PRECISION = _Shared(_whole_mantissas)


def whole_product(a: Any, b: Any) -> Any:
    """`a @ b`, of whole numbers with 22 bits and with 11.

    The environment can force TF32 on CUDA, and that keeps 11 bits of a factor.
    """
    if not (isinstance(a, torch.Tensor) and a.is_cuda):
        return a @ b
    low = a.fmod(2**11)
    return (a - low) @ b + low @ b
