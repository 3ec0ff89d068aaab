"""The ONNX form of ATen calls. Those that have none here get it from PyTorch's exporter."""

from typing import Any

import numpy as np

from bittrue.backends.onnx.aten import (  # noqa: F401 (importing them fills the table)
    elementwise,
    fallback,
    layers,
    masks,
    moves,
    pooling,
    resizing,
    sizes,
)
from bittrue.backends.onnx.aten.complex_numbers import involves_complex
from bittrue.backends.onnx.aten.table import INERT, TRANSLATIONS
from bittrue.backends.onnx.writer import Writer
from bittrue.ir.values import AtenCall


def translate(e: Writer, call: AtenCall) -> Any:
    if 0 in call.sizes and all(isinstance(size, int) for size in call.sizes):
        return e.constant(np.zeros(call.example, e.type_of(call)))  # kernels refuse these
    own = call.op in TRANSLATIONS and not involves_complex(call)
    value = TRANSLATIONS[call.op](e, call) if own else None
    return fallback.translate(e, call) if value is None else value


def is_inert(call: AtenCall) -> bool:
    return call.op in INERT
