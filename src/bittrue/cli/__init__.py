"""The `bittrue` command. Heavy packages are imported inside the commands that need them."""

import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from bittrue.errors import QuantizationError

app = typer.Typer(
    help="Quantize a PyTorch model to an integer ONNX file, and verify it on the real runtime.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Effort(StrEnum):
    fast = "fast"
    default = "default"
    best = "best"


Out = Annotated[Path, typer.Option("--out", "-o", help="Folder for model.onnx.")]


@app.command()
def quantize(
    model: Annotated[str, typer.Argument(help="timm:NAME, torchvision:NAME or file.py:factory.")],
    data: Annotated[Path, typer.Option(help="Folder of calibration images, or a .npy/.npz file.")],
    out: Out = Path("out"),
    weights: Annotated[Path | None, typer.Option(help="A safetensors file or state dict.")] = None,
    target: Annotated[str, typer.Option(help="A built-in target or a TOML file.")] = "onnxruntime",
    effort: Annotated[Effort, typer.Option(help="How hard to work for accuracy.")] = Effort.default,
    weight_bits: int = 8,
    activation_bits: int = 8,
    size: Annotated[
        int | None, typer.Option(min=1, max=8192, help="Side of the square input.")
    ] = None,
    mean: Annotated[
        str | None, typer.Option(help="Per channel, for pixels in 0..1: 0.5,0.5,0.5.")
    ] = None,
    std: Annotated[str | None, typer.Option(help="Likewise the standard deviation.")] = None,
    samples: Annotated[
        int, typer.Option(min=1, help="Use at most this many, spread evenly.")
    ] = 256,
    batch_size: Annotated[int, typer.Option(min=1)] = 16,
) -> None:
    """Quantize MODEL, write OUT/model.onnx and verify it.

    Exits with 0 if every integer layer is exact, 1 if one is not, and 2 for bad input.
    """
    from bittrue.cli.data import load_batches
    from bittrue.cli.job import run_job
    from bittrue.cli.models import load_model
    from bittrue.targets import Target

    hardware = Target.load(target)
    if not data.exists():
        raise QuantizationError(f"--data {str(data)!r} does not exist. Give a folder of images.")
    network, preprocessing = load_model(model, weights)
    batches = load_batches(data, preprocessing.overridden(size, mean, std), samples, batch_size)
    options = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    raise typer.Exit(
        run_job(network, batches, out, effort=effort.value, target=hardware, **options)
    )


@app.command()
def demo(out: Out = Path("out/demo")) -> None:
    """Train a small network on scikit-learn's digits, then quantize, export and verify it."""
    from bittrue.cli.demo import run_demo

    raise typer.Exit(run_demo(out))


@app.command()
def targets() -> None:
    """List the built-in targets."""
    from bittrue.targets import Target
    from bittrue.terminal import table

    print(table((name, Target.load(name).description) for name in Target.names()))


def _complain(label: str, message: object) -> None:
    from bittrue.terminal import printable

    print(f"{label}: {printable(message)}", file=sys.stderr)


def main() -> None:
    def show(message: Any, *_: Any, **__: Any) -> None:
        _complain("Warning", message)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            app()
        except QuantizationError as error:
            _complain("Error", error)
            sys.exit(2)
