"""`load_encodings`."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from bittrue.errors import QuantizationError, QuantizationWarning, suggest
from bittrue.files import PathLike, as_path
from bittrue.importers.encodings_file import Entry, parse
from bittrue.importers.tensor_names import CONSTANT, DROPPED, TensorNames
from bittrue.model.encodings.encoding import Encoding
from bittrue.model.encodings.module_tensors import ModuleTensors, data_inputs, weight_paths
from bittrue.model.migrations.state_dicts import earlier_forms
from bittrue.model.quantized_model import QuantizedModel, twin_of, unwrap
from bittrue.numerics.formats import Format
from bittrue.operators import Role, operator_for
from bittrue.planning import Kind
from bittrue.schema import read_json

_MAX_BYTES = 1_000_000_000
# Several tensors of a file can lie on one grid here. The entry with the best claim sets it.
_INSIDE, _MOVED, _READ, _WRITTEN = range(4)


@dataclass(frozen=True)
class _Claim:
    entry: Entry
    tensor: str | None  # None: the model has the tensor, and does not round it
    rank: int = _WRITTEN


def load_encodings(
    qmodel: QuantizedModel,
    source: PathLike | Mapping[str, Any],
    *,
    strict: bool = True,
    freeze: bool = False,
    activations: bool = True,
) -> list[str]:
    """Set ranges and bit widths from an AIMET encodings file, and return the tensors that were set.

    Names may be those of modules or of ONNX tensors; the ONNX file beside it is read if there is
    one. `strict` refuses a name that the model lacks. Frozen tensors stay as they are, and with
    `activations=False` only weights are set. The model is unchanged after an error.
    """
    qmodel = unwrap(qmodel, "load_encodings")
    file = None if isinstance(source, Mapping) else as_path(source)
    place = "The encodings" if file is None else f"The encodings file {str(file)!r}"
    entries = parse(read_json(file, place, _MAX_BYTES) if file else source, place)  # type: ignore[arg-type]
    if not activations:
        entries = [entry for entry in entries if entry.name in qmodel.model.state_dict()]
    if (
        qmodel.simulation.graph.is_transformer
        and activations
        and not qmodel.quantizers.ranges.any()
    ):
        _take_their_form(
            qmodel, partial(_load, entries=entries, file=file, place=place, strict=strict)
        )
    return _load(qmodel, entries, file, place, strict, freeze)


def _take_their_form(qmodel: QuantizedModel, load: Callable[[QuantizedModel], object]) -> None:
    """Encodings that are whole only for another form of a transformer bring that form along."""
    simulation = qmodel.simulation

    def is_completed(twin: QuantizedModel) -> bool:
        with suppress(QuantizationError), warnings.catch_warnings(action="ignore"):
            load(twin)
        return twin.calibrated

    setup = simulation.setup
    if is_completed(twin_of(qmodel, setup.variants.main, qmodel.target, setup.options)):
        return
    forms = (earlier_forms(simulation, form, setup.options.asked) for form in ("integer", "float"))
    for earlier in chain.from_iterable(forms):
        plan = (twin := twin_of(qmodel, *earlier)).plan
        if is_completed(twin):
            simulation.switch(*earlier, plan)
            return


def _load(
    qmodel: QuantizedModel,
    entries: list[Entry],
    file: Path | None,
    place: str,
    strict: bool,
    freeze: bool = False,
) -> list[str]:
    claims = _claims(qmodel, entries, file, place, strict)
    tensors, best = qmodel.encodings, {}
    for claim in sorted(claims, key=lambda claim: (claim.rank, claim.entry.name)):
        if claim.tensor and not tensors.is_frozen(claim.tensor):
            step = qmodel.plan.producers.get(claim.tensor)
            best[step.grid if step else claim.tensor] = claim
    ordered = list(best.values())
    rounded = {c.tensor or "": (c, e) for c in ordered if (e := c.entry.encoding)}
    floats = [claim.tensor or "" for claim in ordered if claim.entry.encoding is None]
    with _undone_on_error(qmodel):
        widths = {n: e.bits for n, (_, e) in rounded.items() if _differs(tensors.format(n), e)}
        with suppress(QuantizationError):  # setting each one will name the entry at fault
            tensors.set_widths(widths)
        for name, (claim, encoding) in rounded.items():
            with _blaming(f"{place}, at {claim.entry.name!r}"):
                is_weight = name.endswith(".weight")
                tensors.set(name, _folded(qmodel, name, encoding) if is_weight else encoding)
                tensors.freeze(name, freeze)
        # Floats go last: the grids after them are planned anew, and must have their ranges by then.
        with _blaming(place):
            tensors.set_widths(dict.fromkeys(floats, "float"))
    used = [claim.entry.encoding for claim in best.values()]
    unused = [
        claim.entry.name
        for claim in claims
        if claim.entry.encoding not in (None, *used)
        and not (claim.tensor and tensors.is_frozen(claim.tensor) and not freeze)
    ]
    if unused:
        warnings.warn(
            f"{place} rounds {unused[0]!r}{f' and {len(unused) - 1} more' * (len(unused) > 1)}, "
            "which here stay float, are fused or share another's scale. See qmodel.plan.",
            QuantizationWarning,
            stacklevel=3,
        )
    return [*rounded, *floats]


@contextmanager
def _undone_on_error(qmodel: QuantizedModel) -> Iterator[None]:
    options, plan, quantizers, identity = (
        qmodel.simulation.setup.options,
        qmodel.plan,
        qmodel.quantizers,
        qmodel.built_for,
    )
    state = {key: value.clone() for key, value in quantizers.state_dict().items()}
    try:
        yield
    except BaseException:
        qmodel.simulation.adopt(options, plan)
        qmodel.quantizers, qmodel.built_for = quantizers, identity
        quantizers.load_state_dict(state)
        raise


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except QuantizationError as error:
        raise QuantizationError(f"{place}: {error} Nothing was loaded.") from None


def _differs(own: Format | None, encoding: Encoding) -> bool:
    return own is not None and own.bits != encoding.bits


def _folded(qmodel: QuantizedModel, name: str, encoding: Encoding) -> Encoding:
    """A file does not say whether batch norm was folded in, but its ranges show it."""
    layer = qmodel.simulation.layer(qmodel.plan.layers[name.removesuffix(".weight")])
    if not layer.step.folded or len(encoding.scale) not in (1, len(layer.raw)):
        return encoding
    reach = torch.tensor(encoding.max).maximum(-torch.tensor(encoding.min))

    def misfit(weight: torch.Tensor) -> float:
        peaks = weight.abs().reshape(len(reach), -1).amax(1).cpu()
        return float(((peaks + 1e-12) / reach).log().abs().mean())

    if misfit(layer.weight) <= misfit(layer.raw):
        return encoding
    gain = layer.row_gain.abs().cpu().clamp(min=1e-12)
    if not (layer.format.per_channel or torch.allclose(gain, gain[0], rtol=1e-4)):
        raise QuantizationError(
            f"It is for the weight before {layer.step.folded[0]!r} is folded in, and after that "
            "one scale cannot give the same integers. Fold batch norm before making the encodings."
        )
    scale = torch.tensor(encoding.scale) * (gain if layer.format.per_channel else gain[0])
    return replace(encoding, scale=tuple(scale.tolist()))


def _model_beside(file: Path | None) -> Path | None:
    """AIMET writes PREFIX.onnx, PREFIX.encodings and PREFIX_torch.encodings."""
    if file is None or file.with_suffix(".onnx").is_file():
        return file and file.with_suffix(".onnx")
    return file.with_name(f"{file.stem.removesuffix('_torch')}.onnx")


def _claims(
    qmodel: QuantizedModel, entries: list[Entry], file: Path | None, place: str, strict: bool
) -> list[_Claim]:
    graph, plan = qmodel.simulation.graph, qmodel.plan
    weights = weight_paths(graph) | {f"{name}.weight": name for name in plan.layers}
    parameters = {name for name, _ in qmodel.model.state_dict().items()}
    parameters |= {f"{name}.bias" for name in plan.layers}
    steps, tensors = {step.name: step for step in plan.steps}, qmodel.encodings.modules()
    modules = dict(qmodel.model.named_modules(remove_duplicate=False))
    named = parameters | weights.keys()
    others = [e.name for e in entries if e.name not in (modules if e.slot else named)]
    nodes = TensorNames(graph, _model_beside(file)).resolve(others)
    claims = []
    for entry in entries:
        name, (scope, _, ending) = entry.name, entry.name.rpartition("/")
        if entry.slot and (name in tensors or nodes.get(name)):
            side, index = entry.slot
            own = tensors.get(name) or ModuleTensors(
                data_inputs(graph[nodes[name]], graph), (), nodes[name], {}
            )
            found = (own.reads if side == "input" else [own.output])[index : index + 1]
            claim = _on_node(qmodel, entry, found[0]) if found else _Claim(entry, None)
            claims.append(replace(claim, rank=min(claim.rank, _READ)) if side == "input" else claim)
        elif name in weights and not entry.slot:
            claims.append(
                _Claim(entry, f"{weights[name]}.weight" if weights[name] in plan.layers else None)
            )
        elif name in (modules if entry.slot else parameters):
            derived = entry.encoding and entry.encoding.bits == 32  # a bias follows from the rest
            claims += [] if derived else [_Claim(entry, None)]
        elif nodes.get(name) == DROPPED:
            claims.append(_Claim(entry, None))
        elif name in nodes:
            claims += [] if nodes[name] == CONSTANT else [_on_node(qmodel, entry, nodes[name])]
        elif scope in steps or scope in graph.nodes:
            step = steps.get(scope)
            if step is None or ending == "output" or step.grid is None:
                claims.append(_on_node(qmodel, entry, step.output if step else scope))
        elif strict:
            known = [*tensors] if entry.slot else [*weights, *(f"{s}/output" for s in steps)]
            plain = name.endswith(".weight") or (entry.slot and "module_" not in name)
            beside = "" if plain else " Keep its ONNX file beside it."
            raise QuantizationError(
                f"{place} names {name!r:.200}, which the model lacks. Nothing was loaded. "
                f"{suggest(name, known)}{beside} strict=False passes over such names."
            )
    return claims


def _on_node(qmodel: QuantizedModel, entry: Entry, name: str) -> _Claim:
    graph, plan = qmodel.simulation.graph, qmodel.plan
    if step := plan.producers.get(name):
        return _Claim(entry, name, _MOVED if step.kind is Kind.MOVE else _WRITTEN)
    for step in plan.steps:
        if step.grid and name in (step.last_folded, *step.clamps) and step.clamps:
            return _Claim(entry, step.output, _INSIDE)
    user = graph.only_user(name)
    if user and operator_for(user).role is Role.MOVE:  # it may be rounded after being rearranged
        return _on_node(qmodel, entry, user.name)
    return _Claim(entry, None)
