"""The files that `torch_quantizer` and `QatProcessor` both write."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bittrue as bt
from bittrue.backends import format_of
from bittrue.capture.calls import BATCH, Call
from bittrue.compat.refusals import refuse
from bittrue.compat.unknown_names import Foreign, checked
from bittrue.compat.vitis.model import QuantModel
from bittrue.compat.vitis.torch_script import traced
from bittrue.files import all_or_nothing, as_path, staged, temporary_folder

_DUMPS = ".bin", ".txt"


class Exports(Foreign):
    latest: "Exports | None" = None  # which `dump_xmodel` writes
    _folder: Path

    def _deployed(self, caller: str) -> QuantModel:
        raise NotImplementedError

    def _batch_size(self) -> int | None:
        """That of an ONNX file with fixed shapes. None keeps the stored example's."""
        return None

    def _path(self, model: QuantModel, output_dir: Any, suffix: str) -> Path:
        name = f"{type(model.qmodel.model).__name__}_int{suffix}"
        return as_path(output_dir or self._folder) / name

    def export_xmodel(
        self, output_dir: Any = None, deploy_check: bool = False, dynamic_batch: bool = False
    ) -> Path:
        """Write CLASS_int.xmodel. `deploy_check` adds each layer's values for the latest input."""
        model = self._deployed("export_xmodel")
        if dynamic_batch:
            raise refuse("export_xmodel", "dynamic_batch", True, "The compiler sets a DPU's batch")
        path = self._path(model, output_dir, ".xmodel")
        call = _first_sample(model, "deploy_check") if deploy_check else None
        values = _fixed_values(model, call) if call else {}
        with all_or_nothing():
            bt.export(model.qmodel, path)
            if values:
                _dump(
                    values, path.parent / "deploy_check_data_int" / path.stem.removesuffix("_int")
                )
        return path

    def export_onnx_model(
        self,
        output_dir: Any = None,
        verbose: bool = False,
        dynamic_batch: bool = False,
        opset_version: int | None = None,
        native_onnx: bool = True,
        dump_layers: bool = False,
        check_model: bool = False,
        opt_graph: bool = False,
    ) -> Path:
        """Write CLASS_int.onnx, and beside it a DPU's fix positions.

        The graph is always checked and has nothing left to optimize, as `check_model` and
        `opt_graph` ask. `dump_layers` adds each layer's integers for the latest input.
        """
        model = self._deployed(name := "export_onnx_model")
        qmodel, rules = model.qmodel, model.qmodel.target.file
        if dynamic_batch and rules.static_shapes:
            raise refuse(name, "dynamic_batch", True, "The target takes fixed shapes only")
        if opset_version not in (None, rules.opset):
            raise refuse(name, "opset_version", opset_version, f"The target's is {rules.opset}")
        if not native_onnx:
            raise refuse(name, "native_onnx", False, "Only ONNX's own Q and DQ nodes are written")
        if verbose:
            print(qmodel.plan)
        path = self._path(model, output_dir, ".onnx")
        with all_or_nothing():
            if dump_layers:
                args, kwargs = model._latest("dump_layers").arguments()
                layers = self._path(model, output_dir, "_layers.safetensors")
                bt.export(qmodel, layers, inputs=kwargs or tuple(args))
            stored = qmodel.simulation.example.sizes(qmodel.simulation.axes).get(BATCH)
            batch_size = (self._batch_size() or stored) if rules.static_shapes else None
            return bt.export(qmodel, path, batch_size=batch_size)

    def export_torch_script(self, output_dir: Any = None, verbose: bool = False) -> Any:
        """Write CLASS_int.pt, which computes what `eval()` does, and return that module."""
        model = self._deployed("export_torch_script")
        script = traced(model.qmodel, model.last_call and model._latest("export_torch_script"))
        if verbose:
            print(script.code)
        with (
            staged(self._path(model, output_dir, ".pt")) as scratch,
            warnings.catch_warnings(action="ignore"),  # of TorchScript's deprecation
        ):
            torch.jit.save(script, scratch)
        return script

    export_traced_torch_script = export_torch_script


def _first_sample(model: QuantModel, caller: str) -> Call:
    return model._latest(caller).resized(model.qmodel.simulation.axes, {BATCH: 1})


def _fixed_values(model: QuantModel, call: Call) -> dict[str, np.ndarray]:
    """The codes of each `fix` operator of the xmodel, in its layout."""
    with temporary_folder() as folder:
        path = bt.export(model.qmodel, folder / "model.xmodel", check=False)
        reader: Any = format_of(path.suffix).backend.run(path, "literal")
    return {
        op.name: (y * 2.0**position).to(torch.int8).numpy()
        for op, y, position in reader.walk(call.arrays())
        if position is not None
    }


def _dump(values: Mapping[str, np.ndarray], folder: Path) -> None:
    """As AMD's tool lays them out: bytes and text for each tensor, and a list of the shapes."""
    listing = folder / "shape.txt"
    lines = listing.read_text("utf-8", "replace").splitlines() if listing.is_file() else []
    earlier = [Path(line.partition("]: ")[2]).name for line in lines]
    with (
        all_or_nothing() as writes,
        staged(listing) as scratch,
        scratch.open("w", encoding="utf-8") as shapes,
    ):
        writes.supersede(folder / f"{stem}{ending}" for stem in earlier for ending in _DUMPS)
        for name, codes in values.items():
            stem = re.sub(r"[^\w.-]", "_", name)
            codes.tofile(scratch.with_name(f"{stem}.bin"))
            codes.tofile(scratch.with_name(f"{stem}.txt"), sep="\n")
            print(f"{list(codes.shape)}: {stem}", file=shapes)


@checked
def dump_xmodel(
    output_dir: Any = "quantize_result", deploy_check: bool = False, app_deploy: str = "CV"
) -> Path:
    """`export_xmodel` of the quantizer that was made last."""
    if app_deploy != "CV":
        raise refuse("dump_xmodel", "app_deploy", app_deploy, "A DPU runs no recurrent layer")
    if Exports.latest is None:
        raise bt.QuantizationError(
            'dump_xmodel has no model to write. Make a torch_quantizer("test", ...) first.'
        )
    return Exports.latest.export_xmodel(output_dir, deploy_check)
