"""`QuantAnalyzer`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

import bittrue as bt
from bittrue.analysis.diagnosis import places_of
from bittrue.compat.aimet.adaround import overrides_for
from bittrue.compat.aimet.definitions import QuantScheme, require_integers
from bittrue.compat.aimet.quantsim import QuantizationSimModel
from bittrue.compat.refusals import refuse
from bittrue.compat.unknown_names import Foreign, lacking
from bittrue.files import PathLike, all_or_nothing, as_path, write_json
from bittrue.graph.nodes import Node
from bittrue.methods.isolation import Errors, IsolatedRun, Key
from bittrue.methods.samples import Sample, collect

__getattr__ = lacking(__name__)
_NAME = "QuantAnalyzer"


@dataclass
class CallbackFunc:
    func: Callable[[nn.Module, Any], Any]
    func_callback_args: Any = None

    def __call__(self, model: nn.Module) -> Any:
        return self.func(model, self.func_callback_args)


def _rounded(errors: Errors, sample: Sample, amounts: dict[Key, float]) -> dict[str, Tensor]:
    """Every tensor that takes a grid, by its step."""
    kept: dict[str, Tensor] = {}

    def keep(node: Node, value: Any) -> Any:
        if (site := errors.bound.activations.get(node.name)) and site.operands:
            kept[site.name] = value
        return value

    IsolatedRun(errors, sample.graph, sample.inputs, amounts, keep).run()
    return kept


def _layers(sim: QuantizationSimModel) -> dict[str, set[Key]]:
    """Each layer's weight and the grid of its result."""
    found = defaultdict(set)
    for key, (name, _) in places_of(sim.model.qmodel.plan).items():
        found[name].add(key)
    return found


