"""Calls that take or give complex tensors, which a file holds as pairs along a further axis.

Each is restated on real tensors, and PyTorch's exporter translates that.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.ir.groups import RESHAPES, TRANSPOSES
from bittrue.ir.values import AtenCall, Value, map_refs, refs_in

Args = dict[str, Any]
_FORMS: dict[str, Callable[[AtenCall, Args], Any]] = {}
# These act on the real and the imaginary parts alike.
_LINEAR = (
    f"{' '.join(RESHAPES | TRANSPOSES)} slice "
    "select narrow cat expand repeat flip roll index index_select gather unfold sum mean cumsum "
    "neg clone detach slice_scatter select_scatter fft_fftshift fft_ifftshift"
)


class Pair:
    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    @classmethod
    def of(cls, x: Any) -> "Pair":
        if isinstance(x, Pair | complex):
            return cls(x.real, x.imag)
        return cls(x, torch.zeros_like(x) if isinstance(x, Tensor) else 0.0)

    def stacked(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(self.real, self.imag), -1)

    def power(self) -> Any:
        return self.real * self.real + self.imag * self.imag


def involves_complex(call: AtenCall) -> bool:
    reads = any(x.is_complex for x in refs_in(call.args)) and call.op not in (
        "sym_size",
        "sym_numel",
    )
    return reads or call.is_complex or call.op in ("stft", "istft")


def on_pairs(call: AtenCall, read: Callable[[Value], Any]) -> Tensor:
    """`read` gives each argument as the file holds it."""
    if call.op not in _FORMS:
        raise NotImplementedError("for complex numbers; work on .real and .imag")
    args = map_refs(call.args, lambda x: Pair(*read(x).unbind(-1)) if x.is_complex else read(x))
    result = _FORMS[call.op](call, args)
    return result.stacked() if isinstance(result, Pair) else result


def _form(names: str) -> Callable[[Callable[[AtenCall, Args], Any]], Any]:
    return lambda function: _FORMS.update(dict.fromkeys(names.split(), function))


def _part(value: Any, name: str) -> Any:
    if isinstance(value, list):
        mixed = any(isinstance(item, Pair) for item in value)
        return [getattr(Pair.of(item), name) if mixed else item for item in value]
    return getattr(value, name) if isinstance(value, Pair) else value


@_form(_LINEAR)
def _linear(call: AtenCall, args: Args) -> Pair:
    args = args | {key: Pair.of(args[key]) for key in args.keys() & {"src"}}
    parts = ({key: _part(x, name) for key, x in args.items()} for name in ("real", "imag"))
    return Pair(*map(call.apply, parts))


@_form("pad constant_pad_nd masked_fill")
def _filled(call: AtenCall, args: Args) -> Pair:
    return _linear(call, args | {"value": args["value"] and Pair.of(args["value"])})


@_form("where")
def _where(call: AtenCall, args: Args) -> Pair:
    a, b = Pair.of(args["self"]), Pair.of(args["other"])
    return Pair(
        *(torch.where(args["condition"], *xs) for xs in ((a.real, b.real), (a.imag, b.imag)))
    )


@_form("add sub rsub")
def _sum(call: AtenCall, args: Args) -> Pair:
    a, b = (Pair.of(args[key]) for key in ("self", "other")[:: -1 if call.op == "rsub" else 1])
    alpha = args["alpha"] * (1 if call.op == "add" else -1)
    return Pair(a.real + alpha * b.real, a.imag + alpha * b.imag)


def _product(a: Any, b: Any, times: Callable[[Any, Any], Any] = lambda x, y: x * y) -> Pair:
    if not isinstance(b, Pair | complex):
        return Pair(times(a.real, b), times(a.imag, b))
    if not isinstance(a, Pair | complex):
        return Pair(times(a, b.real), times(a, b.imag))
    real = times(a.real, b.real) - times(a.imag, b.imag)
    return Pair(real, times(a.real, b.imag) + times(a.imag, b.real))


@_form("mul")
def _mul(call: AtenCall, args: Args) -> Pair:
    return _product(args["self"], args["other"])


@_form("matmul mm bmm")
def _matmul(call: AtenCall, args: Args) -> Pair:
    a, b = args.values()
    return _product(a, b, torch.matmul)


@_form("einsum")
def _einsum(call: AtenCall, args: Args) -> Pair:
    a, b = args["tensors"]
    return _product(a, b, lambda x, y: torch.einsum(args["equation"], x, y))


@_form("div true_divide")
def _div(call: AtenCall, args: Args) -> Pair:
    a, b = args["self"], args["other"]
    if isinstance(b, Pair | complex):
        a, b = _product(a, Pair(b.real, -b.imag)), Pair.of(b).power()
    return Pair(a.real / b, a.imag / b)


def _polar(length: Tensor, angle: Tensor) -> Pair:
    return Pair(length * angle.cos(), length * angle.sin())


def _angle(z: Pair) -> Tensor:
    """The exporter's own atan2 gives NaN at zero, and minus pi on the negative axis."""
    upright = z.real == 0
    turn = torch.atan(z.imag / torch.where(upright, 1.0, z.real))
    turn = torch.where(upright, z.imag.sign() * (math.pi / 2), turn)
    return torch.where(z.real < 0, turn + torch.where(1 / z.imag < 0, -math.pi, math.pi), turn)


