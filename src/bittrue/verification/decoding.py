"""A language model's file with a cache, against `eval()`: whole texts, and token by token."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.backends import format_of
from bittrue.backends.protocol import CACHE_KEY, Mode, RuntimeFailure
from bittrue.capture.language import STEP_INPUTS, step_inputs
from bittrue.errors import QuantizationError, advice, and_more
from bittrue.ir import ops
from bittrue.ir.composites import MIX, SCORES, SOFTMAX
from bittrue.ir.program import Program
from bittrue.model import batches
from bittrue.model.decoding import Decoder, NoCache
from bittrue.model.padding import without_padding
from bittrue.model.quantized_model import QuantizedModel
from bittrue.terminal import progress as progress_bar
from bittrue.verification.causes import steps_apart
from bittrue.verification.result import Verification

_DECODED = 3  # tokens at the end of each text
_ROUNDING = 13  # 255ths of the logits' range, to which flipped codes can add up
_INEXACT = {
    "linear", "matmul", "bmm", "einsum", "conv1d", "layer_norm", "rms_norm", "mean", "sum",
    "pow", "rsqrt", "exp", "log", "gelu", "sigmoid", "tanh", "softplus", "sin", "cos",
    SOFTMAX, SCORES, MIX,
}  # fmt: skip


def cache_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}.{index // 2}.{('key', 'value')[index % 2]}" for index in range(count)]


def has_cache(path: Path) -> bool:
    with suppress(RuntimeFailure):  # its runtime says why a file cannot be read
        return path.suffix.lower() == ".onnx" and CACHE_KEY in format_of(".onnx").backend.metadata(
            path
        )
    return False


@dataclass(frozen=True)
class Step:
    """One run of the file and of the model, each with the logits first and then the cache."""

    tokens: Tensor  # (batch, new tokens): false for padding
    expected: list[Tensor]
    actual: list[Tensor]


class CachedFile:
    def __init__(self, qmodel: QuantizedModel, path: Path, mode: Mode = "kernels") -> None:
        try:
            self.decoder = Decoder(qmodel.simulation)
        except NoCache as error:
            raise QuantizationError(f"{str(path)!r} has a cache, but {error}") from None
        self._qmodel, self.backend = qmodel, format_of(".onnx").backend
        self.session = self.backend.run(path, mode, blame=True)
        if len(self.session.inputs) != len(self.decoder.graph.inputs):
            raise QuantizationError(
                f"{str(path)!r} has the cache of another number of layers than this model. Export "
                "this model, and verify that file."
            )

    def inputs(self, batch: Any, place: str) -> list[Tensor]:
        """A batch of the model's, as the first inputs of the file, with an empty cache."""
        simulation = self._qmodel.simulation
        call = simulation.call_for(batch, place).to(simulation.device)
        given = dict(zip(call.names, call.tensors, strict=True))
        usual = step_inputs(given["input_ids"], self.decoder.empty_cache(len(given["input_ids"])))
        named = zip(STEP_INPUTS, usual, strict=False)
        return [given.get(name, x).expand_as(x).long() for name, x in named] + usual[
            len(STEP_INPUTS) :
        ]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        return [torch.from_numpy(y) for y in self.session.run(_arrays(inputs))]

    def steps(self, inputs: list[Tensor]) -> Iterator[Step]:
        """The whole text. Then its last tokens one by one, which must give the same logits."""
        tokens, mask, positions, *_ = inputs
        expected, actual = [y.cpu() for y in self.decoder.step(inputs)], self.run(inputs)
        real, length = mask.cpu() != 0, tokens.shape[1]
        yield Step(real, expected, actual)
        past = [x[:, :, : max(length - _DECODED, 0)] for x in actual[1:]]
        for at in range(past[0].shape[2], length):
            one = slice(at, at + 1)
            logits, *past = self.run([tokens[:, one], mask[:, : at + 1], positions[:, one], *past])
            yield Step(real[:, one], [expected[0][:, one]], [logits])


def _arrays(tensors: list[Tensor]) -> list[Any]:
    return [x.cpu().contiguous().numpy() for x in tensors]


