"""Results as plain rows, for terminals and for the page's tables."""

from typing import Any

from bittrue.errors import printable
from bittrue.terminal import table

LAYER_COLUMNS = (
    "layer", "tensor", "alone (dB)", "of noise", "so far (dB)", "clipped", "levels",
    "spread", "cause",
)  # fmt: skip


def _size(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def _number(value: float) -> str:
    """Three digits, or all the whole ones."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def verdict_rows(v: Any) -> list[tuple[str, str]]:
    exact = "yes: the runtime gives every value that eval() gives"
    if not v.exact:
        exact = f"NO: up to {_number(v.max_steps)} steps apart, first at {v.first_difference}"
        exact += f"; {v.cause}"
    tokens = v.perplexity is not None or any(x.kind == "next tokens" for x in v.quality.outputs)
    choice = "next token" if tokens else "top class"
    top = "" if v.agreement is None else f"same {choice} as float on {v.agreement:.1%}, "
    if v.kl is not None:
        top += f"KL divergence {v.kl:.3g}, "
    if v.cosine is not None:
        top += f"cosine to float {v.cosine:.4f} (least {v.least_cosine:.4f}), "
    rows = [
        (
            "size",
            f"{_size(v.bytes)}, {v.bytes / max(v.float_bytes, 1):.0%} of float "
            f"({_size(v.float_bytes)})",
        ),
        ("measured on", f"{v.samples:,} samples of {v.data}"),
        ("agreement", f"{top}SQNR {v.sqnr:.1f} dB"),
        *v.quality.rows(),
        ("exact", exact),
        ("float ops", ", ".join(f"{n} {op}" for op, n in v.float_ops.items()) or "none"),
    ]
    if v.milliseconds is None:
        rows.append(("runtime", f"{v.runtime} on this CPU, in place of the device"))
    else:
        took = f"{_number(v.milliseconds)} ms for one sample on this CPU"
        if v.float_milliseconds is not None:
            took += f"; float takes {_number(v.float_milliseconds)} ms"
        rows.append(("latency", took))
    if (m := v.metric) is not None:
        rows.insert(2, (m.name, f"{m.quantized:.2f}; float has {m.float:.2f}"))
    if v.accuracy is not None:
        rows.insert(2, ("accuracy", f"{v.accuracy:.1%}; float has {v.float_accuracy:.1%}"))
    if v.perplexity is not None:
        change = f"{v.perplexity / v.float_perplexity - 1:+.1%}"
        rows.insert(
            2, ("perplexity", f"{v.perplexity:.2f}; float has {v.float_perplexity:.2f} ({change})")
        )
    for said in v.continuations:
        rows += [("prompt", said.prompt), ("  quantized", said.quantized), ("  float", said.float)]
    return rows + [row for part in (v.memory, v.vela) if part for row in part.rows()]


def improvement_rows(improvements: Any, curve: Any) -> list[tuple[str, str]]:
    """The steps that were kept and have a cost, and what came of `finetune`."""
    rows = [
        (x.name.replace("_", " "), f"{x.detail}; from {x.before:.1f} to {x.after:.1f} dB")
        for x in improvements
        if x.kept and x.detail
    ]
    if curve is None:
        return rows
    first, best = curve.checks[0], curve.best
    kept = f"step {best.step} of {curve.steps} is kept; the held-back loss"
    kept += f" went from {first.loss:.3g} to {best.loss:.3g}"
    none = f"{curve.checks[-1].step} steps gained nothing on held-back data, so none is kept"
    return [*rows, ("finetune", kept if best.step else none)]


def layer_rows(layers: list[Any]) -> list[tuple[str, ...]]:
    """A header and one row each. A tilde marks an estimate."""
    scored = any(layer.metric_drop is not None for layer in layers)
    rows = [
        (
            layer.name,
            layer.kind,
            f"{'~' * (not layer.measured)}{layer.sqnr:.1f}",
            f"{layer.share:.0%}",
            "" if layer.accumulated is None else f"{layer.accumulated:.1f}",
            f"{layer.clipped:.2%}",
            f"{layer.levels_used:.0%}",
            f"{layer.spread:,.1f}",
            layer.cause,
            *([f"{layer.metric_drop:.4g}"] if scored else []),
        )
        for layer in layers
    ]
    return [(*LAYER_COLUMNS, *["metric drop"] * scored), *rows]


def analysis(result: Any, most: int = 10) -> str:
    verdict = verdict_rows(result.verdict) if result.verdict else [("no file", result.problem)]
    parts = [table([*verdict, *improvement_rows(result.improvements, result.curve), *result.about])]
    if layers := result.layers:
        more = f"\n... and {len(layers) - most} more" * (len(layers) > most)
        parts.append(table(layer_rows(layers[:most])) + more)
        parts.append(printable(f"{layers[0].name}: {layers[0].advice}"))
    if result.overrides:
        parts.append(printable(f"overrides={result.overrides!r}"))
    return "\n\n".join([*parts, *map(str, filter(None, [result.trial]))])