_UNARY: dict[str, Callable[[Pair], Any]] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "abs": lambda z: z.power().sqrt(),
    "angle": _angle,
    "conj": lambda z: Pair(z.real, -z.imag),
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "view_as_real": Pair.stacked,
}
_UNARY |= {"_conj": _UNARY["conj"], "conj_physical": _UNARY["conj"], "absolute": _UNARY["abs"]}
_form(" ".join(_UNARY))(lambda call, args: _UNARY[call.op](args["self"]))
_form("view_as_complex")(lambda call, args: args["self"] + 0)
_form("complex")(lambda call, args: Pair(args["real"], args["imag"]))
_form("polar")(lambda call, args: _polar(args["abs"], args["angle"]))


@_form("to")
def _cast(call: AtenCall, args: Args) -> Any:
    z = args["self"] if isinstance(args["self"], Pair) else Pair.of(args["self"].float())
    return z if call.is_complex else z.real.to(args["dtype"])


@_form("pow square")
def _power(call: AtenCall, args: Args) -> Pair:
    z, n = args["self"], args.get("exponent", 2)
    return _product(z, z) if n == 2 else _polar(z.power() ** (n / 2), _angle(z) * n)


def _transform(z: Pair, axis: int, inverse: bool) -> Pair:
    """Without a factor, in either direction."""
    axis %= z.real.dim()
    pairs = Pair(z.real, -z.imag if inverse else z.imag).stacked().movedim(axis, -2)
    rows = pairs.reshape(-1, *pairs.shape[-2:])  # at this rank, all opsets have one default axis
    result = torch.onnx.ops.symbolic("DFT", (rows,), dtype=rows.dtype, shape=rows.shape)
    real, imag = result.reshape(pairs.shape).movedim(-2, axis).unbind(-1)
    return Pair(real, -imag if inverse else imag)


def _resized(z: Pair, axis: int, size: Any) -> Pair:
    padding = [0, 0] * (z.real.dim() - 1 - axis % z.real.dim()) + [0, size - z.real.shape[axis]]
    return Pair(F.pad(z.real, padding), F.pad(z.imag, padding))