class Tally:
    """What `verify` reports, gathered step by step."""

    def __init__(self, file: CachedFile) -> None:
        self._file, self._floats = file, list[tuple[str, str]]()
        self._values = self._equal = 0
        self._worst, self._first = 0.0, ""

    def add(self, inputs: list[Tensor]) -> Tensor:
        """Returns the file's logits for the whole text."""
        file = self._file
        if not self._values:
            short = [x[:1, :2] for x in inputs[: len(STEP_INPUTS)]] + file.decoder.empty_cache(1)
            self._floats = file.backend.float_ops(
                file.session, file.decoder.program(), _arrays(short)
            )
        steps = list(file.steps(inputs))
        for step in steps:
            triples = list(zip(file.session.outputs, step.expected, step.actual, strict=False))
            for name, ours, theirs in (*triples[1:], triples[0]):  # in the order of the layers
                if len(triples) == 1:  # a row of padding attends to nothing, or to everything
                    ours, theirs = (without_padding(x, step.tokens) for x in (ours, theirs))
                self._note(name, ours, theirs)
        return steps[0].actual[0]

    def _note(self, name: str, ours: Tensor, theirs: Tensor) -> None:
        self._values += ours.numel()
        if ours.dtype == theirs.dtype and torch.equal(ours, theirs):
            self._equal += ours.numel()
            return
        same_form = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        step = None if ours.is_floating_point() else 1.0
        steps = (
            steps_apart(ours.float(), theirs.float(), step)
            if same_form
            else torch.tensor(torch.inf)
        )
        self._equal += int((steps == 0).sum())
        self._worst = max(self._worst, float(steps.max()))
        self._first = self._first or name * bool(steps.any())

    def result(self) -> Verification:
        if not self._values:
            raise batches.no_data("verification")
        cause = "that is the first output to differ; export without a cache to have its layer named"
        return Verification(
            exact=not self._first,
            max_steps=self._worst,
            float_ops=[kind for kind, _ in self._floats],
            float_layers=[layer for _, layer in self._floats],
            values=self._values,
            equal=self._equal,
            first_difference=self._first or None,
            float_rounding_only=False,
            runtime=self._file.session.runtime,
            cause=cause if self._first else None,
        )


def verify_cached(
    qmodel: QuantizedModel, path: Path, data: Any, runtime: str | None, progress: bool | None
) -> Verification:
    if runtime not in (None, "onnxruntime"):
        raise QuantizationError(f"{str(path)!r} has a cache, and runs on a CPU. Leave runtime out.")
    tally = Tally(file := CachedFile(qmodel, path))
    with progress_bar("Verifying", batches.count(data), progress) as advance:
        for index, batch in enumerate(batches.iterate(data, "verification")):
            tally.add(file.inputs(batch, f"Verification batch {index}"))
            advance()
    return tally.result()


def check_cached_file(qmodel: QuantizedModel, scratch: Path, file: Path, unsigned: bool) -> None:
    """Raise unless `scratch`, which is to be `file`, gives the logits of `eval()`."""
    cached = CachedFile(qmodel, scratch, "unsigned" if unsigned else "kernels")
    model: Any = qmodel.model
    words, seeded = len(model.get_input_embeddings().weight), torch.Generator().manual_seed(0)
    tokens = torch.randint(words, (2, 7), generator=seeded, device="cpu").to(
        qmodel.simulation.device
    )
    inputs, worst = step_inputs(tokens, cached.decoder.empty_cache(2)), 0.0
    inputs[1][0, 0] = 0
    for step in cached.steps(inputs):
        ours, theirs = (without_padding(x[0], step.tokens) for x in (step.expected, step.actual))
        worst = max(worst, float(steps_apart(ours, theirs, None).max()))
    if not worst:
        return
    remedy = "Export without a cache, whose check names the layer."
    if worst < _ROUNDING and (layers := _on_float_kernels(cached.decoder.program())):
        remedy = (
            f"{and_more(layers)} run on float kernels, whose last bits differ, so the file may "
            "choose other tokens than generate does. Leave no layer in float"
            + advice(", or pass check=False to write it as it is.", ".")
        )
    raise QuantizationError(
        f"The export to {str(file)!r} fails its check: its logits differ from eval()'s by up to "
        f"{worst / 255:.2g} of their range. Nothing was written, and any earlier file is intact. "
        f"{remedy}"
    )


def _on_float_kernels(program: Program) -> list[str]:
    """The layers whose results depend on the order of a sum, or on a library's function."""
    floats = (op for op in program if type(op) is ops.FloatOp or op.in_float)
    return [op.call.name for op in floats if op.output.is_float and op.call.op in _INEXACT]
