"""Charts as SVG data URLs. They hold no text of the user's, so there is nothing to escape."""

import base64
import io
from typing import Any

import numpy as np

_BLUE, _ORANGE, _GREY = "#2a6fb0", "#d9730d", "#5f6b76"


def _axes(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # slow to import, and only reports need it

    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9, colors=_GREY)
    return axes


def _url(axes: Any) -> str:
    import matplotlib

    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bittrue"}):
        axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def error_by_layer(layers: list[Any], marked: int) -> str:
    """The worst tensors carry their rank, which the table beside the chart resolves."""
    axes, size = _axes(10, 3.4), 22 if len(layers) < 150 else 7
    ceiling = max(80, min(layer.sqnr for layer in layers) + 20)
    for kind, colour, marker in (("activation", _BLUE, "o"), ("weight", _ORANGE, "s")):
        points = [(r.position, min(r.sqnr, ceiling)) for r in layers if r.kind == kind]
        if points:
            label = f"outputs, with one {kind} quantized"
            axes.scatter(*zip(*points, strict=True), size, colour, marker=marker, label=label)
    if so_far := sorted((r.position, min(r.accumulated, ceiling)) for r in layers if r.accumulated):
        axes.plot(*zip(*so_far, strict=True), color=_GREY, lw=1.2, label="each activation, so far")
    for rank, layer in enumerate(layers[:marked], 1):
        place = layer.position, min(layer.sqnr, ceiling)
        axes.annotate(str(rank), place, (5, -10), textcoords="offset points", weight="bold")
    axes.set(xlabel="Tensors, in the order of execution", ylabel="SQNR (dB); lower is worse")
    axes.grid(axis="y", color="#e6e9ec")
    axes.set_axisbelow(True)
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _url(axes)


def training_curve(curve: Any) -> str:
    """The held-back loss, and beside it the user's metric if there was one."""
    axes, steps, best = _axes(10, 2.6), [x.step for x in curve.checks], curve.best
    axes.plot(steps, [x.loss for x in curve.checks], "o-", color=_BLUE, label="held-back loss")
    axes.axvline(best.step, color=_GREY, ls="--", lw=1.2, label="the state that is kept")
    axes.set(xlabel="Steps of training", ylabel="Loss; lower is better")
    if best.metric is not None:
        other = axes.twinx()
        other.plot(steps, [x.metric for x in curve.checks], "s-", color=_ORANGE, label="metric")
        other.set(ylabel="Metric; higher is better")
    axes.grid(axis="y", color="#e6e9ec")
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _url(axes)


def memory_by_layer(memory: Any) -> str:
    """The peak is marked, and the text beside the chart names it."""
    axes, sizes = _axes(10, 2.6), np.array([size for _, size in memory.layers]) / 1000
    colours = [_ORANGE if at == sizes.argmax() else _BLUE for at in range(len(sizes))]
    axes.bar(np.arange(len(sizes)) + 1, sizes, 0.85 if len(sizes) < 150 else 1, color=colours)
    axes.axhline(memory.ram / 1000, color=_GREY, ls="--", lw=1.2, label="the arena")
    axes.set(xlabel="Layers, in the order of execution", ylabel="Memory in use (kB)")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.figure.legend(loc="outside upper center", frameon=False)
    return _url(axes)


def histogram(profile: Any) -> str:
    """The values on a logarithmic count, with the grid's range shaded."""
    axes, (values, counts) = _axes(3.4, 1.7), profile.histogram.sorted_values()
    low, high = profile.limits
    edges = np.linspace(min(low, float(values[0])), max(high, float(values[-1])), 65)
    axes.axvspan(low, high, color=_BLUE, alpha=0.12, lw=0)
    axes.stairs(np.histogram(values.numpy(), edges, weights=counts.numpy())[0] + 1, edges,
                baseline=1, fill=True, color=_BLUE)  # fmt: skip
    axes.set_yscale("log")
    axes.minorticks_off()
    return _url(axes)