def _mirrored(z: Pair, axis: int, size: Any) -> Pair:
    """The whole spectrum of a real signal of this size, from its first half."""
    z = _resized(z, axis, size // 2 + 1)
    rest = [x.narrow(axis, 1, (size - 1) // 2).flip(axis) for x in (z.real, z.imag)]
    return Pair(torch.cat([z.real, rest[0]], axis), torch.cat([z.imag, -rest[1]], axis))


@_form(" ".join(f"fft_{k}fft{d}" for k in ("", "i", "r", "ir") for d in ("", "2", "n")))
def _fourier(call: AtenCall, args: Args) -> Any:
    kind, z = call.op[4:].rstrip("2n")[:-3], Pair.of(args["self"])
    sizes = args["s"] if "s" in args else args["n"] and [args["n"]]
    axes = [args["dim"]] if "n" in args else args["dim"]
    axes = axes or range(-len(sizes or z.real.shape), 0)
    inverse, count = "i" in kind, 1
    for index, axis in enumerate(axes):
        size = sizes[index] if sizes and sizes[index] != -1 else None
        is_half = "r" in kind and index == len(axes) - 1
        if is_half and inverse:
            z = _mirrored(z, axis, size or 2 * (z.real.shape[axis] - 1))
        elif size:
            z = _resized(z, axis, size)
        z, count = _transform(z, axis, inverse), count * z.real.shape[axis]
        if is_half and not inverse:
            z = _resized(z, axis, z.real.shape[axis] // 2 + 1)
    norm = args["norm"] or "backward"
    power = 0.5 if norm == "ortho" else float(inverse == (norm == "backward"))
    z = _product(z, torch.full((), count, dtype=torch.float32) ** -power) if power else z
    return z.real if kind == "ir" else z


def _frames(args: Args) -> tuple[int, int, Tensor]:
    """The length of a frame, the hop, and the window at that length."""
    size = args["n_fft"]
    length = args["win_length"] or size
    window = torch.ones(length) if args["window"] is None else args["window"]
    before = (size - length) // 2
    return size, args["hop_length"] or size // 4, F.pad(window, (before, size - length - before))


def _waves(size: int, bins: int, window: Tensor) -> Tensor:
    """(2 * bins, 1, size): the real parts of the windowed basis, and then the imaginary ones.

    A runtime works them out once, as it loads the file.
    """
    turns = torch.arange(bins)[:, None] * torch.arange(size) % size
    angles = turns.float() * (2 * math.pi / size)
    sines = torch.where(2 * turns % size == 0, 0.0, -angles.sin())  # exactly, for the phase's sake
    return (torch.cat([angles.cos(), sines]) * window)[:, None]


@_form("stft")
def _stft(call: AtenCall, args: Args) -> Pair:
    x, (size, hop, window) = args["self"], _frames(args)
    if isinstance(x, Pair) or args.get("align_to_window"):
        raise NotImplementedError("for a complex signal, or with align_to_window")
    signal = x.reshape(-1, 1, x.shape[-1])
    if args.get("center"):
        signal = F.pad(signal, (size // 2, size // 2), args["pad_mode"])
    bins = size if args["onesided"] is False else size // 2 + 1
    y = F.conv1d(signal, _waves(size, bins, window), stride=hop)
    y = y * size**-0.5 if args["normalized"] else y
    return Pair(*(part if x.dim() > 1 else part[0] for part in y.split(bins, 1)))


@_form("istft")
def _istft(call: AtenCall, args: Args) -> Tensor:
    z, (size, hop, window) = args["self"], _frames(args)
    if args["return_complex"]:
        raise NotImplementedError("for a complex signal")
    bins = size // 2 + 1
    parts = [x.reshape(-1, *x.shape[-2:])[:, :bins] for x in (z.real, z.imag)]
    twice = torch.where(2 * torch.arange(bins) % size == 0, 1.0, 2.0).repeat(2)[:, None, None]
    waves = _waves(size, bins, window) * twice * size ** (-0.5 if args["normalized"] else -1)
    y = F.conv_transpose1d(torch.cat(parts, 1), waves, stride=hop)
    overlap = F.conv_transpose1d(
        torch.ones_like(parts[0][:1, :1]), (window**2)[None, None], stride=hop
    )
    y, start = (y / overlap)[:, 0], size // 2 * args["center"]
    length = args["length"]
    y = F.pad(y, (-start, -start if length is None else start + length - y.shape[1]))
    return y if z.real.dim() > 2 else y[0]
