"""A quantized model with only some of its outputs, for a file that keeps no others."""

import json
from collections.abc import Mapping
from typing import Any

from bittrue.capture.structure import Slot, flatten
from bittrue.errors import QuantizationError, suggest
from bittrue.model.quantized_model import QuantizedModel

OUTPUTS_KEY = "bittrue.outputs"


def chosen(qmodel: QuantizedModel, outputs: Any) -> tuple[str, ...]:
    """The outputs at these positions or keys. The key of a list gives all that it holds."""
    names, found = qmodel.simulation.graph.output_names, []
    for wanted in outputs if isinstance(outputs, list | tuple | range) else [outputs]:
        if type(wanted) is int and -len(names) <= wanted < len(names):
            found.append(names[wanted])
        elif wanted in names:
            found.append(wanted)
        elif isinstance(wanted, str) and (inner := _under(qmodel, wanted)):
            found += inner
        else:
            raise QuantizationError(
                f"outputs has {wanted!r:.200}, which is neither a position below {len(names)} nor "
                f"a key of the model's result. {suggest(wanted, names)}"
            )
    if not found or len(set(found)) < len(found):
        raise QuantizationError(
            f"outputs={outputs!r:.200} keeps {'one twice' if found else 'none'}. Give each "
            f"that you want once. {suggest('', names)}"
        )
    return tuple(found)


def _under(qmodel: QuantizedModel, key: str) -> list[str]:
    graph = qmodel.simulation.graph
    parts = (
        graph.result
        if isinstance(graph.result, Mapping)
        else getattr(graph.result, "_asdict", dict)()
    )
    return [graph.output_names[slot.index] for slot in flatten(parts.get(key), Slot)[0]]


def as_in_file(qmodel: QuantizedModel, metadata: Mapping[str, str]) -> QuantizedModel:
    """The whole model, if the entry does not describe it: the file is then another model's."""
    try:
        names = json.loads(metadata.get(OUTPUTS_KEY, "[]"))
        known = set(names) <= set(qmodel.simulation.graph.output_names)
    except (ValueError, TypeError, RecursionError):
        return qmodel
    return qmodel.simulation.keeping(tuple(names)) if names and known else qmodel
