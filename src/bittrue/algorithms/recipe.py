"""`quantize`: prepare, calibrate and improve in one call."""

import itertools
from typing import Any, Literal

from torch import nn

from bittrue.simulation import batches
from bittrue.simulation.calibration import calibrate
from bittrue.simulation.model import QuantizedModel
from bittrue.simulation.preparation import prepare


def quantize(
    model, data, *, effort="default", example_inputs=None, method="auto", **prepare_options
):
    stream = batches.iterate(data, "calibration")
    first = next(stream)
    q = prepare(
        model,
        batches.example_from(model, first) if example_inputs is None else example_inputs,
        **prepare_options,
    )
    calibrate(q, itertools.chain([first], stream), method=method)
    return q.eval()