class QuantAnalyzer(Foreign):
    """Layers are named as in the plan, so a fused chain goes by its first module."""

    def __init__(
        self,
        model: nn.Module,
        dummy_input: Any,
        forward_pass_callback: Callable[[nn.Module], Any],
        eval_callback: Callable[[nn.Module], float],
        modules_to_ignore: Iterable[nn.Module] | None = None,
    ) -> None:
        callbacks = {"forward_pass_callback": forward_pass_callback, "eval_callback": eval_callback}
        for option, callback in callbacks.items():
            if not callable(callback):
                raise refuse(_NAME, option, callback, "Give a CallbackFunc, or a function")
        self._model, self._example = model, dummy_input
        self._forward, self._evaluate = forward_pass_callback, eval_callback
        ignored = list(modules_to_ignore or ())
        overrides_for(_NAME, model, [(module, "float") for module in ignored])
        self._ignored = [path for path, module in model.named_modules() if module in ignored]
        self._batches: list[Any] = []

    def enable_per_layer_mse_loss(
        self, unlabeled_dataset_iterable: Iterable[Any], num_batches: int
    ) -> None:
        batches = list(islice(unlabeled_dataset_iterable, max(num_batches, 0)))
        if not 0 < num_batches == len(batches):
            raise refuse(_NAME, "num_batches", num_batches, "Give from 1 to the data's number")
        self._batches = batches

    def analyze(
        self,
        quant_scheme: QuantScheme | str = "tf_enhanced",
        default_param_bw: int = 8,
        default_output_bw: int = 8,
        config_file: Any = None,
        results_dir: PathLike = "./tmp/",
        default_data_type: Any = int,
    ) -> None:
        """Write AIMET's JSON files, and analysis.html in place of its plots."""
        require_integers(_NAME, "default_data_type", default_data_type)
        widths = default_output_bw, default_param_bw
        sim = QuantizationSimModel(
            self._model, self._example, quant_scheme, "nearest", *widths, config_file=config_file
        )
        sim.exclude_layers_from_quantization(map(sim.model.get_submodule, self._ignored))
        sim.compute_encodings(self._forward)
        scores = self.check_model_sensitivity_to_quantization(sim)
        named = dict(zip(("float", "weights", "activations"), scores, strict=True))
        write_json(as_path(results_dir) / "model_sensitivity.json", named)
        self.perform_per_layer_analysis_by_enabling_quant_wrappers(sim, results_dir)
        self.perform_per_layer_analysis_by_disabling_quant_wrappers(sim, results_dir)
        self.export_per_layer_encoding_min_max_range(sim, results_dir)
        self.export_per_layer_stats_histogram(sim, results_dir)
        if self._batches:
            self.export_per_layer_mse_loss(sim, results_dir)

    def _score(self, sim: QuantizationSimModel, keys: Callable[[Key], bool]) -> float:
        """With only those tensors quantized."""
        qmodel, training = sim.model.qmodel, sim.model.training
        errors = Errors(qmodel)
        amounts = dict.fromkeys(filter(keys, errors.keys), 1.0)
        try:
            with qmodel.simulation.intercepted(
                lambda graph, inputs: IsolatedRun(errors, graph, inputs, amounts).run()
            ):
                score = self._evaluate(sim.model.eval())
        finally:
            sim.model.training = training
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            raise refuse(_NAME, "eval_callback's result", score, "Return one number") from None

    def check_model_sensitivity_to_quantization(
        self, sim: QuantizationSimModel
    ) -> tuple[float, float, float]:
        """The scores in float, with only weights quantized, and with only activations."""
        return (
            self._score(sim, lambda key: False),
            self._score(sim, lambda key: key[0] == "weight"),
            self._score(sim, lambda key: key[0] == "activation"),
        )

    def _each_layer(
        self, sim: QuantizationSimModel, folder: PathLike, on: bool
    ) -> dict[str, float]:
        def score(own: Collection[Key]) -> float:
            return self._score(sim, lambda key: (key in own) == on)

        scores = {name: score(own) for name, own in _layers(sim).items()}
        write_json(as_path(folder) / f"per_layer_quant_{'en' if on else 'dis'}abled.json", scores)
        return scores

    def perform_per_layer_analysis_by_enabling_quant_wrappers(
        self, sim: QuantizationSimModel, results_dir: PathLike
    ) -> dict[str, float]:
        return self._each_layer(sim, results_dir, True)

    def perform_per_layer_analysis_by_disabling_quant_wrappers(
        self, sim: QuantizationSimModel, results_dir: PathLike
    ) -> dict[str, float]:
        return self._each_layer(sim, results_dir, False)

    def export_per_layer_encoding_min_max_range(
        self, sim: QuantizationSimModel, results_dir: PathLike
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        qmodel, folder = sim.model.qmodel, as_path(results_dir) / "min_max_ranges"
        qmodel.simulation.require_calibration("Analysis")
        found: dict[str, dict[str, Any]] = {"weight": {}, "activation": {}}
        for (kind, _), (name, _) in places_of(qmodel.plan).items():
            if encoding := qmodel.encodings.get(name + ".weight" * (kind == "weight")):
                key = f"{name}_weight" if kind == "weight" else f"{name}_output_0"
                ends = list(zip(encoding.min, encoding.max, strict=True))
                channels = {f"{key}_{index}": pair for index, pair in enumerate(ends)}
                found[kind][key] = channels if len(ends) > 1 else ends[0]
        with all_or_nothing():
            for kind, ranges in found.items():
                write_json(folder / f"{kind}s.json", ranges)
        return found["weight"], found["activation"]

    def export_per_layer_stats_histogram(
        self, sim: QuantizationSimModel, results_dir: PathLike
    ) -> None:
        """bittrue's own report has every tensor's histogram."""
        analysis = bt.analyze(sim.model.qmodel, lambda _: self._forward(sim.model))
        analysis.to_html(as_path(results_dir) / "analysis.html")

    @torch.no_grad()
    def export_per_layer_mse_loss(
        self, sim: QuantizationSimModel, results_dir: PathLike
    ) -> dict[str, float]:
        """Between each layer's float result and its result with everything quantized."""
        if not self._batches:
            raise bt.QuantizationError("The loss needs data. Call enable_per_layer_mse_loss first.")
        errors, sums, counts = (
            Errors(sim.model.qmodel),
            defaultdict[str, float](float),
            Counter[str](),
        )
        for sample in collect(sim.model.qmodel, self._batches, None):
            exact, rounded = (
                _rounded(errors, sample, amounts)
                for amounts in ({}, dict.fromkeys(errors.keys, 1.0))
            )
            for name, y in exact.items():
                sums[name] += float((rounded[name] - y).square().sum(dtype=torch.float32))
                counts[name] += y.numel()
        losses = {name: total / max(counts[name], 1) for name, total in sums.items()}
        write_json(as_path(results_dir) / "per_layer_mse_loss.json", losses)
        return losses
