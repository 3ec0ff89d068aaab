"""The C++ source that goes with a microcontroller's file."""

import importlib
import json
from pathlib import Path

from bittrue.backends import FORMATS
from bittrue.capture.streaming import NEXT, input_name
from bittrue.ir.ends import ENDS_KEY
from bittrue.ir.layout import NHWC
from bittrue.model.quantized_model import QuantizedModel


def firmware_files(qmodel: QuantizedModel, path: Path) -> dict[str, str]:
    """The texts, by the ending that takes the place of .tflite."""
    graph, states = qmodel.simulation.graph, []
    ends = json.loads(FORMATS[".tflite"].backend.metadata(path).get(ENDS_KEY, "{}"))
    first = qmodel.simulation.setup.first_state
    for source, (buffer, start) in enumerate(first.items(), len(graph.inputs) - len(first)):
        if (result := f"{NEXT}_{input_name(buffer)}") in graph.output_names:
            start = start.permute(NHWC) if ends and ends["turned"][0][source] else start
            states.append((source, graph.output_names.index(result), start.numpy(force=True)))
    return importlib.import_module("bittrue.backends.litert.c_source").c_source(path, states)
