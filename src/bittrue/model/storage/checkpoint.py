"""`save` and `load`: one safetensors file with a JSON header. docs/files.md gives the format.

What each version added:

2. Vendors' targets and frozen encodings.
3. `portable`.
4. `bias_overflow` and `wide_scheme`.
5. `transformers`, and the plan's keys for them.
6. Weights in blocks, and scales for each token.
7. The tensor `quantizers.paired`, which marks the rows whose scales follow their pairs.
8. `outline` and `digest`, and the layers that calibration left in float.
9. `quality`, `curve`, `quantizers.recentring`, and in `options` what `quantize` chose by itself.
10. The time steps that repeat an earlier one, and the options for loops, pieces and seq2seq.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import Tensor, nn

from bittrue.capture.calls import Call, stand_in
from bittrue.capture.cuts import Cut
from bittrue.capture.packing import Padded
from bittrue.capture.structure import Slot
from bittrue.errors import QuantizationError, first_line
from bittrue.files import PathLike, all_or_nothing, as_path, staged
from bittrue.files.ownership import CHECKPOINT_KEY, RECORD_KEY, TARGET_KEY
from bittrue.graph.nodes import Graph
from bittrue.model.curve import Curve
from bittrue.model.identity import check_state
from bittrue.model.migrations.transposes import with_transposes_unseen
from bittrue.model.preparation import capture_copy, device_of, require_float_model
from bittrue.model.quality import Quality
from bittrue.model.quantized_model import Improvement, QuantizedModel, unwrap
from bittrue.model.sharding import whole_state
from bittrue.model.sources import source_files
from bittrue.model.storage.digest import digest_of
from bittrue.model.storage.outline import Outline, differences, outline
from bittrue.planning import Kind, Options, Plan
from bittrue.planning.stored import StoredPlan, restored, stored
from bittrue.targets import Target
from bittrue.training.run import TrainingSettings

FORMAT_VERSION = 10
_FIRST_WITH_DIGEST = 8
_MAX_EXAMPLE_ELEMENTS = 2**31


@dataclass(frozen=True)
class _Input:
    name: str
    shape: list[int]
    dtype: str
    dynamic: dict[int, str]


@dataclass(frozen=True)
class _Cut:
    calls: tuple[str, ...]
    outputs: dict[str, tuple[int, int]]
    cause: str
    wiring: Any
    listed: bool


@dataclass(frozen=True)
class _Header:
    __pydantic_config__ = ConfigDict(ser_json_inf_nan="strings")

    format_version: int
    target: dict[str, Any]
    options: Options
    inputs: list[_Input]
    arguments: Any
    positional: list[str]
    # The plan is stored, not made again, so that a later planner cannot change a saved model.
    plan: StoredPlan
    operations: dict[str, str]
    settings: TrainingSettings
    modules_in_training: list[str]
    improvements: tuple[Improvement, ...]
    cut: _Cut | None = None
    state: tuple[str, ...] = ()
    outline: Outline | None = None
    quality: Quality | None = None
    curve: Curve | None = None
    fixed: dict[str, list[int]] = field(default_factory=dict)
    digest: str | None = None


_HEADER = TypeAdapter(_Header)


def _encode(value: Any) -> Any:
    if isinstance(value, Slot):
        return {"tensor": value.index}
    if type(value) in (list, tuple, Padded):
        return {type(value).__name__: [_encode(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise QuantizationError(
        f"The example inputs hold a {type(value).__name__}, which a checkpoint cannot record. Use "
        "tensors, numbers and strings in tuples, lists and dicts, or save the state_dict instead."
    )


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {_decode(key): _decode(item) for key, item in content}
    if kind == "tensor":
        return Slot(content)
    return {"list": list, "tuple": tuple, "Padded": Padded._make}[kind](map(_decode, content))  # type: ignore[operator]


def save(
    qmodel: QuantizedModel, path: PathLike, *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write the model's whole state, calibrated or not. An earlier file survives any failure.

    `path` may hold an earlier checkpoint, but not the float model. `metadata` adds entries of your
    own to the safetensors header.
    """
    qmodel, file, extra = unwrap(qmodel, "save"), as_path(path), dict(metadata or {})
    reserved = CHECKPOINT_KEY, RECORD_KEY, TARGET_KEY
    if extra.keys() & reserved or not all(isinstance(x, str) for e in extra.items() for x in e):
        raise QuantizationError(
            f"metadata must map strings to strings, without the keys {', '.join(reserved)}."
        )
    write_checkpoint(qmodel, file, extra)


