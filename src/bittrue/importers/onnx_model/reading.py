"""Reading an ONNX file into a graph of known operators, with no functions."""

from collections import Counter
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import Sequential, common

from bittrue.errors import QuantizationError, first_line
from bittrue.importers.onnx_model.dequantizing import dequantize
from bittrue.importers.onnx_model.operators import CONVERTERS

OLDEST_OPSET = 11
MAX_NODES = 200_000  # once its functions are written out
_DOMAINS = "", "ai.onnx"
_QUANTIZED = "Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm"
_STRUCTURE = {"Constant", "If", "LSTM", "GRU", "RNN"}


def opset_of(model: ir.Model) -> int:
    return max(model.opset_imports.get(domain, 0) for domain in _DOMAINS)


def read(file: Path, place: str) -> tuple[ir.Model, list[Path]]:
    """Also the files that it was read from."""
    proto, sources = _load(file, place)
    opset = max((o.version for o in proto.opset_import if o.domain in _DOMAINS), default=0)
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise QuantizationError(
            f"{place} has opset {opset}, and the installed onnx knows up to {newest}. Upgrade "
            "onnx, or export the model at a lower opset."
        )
    if 0 < opset < OLDEST_OPSET:
        try:
            proto = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
        except Exception as error:
            raise QuantizationError(
                f"{place} has opset {opset}, which onnx cannot bring up to {OLDEST_OPSET} "
                f"({first_line(error)}). Export the model again at a newer opset."
            ) from error
    try:
        model = ir.from_proto(proto)
        _check_size(model, place)
        Sequential(
            common.InlinePass(),
            common.TopologicalSortPass(),
            common.RemoveInitializersFromInputsPass(),
        )(model)
        dequantize(model.graph)
        common.RemoveUnusedNodesPass()(model)
    except QuantizationError:
        raise
    except Exception as error:
        raise damaged(place, first_line(error.__cause__ or error)) from error
    _check_operators(model, place)
    return model, sources


def damaged(place: str, cause: str) -> QuantizationError:
    return QuantizationError(
        f"{place} is truncated, damaged or not an ONNX model ({cause}). Copy or export it again."
    )


def _load(file: Path, place: str) -> tuple[onnx.ModelProto, list[Path]]:
    try:
        if file.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise damaged(place, "it is over 2 GiB, which the format does not allow")
        proto = onnx.load(file, format="protobuf", load_external_data=False)
    except OSError as error:
        raise QuantizationError(
            f"{place} cannot be read ({error.strerror}). Check the path."
        ) from error
    except MemoryError:
        raise QuantizationError(
            f"{place} does not fit into the memory that is left. Free some, or raise the limit."
        ) from None
    except DecodeError as error:
        raise damaged(place, first_line(error)) from error
    if not proto.graph.output:
        raise damaged(place, "it has no graph with outputs")
    entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
    sources = [file, *{file.parent / entry.value for entry in entries if entry.key == "location"}]
    try:  # onnx refuses any path or link that leads out of the folder
        onnx.load_external_data_for_model(proto, str(_folder_of_data(file, proto)))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise QuantizationError(
            f"{place} keeps its weights in another file, which cannot be read "
            f"({first_line(error)}). Put that file itself, and not a link, in the same folder."
        ) from error
    return proto, sources


def _folder_of_data(file: Path, proto: onnx.ModelProto) -> Path:
    """In Hugging Face's cache the model and its data are links into one other folder.

    The tensors are then pointed at the files that the links lead to.
    """
    folder, real = file.absolute().parent, file.resolve().parent
    tensors = (a.t for node in proto.graph.node for a in node.attribute)
    entries = (e for t in (*proto.graph.initializer, *tensors) for e in t.external_data)
    targets = [(e, (folder / e.value).resolve()) for e in entries if e.key == "location"]
    if not file.is_symlink() or any(target.parent != real for _, target in targets):
        return folder
    for entry, target in targets:
        entry.value = target.name
    return real


def _check_size(model: ir.Model, place: str) -> None:
    """A few functions that each call the next twice would come to billions of nodes."""
    sizes: dict[object, int] = {}

    def size(body: ir.Graph | ir.Function) -> int:
        return sum(size_of(node.op_identifier()) for node in body.all_nodes())

    def size_of(key: ir.OperatorIdentifier) -> int:
        if key in model.functions and key not in sizes:
            sizes[key] = MAX_NODES + 1  # in case it calls itself
            sizes[key] = size(model.functions[key])
        return sizes.get(key, 1)

    if size(model.graph) > MAX_NODES:
        raise QuantizationError(
            f"{place} has over {MAX_NODES:,} nodes once its functions are written out. Export "
            "the model in parts."
        )


def is_known(node: ir.Node) -> bool:
    return node.domain in _DOMAINS and node.op_type in CONVERTERS.keys() | _STRUCTURE


def _check_operators(model: ir.Model, place: str) -> None:
    kinds = (node.op_type for node in model.graph.all_nodes())
    left = Counter(kind for kind in kinds if any(part in kind for part in _QUANTIZED))
    if listed := ", ".join(k + f" ({n} nodes)" * (n > 1) for k, n in sorted(left.items())):
        raise QuantizationError(
            f"{place} is quantized already, in a form that cannot be taken back to float: it has "
            f"{listed}. Give the float file that it was made from."
        )
