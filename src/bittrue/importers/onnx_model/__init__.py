"""`from_onnx`: an ONNX file as a PyTorch module."""

import onnx_ir as ir
from torch import nn

from bittrue.backends.onnx.passed import session_for
from bittrue.errors import QuantizationError, and_more
from bittrue.files import PathLike, as_path, identities
from bittrue.importers.onnx_model.batch import free_batch
from bittrue.importers.onnx_model.building import Builder
from bittrue.importers.onnx_model.model import OnnxModel, unsupported
from bittrue.importers.onnx_model.parts import Passed
from bittrue.importers.onnx_model.passing import Flow
from bittrue.importers.onnx_model.reading import read


def from_onnx(path: PathLike) -> nn.Module:
    """A trainable module, in eval mode, that computes what an ONNX file does.

    Its arguments are the file's inputs, in order or by name. It returns one tensor, or a tuple of
    several. Each node is a submodule of the same name, and a quantized model's file keeps the
    names, the dynamic axes and the metadata. Nodes that PyTorch cannot compute pass through in
    float. Of a quantized file it holds the real values, and `quantize` keeps the scales.
    """
    file = as_path(path)
    place = f"The ONNX file {str(file)!r}"
    graph, sources = read(file, place)
    model = _built(graph, place).eval()
    model.file_metadata, model.source_files = dict(graph.metadata_props), identities(sources)
    free_batch(model)
    return model


def _built(source: ir.Model, place: str) -> OnnxModel:
    flow = Flow(source.graph)
    passed = flow.passed(())
    model = (builder := Builder(source, place, passed, flow)).model()
    if model is None:
        try:
            session_for(ir.to_proto(source))
        except Exception as error:  # the runtime's own kinds have no common base
            refusal = unsupported(place, [problem for _, problem in builder.problems])
            reason = " ".join(str(error).split())[-200:]
            raise QuantizationError(f"{refusal} ONNX Runtime cannot run them ({reason}).") from None
        passed = flow.passed({node for node, _ in builder.problems})
        model = Builder(source, place, passed, flow).model()
    assert model is not None
    model.flags, model.passed = flow.flags(), _in_words(model, source.graph, passed)
    return model


def _in_words(model: OnnxModel, graph: ir.Graph, passed: set[ir.Node]) -> str:
    parts = [module for module in model.modules() if isinstance(module, Passed)]
    size = sum(weight.nbytes for part in parts for weight in part.buffers())
    if not (own := [node for node in graph if node in passed]):
        return ""
    names = and_more([f"{node.name or node.outputs[0].name} ({node.op_type})" for node in own])
    return f"the nodes {names}" + f", with {size / 1e6:.3g} MB of weights" * bool(size)