def write_checkpoint(qmodel: QuantizedModel, file: Path, metadata: dict[str, str]) -> None:
    example = qmodel.simulation.example
    inputs = [
        _Input(name, list(tensor.shape), str(tensor.dtype).removeprefix("torch."), axes)
        for name, tensor, axes in zip(
            example.names, example.tensors, qmodel.simulation.axes, strict=True
        )
    ]
    header = _Header(
        FORMAT_VERSION,
        qmodel.target.model_dump(mode="json"),
        qmodel.simulation.setup.options,
        inputs,
        _encode(example.template),
        example.positional,
        stored(qmodel.plan),
        qmodel.simulation.graph.operations,
        qmodel.simulation.setup.settings,
        [name for name, module in qmodel.named_modules() if module.training],
        qmodel.improvements,
        _Cut(cut.calls, cut.outputs, Path(cut.cause).name, _encode(cut.wiring), cut.listed)
        if (cut := example.cut)
        else None,
        example.state,
        outline(qmodel.simulation.graph, qmodel.model, qmodel.simulation.device),
        qmodel.quality,
        qmodel.curve,
        example.fixed,
    )
    tensors = {}
    for key, value in whole_state(qmodel).items():
        if not isinstance(value, Tensor):
            raise QuantizationError(
                f"{key!r} is a {type(value).__name__}, and a checkpoint holds only tensors. Use "
                "torch.save."
            )
        tensors[key] = (
            value.detach().to("cpu", copy=True).contiguous()
        )  # tied weights may not share
    data = json.loads(_HEADER.dump_json(header))
    text = json.dumps(data | {"digest": digest_of(data, tensors)}, separators=(",", ":"))
    with all_or_nothing(source_files(qmodel.model)), staged(file, is_checkpoint=True) as scratch:
        try:
            safetensors.torch.save_file(tensors, scratch, metadata | {CHECKPOINT_KEY: text})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def load(path: PathLike, model: nn.Module) -> QuantizedModel:
    """Rebuild a saved model. `model` gives the architecture; its own weights do not matter.

    A damaged file is refused, and so is a model that computes something else than the saved one.
    """
    file = as_path(path)
    require_float_model(model)
    place = f"The checkpoint {str(file)!r}"
    header, state, example = _read(file, place)
    weights = {f"model.{key}": value for key, value in model.state_dict().items()}
    others = {key: value for key, value in state.items() if not key.startswith("model.")}
    check_state(weights | others, state, place, complete=True)
    example = example.to(device_of(model, example))
    axes = [entry.dynamic for entry in header.inputs]
    target = Target.from_data(header.target, place)
    owner, captured = capture_copy(model, example, axes, target, header.options, thorough=False)
    forms, theirs = (captured, *with_transposes_unseen(captured)), header.operations
    captured = next((each for each in forms if each.graph.operations == theirs), captured)
    ours = captured.graph.operations
    for name in (*theirs, *ours):
        if ours.get(name) != theirs.get(name):
            raise QuantizationError(
                f"{place} has {theirs.get(name, 'nothing')} at {name!r}, and this model has "
                f"{ours.get(name, 'nothing')}. Pass the architecture that it was made from."
            )
    if header.outline:
        given = outline(captured.graph, owner, example.tensors[0].device)
        for difference in differences(header.outline, given, captured.graph):
            raise QuantizationError(
                f"{place} {difference}. Pass the architecture that it was made from."
            )
    plan = restored(header.plan)
    _check_wiring(plan, captured.graph, place)
    qmodel = QuantizedModel(owner, example, captured, target, header.options, plan)
    qmodel.simulation.setup.settings, qmodel.improvements = header.settings, header.improvements
    qmodel.train("" in header.modules_in_training)
    training = set(header.modules_in_training)
    for name, module in qmodel.named_modules():
        module.training = name in training
    check_state(qmodel.state_dict(), state, place, complete=True)
    qmodel.load_state_dict(state)
    qmodel.quality, qmodel.curve = header.quality, header.curve
    return qmodel


