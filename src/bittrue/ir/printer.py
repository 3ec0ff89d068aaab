"""One operation as text."""

from dataclasses import fields
from typing import Any

from torch import Tensor

from bittrue.ir import ops
from bittrue.ir.values import Value

_COMMON = {field.name for field in fields(ops.Op)}
_BY_CALL = ops.FloatOp, ops.Move, ops.Table, ops.Softmax, ops.Resize


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, ops.Op):
        return line(value)
    return value.name if isinstance(value, Value) else f"{value!s:.200}"


def line(op: ops.Op) -> str:
    kind, parts = type(op).__name__, [x.name for x in op.inputs]
    if isinstance(op, _BY_CALL):
        kind, parts = (
            f"{kind}.{op.call.op.removeprefix('bittrue::')}",
            list(map(_text, op.call.args.values())),
        )
    own = {f.name: getattr(op, f.name) for f in fields(op) if f.name not in _COMMON}
    own["limits"] = op.limits if any(limit is not None for limit in op.limits) else None
    own["then"] = op.activation and op.activation.call.op
    own["approximated"] = (found := (op.activation or op).approximation) and repr(found.note)
    parts += [f"{key}={_text(x)}" for key, x in own.items() if x is not None and x is not False]
    return f"{kind}({', '.join(parts)})" + " in float" * op.in_float
