"""The report: one page with no script and no link to anything else."""

from functools import cache
from pprint import pformat
from typing import Any

import jinja2

from bittrue.errors import printable
from bittrue.reporting import charts, text

_DETAILED = 6


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("bittrue.reporting", "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["printable"] = printable
    return environment.get_template("report.html")


def page(result: Any) -> str:
    worst, memory = result.layers[:_DETAILED], result.verdict and result.verdict.memory
    return _template().render(
        result=result,
        verdict=text.verdict_rows(result.verdict) if result.verdict else [],
        steps=text.improvement_rows(result.improvements, result.curve),
        curve=charts.training_curve(result.curve) if result.curve else "",
        memory=charts.memory_by_layer(memory) if memory else "",
        chart=charts.error_by_layer(result.layers, 3) if worst else "",
        worst=[(layer, charts.histogram(layer.profile)) for layer in worst],
        rows=text.layer_rows(result.layers),
        overrides=pformat(result.overrides, sort_dicts=False, width=88),
    )


def fragment(result: Any) -> str:
    """For a notebook: in a frame, so that the page's styles stay its own."""
    frame = '<iframe sandbox srcdoc="{{ page }}" style="width:100%;height:48em;border:0"></iframe>'
    return jinja2.Template(frame, autoescape=True).render(page=page(result))