def header_of(file: Path) -> _Header:
    with _opened(file, f"The checkpoint {str(file)!r}") as (_, data):
        return _HEADER.validate_python(data)


def target_of(file: Path) -> Target:
    return Target.from_data(header_of(file).target, f"The checkpoint {str(file)!r}")


def _check_wiring(plan: Plan, graph: Graph, place: str) -> None:
    named = [name for step in plan.steps for name in (*step.covers, step.output)]
    named += [name for grid in plan.grids.values() for name in grid.nodes]
    if unknown := [name for name in named if name not in graph.nodes]:
        raise QuantizationError(
            f"{place} has a plan for {unknown[0]!r}, which this model lacks. Pass the "
            "architecture that it was made from."
        )
    for step in plan.steps:
        if step.kind is not Kind.QUANTIZE and not set(step.operands) <= set(
            graph[step.name].inputs
        ):
            raise QuantizationError(
                f"{place} feeds {step.name!r} from {', '.join(step.operands)}, and this model does "
                "not. Pass the architecture that it was made from."
            )


@contextmanager
def _opened(file: Path, place: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The file and its header. Whatever goes wrong inside is taken for damage."""
    if not file.is_file():
        raise QuantizationError(f"{place} does not exist. Check the path.")
    try:
        with safetensors.safe_open(file, "pt") as opened:
            if (text := (opened.metadata() or {}).get(CHECKPOINT_KEY)) is None:
                raise QuantizationError(
                    f"{place} was not written by bittrue.save. Load float weights into the model "
                    "itself."
                )
            data = json.loads(text)
            if data["format_version"] > FORMAT_VERSION:
                raise QuantizationError(
                    f"{place} has format version {data['format_version']}, and this bittrue reads "
                    f"up to {FORMAT_VERSION}. Upgrade bittrue."
                )
            yield opened, data
    except (
        safetensors.SafetensorError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
        AttributeError,
    ) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else None
        raise QuantizationError(
            f"{place} is truncated, damaged or not a checkpoint ({cause or first_line(error)}). "
            "Copy it again, or use an earlier one."
        ) from error


def _read(file: Path, place: str) -> tuple[_Header, dict[str, Tensor], Call]:
    with _opened(file, place) as (opened, data):
        header = _HEADER.validate_python(data)
        state = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
        has_digest = header.digest or header.format_version >= _FIRST_WITH_DIGEST
        if has_digest and header.digest != digest_of(data, state):
            raise ValueError("its content is not what was saved")
        example = Call(
            [_stand_in(entry) for entry in header.inputs],
            [entry.name for entry in header.inputs],
            _decode(header.arguments),
            header.positional,
            Cut(**vars(cut) | {"wiring": _decode(cut.wiring)}) if (cut := header.cut) else None,
            header.state,
            fixed=header.fixed,
        ).with_fixed_values()
        example.arguments()
    return header, state, example


def _stand_in(entry: _Input) -> Tensor:
    """An input of the recorded shape. The graph does not depend on its values."""
    dtype = getattr(torch, entry.dtype)
    if (
        not isinstance(dtype, torch.dtype)
        or torch.Size(entry.shape).numel() > _MAX_EXAMPLE_ELEMENTS
    ):
        raise ValueError(f"the input {entry.name!r} is impossible")
    return stand_in(entry.name, entry.shape, dtype)
