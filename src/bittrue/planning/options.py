"""The user's choices, and which of them hold for each node."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from bittrue.errors import QuantizationError, suggest
from bittrue.graph.nodes import Graph
from bittrue.planning import blocks, sparing
from bittrue.planning.support import float_weights, unrounded
from bittrue.targets import Target

WEIGHT_KEYS = ("weight_bits", "per_channel", "block_size")
RAISED = "chosen by quantize"  # stands for a glob
_WIDTHS = ("weight_bits", "activation_bits")
OPTION_TYPES = {
    "weight_bits": int,
    "activation_bits": int,
    "per_channel": bool,
    "wide_output": bool,
    "cell_bits": int,
    "block_size": int,
    "per_token": bool,
}


@dataclass(frozen=True)
class Choice:
    """The options of one node."""

    weight_bits: int | Literal["float"]
    per_channel: bool
    activation_bits: int | Literal["float"] | None = None  # None: no override names it
    wide_output: bool | None = None
    cell_bits: int | None = None
    float_by: str | None = None  # the glob that keeps it in float
    block_size: int | None = None
    per_token: bool = False  # a linear layer scales each token of its input as it runs


@dataclass(frozen=True)
class Options:
    weight_bits: int = 8
    activation_bits: int = 8
    overrides: dict[str, Any] = field(default_factory=dict)
    wide_outputs: bool = False
    block_size: int | None = None
    spares: bool = False  # below 8 bits, what gains nothing by it keeps 8: see `sparing`
    left_float: tuple[str, ...] = ()  # nodes for which calibration has found no integer form
    # Equalization sets these two. Its factors then pass through products, concats and slices, and
    # through the activations that are named.
    deep_scalings: bool = False
    split_gates: tuple[str, ...] = ()
    smoothed_inputs: tuple[str, ...] = ()  # each of their features has a scale of its own
    per_token: bool = False  # for a transformer's linear layers, if no form was asked for
    rotates: bool = False  # their inputs, as a language model's are
    seq2seq: bool = False  # a language model with an encoder, which `generate` runs once
    all_integer: bool = False  # the graph is rewritten as a transformer is, to leave nothing float
    # Activations that are written out count as one, and statistics and gates stay float.
    knows_pieces: bool = False
    loops: bool = False  # the time steps of an unrolled recurrence share their encodings
    wide_gates: tuple[str, ...] = ()  # hard-swishes of 16 bits, which are split whatever else is
    keeps_activation_bits: bool = False  # the user has given them
    raised: dict[str, Any] = field(default_factory=dict)  # by node: what the closed loop overrides

    @property
    def asked(self) -> "Options":
        """Without what bittrue has chosen by itself."""
        own = self.overrides, self.wide_outputs, self.block_size
        return Options(self.weight_bits, self.activation_bits, *own)

    def check(self, target: Target) -> None:
        _check({key: getattr(self, key) for key in (*_WIDTHS, "block_size")}, target, "prepare")
        if self.wide_outputs and not target.wide_outputs:
            raise QuantizationError(
                f"prepare sets wide_outputs, but the target {target.name!r} rounds every result. "
                "Leave it out."
            )
        if not isinstance(self.overrides, Mapping):
            raise QuantizationError(
                f"overrides is a {type(self.overrides).__name__}. Pass a dict such as "
                '{"head*": "float", "conv1": {"weight_bits": 4}}.'
            )
        for glob, value in self.overrides.items():
            if not isinstance(glob, str) or not (value == "float" or isinstance(value, Mapping)):
                raise QuantizationError(
                    f"The override {glob!r}: {value!r} is not understood. Map a glob over module "
                    'names to "float" or to options such as {"weight_bits": 4}.'
                )
            if value != "float":
                place = f"The override {glob!r}"
                floats = [key for key in _WIDTHS if value.get(key) == "float"]
                if floats and not target.abilities.partly_float:
                    raise QuantizationError(
                        f'{place} sets {floats[0]}="float", but a layer on the target '
                        f'{target.name!r} is integer throughout. Map the layer to "float".'
                    )
                _check({k: v for k, v in value.items() if k not in floats}, target, place)


def _check(options: Mapping[str, Any], target: Target, place: str) -> None:
    for key, value in options.items():
        if key not in OPTION_TYPES:
            raise QuantizationError(
                f"{place} has an unknown option {key!r}. {suggest(key, OPTION_TYPES)}"
            )
        if key == "block_size":
            _check_block_size(value, target, place)
            continue
        if type(value) is not OPTION_TYPES[key]:
            raise QuantizationError(
                f"{place} sets {key}={value!r}. Give it as {OPTION_TYPES[key].__name__}."
            )
        allowed: Any = {
            "weight_bits": target.weights.bits,
            "activation_bits": target.activations.bits,
            "wide_output": (False, True) if target.wide_outputs else (False,),
            "per_token": (False, True) if target.abilities.per_token else (False,),
            "cell_bits": target.activations.bits,
            "per_channel": (False, True) if target.weights.per_channel else (False,),
        }.get(key, (False, True))
        if value not in allowed:
            raise QuantizationError(
                f"{place} sets {key}={value!r}, which the target {target.name!r} cannot do. "
                f"Choose from: {', '.join(map(str, allowed))}."
            )


def _check_block_size(size: Any, target: Target, place: str) -> None:
    if size is not None and (type(size) is not int or size < 2):
        raise QuantizationError(
            f"{place} sets block_size={size!r}. Give a whole number of inputs from 2 on, such as "
            "32, or None for one scale a channel."
        )
    if size and not target.block_bits:
        raise QuantizationError(
            f"{place} sets block_size, but the target {target.name!r} has no weights in blocks. "
            'Leave it out, or choose "onnxruntime" or "qualcomm-htp".'
        )


def resolve(
    graph: Graph, target: Target, options: Options, aliases: Mapping[str, list[str]]
) -> tuple[dict[str, Choice], dict[str, list[str]]]:
    """Each node's choice, and the nodes that each glob matches.

    `aliases` gives, for each module path, every path of that same module.
    """
    by_token = graph.is_transformer and (options.per_token or target.transformers == "per_token")
    default = Choice(options.weight_bits, target.weights.per_channel, per_token=by_token)
    choices = dict.fromkeys(graph.nodes, default)
    for name in blocks.by_default(graph, target) if options.block_size else ():
        choices[name] = replace(default, block_size=options.block_size)
    for name in blocks.vocabulary(graph) if options.weight_bits < 8 else ():
        choices[name] = replace(default, weight_bits=8)
    for name in unrounded(graph, target):
        choices[name] = replace(default, activation_bits="float")
    for name in float_weights(graph, target):
        choices[name] = replace(choices[name], weight_bits="float")
    known: dict[str, list[str]] = {}
    for node in graph if options.overrides else ():
        if node.name not in graph.constants:
            names = {node.name, node.origin or node.name}
            for path in aliases.get(node.module, [node.module]):
                parts = path.split(".")
                names.update(".".join(parts[: depth + 1]) for depth in range(len(parts)))
            for name in names:
                known.setdefault(name, []).append(node.name)
    matches: dict[str, list[str]] = {}
    named: set[str] = set()  # those whose weights an override gives a format
    for glob, value in options.overrides.items():
        literal = not set(glob) & set("*?[")
        hits = (
            [glob]
            if literal
            else [name for name in known if name == glob or fnmatchcase(name, glob)]
        )
        matches[glob] = list(dict.fromkeys(node for name in hits for node in known.get(name, ())))
        # Dropout and training-only heads are real modules that leave nothing to decide.
        if not matches[glob] and not any(fnmatchcase(path, glob) for path in aliases):
            raise QuantizationError(
                f"The override {glob!r} matches no module or operation. "
                f"{suggest(glob, sorted(filter(None, known)))}"
            )
        change = {"float_by": glob} if value == "float" else {"float_by": None, **value}
        for name in matches[glob]:
            choices[name] = replace(choices[name], **change)
        named.update(matches[glob] if change.keys() & {"weight_bits", "block_size"} else ())
    spares = options.spares and options.weight_bits < sparing.SPARED_BITS in target.weights.bits
    for name in sparing.small_ends(graph) - named if spares else ():
        if choices[name].weight_bits != "float":
            choices[name] = replace(choices[name], weight_bits=sparing.SPARED_BITS, block_size=None)
    for name, value in options.raised.items():
        change = {"float_by": RAISED} if value == "float" else value
        choices[name] = replace(choices[name], **change)
    return choices, matches
