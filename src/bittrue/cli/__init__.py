"""The `bittrue` command. Heavy packages are imported inside the commands that need them."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from bittrue.cli import model_names, notices
from bittrue.errors import QuantizationError

if TYPE_CHECKING:
    from bittrue.cli.job import Job

app = typer.Typer(
    help="Quantize a PyTorch, ONNX or LiteRT model to an integer file, and verify it on its "
    "runtime.\n\n"
    "Exit codes: 0 success; 1 the file differs from the simulation; 2 bad input; 3 the file is far "
    "from float, or a limit is missed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Effort(StrEnum):
    fast = "fast"
    default = "default"
    best = "best"


Model = Annotated[
    str,
    typer.Argument(
        help="timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, file.onnx or file.tflite."
    ),
]
Data = Annotated[
    Path, Option(help="A folder of images or recordings, a .npy or .npz file, or a file of texts.")
]
Out = Annotated[
    Path, Option("--out", "-o", help="The folder of the model file and the other results.")
]
Weights = Annotated[Path | None, Option(help="A safetensors file or a state dict.")]
RecipeFile = Annotated[Path | None, Option(help="A TOML file of options. Flags win over it.")]
Labels = Annotated[
    Path | None,
    Option(help="A CSV file of classes or transcripts, YOLO's or COCO's boxes, or true pictures."),
]
Letterbox = Annotated[
    bool | None,
    Option(
        "--letterbox/--no-letterbox",
        help="Fit each whole image on grey. [default: on, where boxes are labelled]",
    ),
]
Corner = Annotated[
    bool | None, Option("--letterbox-corner", help="Letterbox at the top left, as YOLOX does.")
]
Bgr = Annotated[bool | None, Option("--bgr", help="The model reads blue first.")]
TargetName = Annotated[
    str | None, Option(help="A built-in target or a TOML file. [default: onnxruntime]")
]
WeightBits = Annotated[int | None, Option(help="The weights' bit width. [default: 8]")]
ActivationBits = Annotated[int | None, Option(help="The activations' bit width. [default: 8]")]
EffortName = Annotated[
    Effort | None, Option(help="fast only calibrates, and best learns the rounding too.")
]
BlockSize = Annotated[int | None, Option(help="Give weights a scale for so many inputs.")]
EvalData = Annotated[Path | None, Option(help="Other data, to score the file on.")]
Camera = Annotated[
    bool | None, Option("--camera", help="The file takes uint8 NHWC frames, and normalizes.")
]
Size = Annotated[str | None, Option(help="An image's side, or HEIGHTxWIDTH: 240x320.")]
Mean = Annotated[str | None, Option(help="Per channel, for pixels in 0..1: 0.5,0.5,0.5.")]
Std = Annotated[str | None, Option(help="The standard deviation, given as --mean is.")]
Count = Annotated[
    int | None, Option(help="Use at most so many samples, spread evenly. [default: 256]")
]
BatchSize = Annotated[int | None, Option(help="The samples in a batch. [default: 16]")]
MinSqnr = Annotated[float | None, Option(help="Exit with 3 below this SQNR, in dB.")]
MinAgreement = Annotated[
    float | None, Option(help="Exit with 3 below this percentage of same classes.")
]
MaxDrop = Annotated[
    float | None,
    Option(help="The points that the task's metric may lose. quantize searches for that."),
]
MaxFlash = Annotated[
    int | None, Option(help="The bytes that the file may take. Bit widths are chosen to fit.")
]
MaxRam = Annotated[int | None, Option(help="The bytes that a microcontroller's arena may take.")]
RuntimeName = Annotated[
    str | None, Option(help="Another runtime, such as qnn-htp, Qualcomm's slow emulator.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def _job(context: typer.Context) -> "Job":
    """Everything that can be checked cheaply is checked before PyTorch is imported."""
    given = {key: value for key, value in context.params.items() if value is not None}
    for key in ("data", "eval_data", "labels", "weights", "recipe"):
        if key in given and not Path(given[key]).exists():
            flag = key.replace("_", "-")
            raise QuantizationError(f"--{flag} {str(given[key])!r} does not exist. Check the path.")
    if (out := Path(given.get("out", "."))).exists() and not out.is_dir():
        raise QuantizationError(f"-o {str(out)!r} is a file. Give a folder for the model.")
    model_names.parse(given["model"])
    from bittrue.cli.recipe import Recipe, load_recipe

    recipe, weights = (Path(given[key]) if key in given else None for key in ("recipe", "weights"))
    flags = {key: getattr(v, "value", v) for key, v in given.items() if key in Recipe.model_fields}
    flags |= {"letterbox": "corner"} if given.get("letterbox_corner") else {}
    options = load_recipe(recipe, flags)
    from bittrue.cli.job import Job

    return Job(given["model"], weights, options, out, given["as_json"])


@app.command()
def quantize(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Out = Path("out"),
    weights: Weights = None,
    recipe: RecipeFile = None,
    target: TargetName = None,
    effort: EffortName = None,
    weight_bits: WeightBits = None,
    activation_bits: ActivationBits = None,
    block_size: BlockSize = None,
    eval_data: EvalData = None,
    labels: Labels = None,
    size: Size = None,
    mean: Mean = None,
    std: Std = None,
    letterbox: Letterbox = None,
    letterbox_corner: Corner = None,
    bgr: Bgr = None,
    samples: Count = None,
    batch_size: BatchSize = None,
    min_sqnr: MinSqnr = None,
    min_agreement: MinAgreement = None,
    max_drop: MaxDrop = None,
    max_flash: MaxFlash = None,
    max_ram: MaxRam = None,
    runtime: RuntimeName = None,
    as_json: Json = False,
    camera: Camera = None,
) -> None:
    """Quantize MODEL, write the target's file, a checkpoint and report.html, and verify."""
    job = _job(context)
    from bittrue.cli.outcome import Limits

    raise typer.Exit(
        job.quantize(data, eval_data, labels, Limits(min_sqnr, min_agreement, max_drop))
    )


@app.command()
def finetune(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Out = Path("out"),
    steps: Annotated[
        int | None, Option(min=1, help="Batches to train on. [default: 20 passes, 100 to 1000]")
    ] = None,
    lr: Annotated[
        float | None, Option(help="The highest learning rate. [default: found from the gradients]")
    ] = None,
    teacher: Annotated[
        str | None, Option(help="Another model to imitate, named as MODEL is.")
    ] = None,
    resume: Annotated[
        bool | None,
        Option("--resume/--no-resume", help="Go on with an interrupted run. [default: to go on]"),
    ] = None,
    weights: Weights = None,
    recipe: RecipeFile = None,
    target: TargetName = None,
    effort: EffortName = None,
    weight_bits: WeightBits = None,
    activation_bits: ActivationBits = None,
    block_size: BlockSize = None,
    eval_data: EvalData = None,
    labels: Labels = None,
    size: Size = None,
    mean: Mean = None,
    std: Std = None,
    letterbox: Letterbox = None,
    letterbox_corner: Corner = None,
    bgr: Bgr = None,
    samples: Count = None,
    batch_size: BatchSize = None,
    min_sqnr: MinSqnr = None,
    min_agreement: MinAgreement = None,
    max_drop: MaxDrop = None,
    max_flash: MaxFlash = None,
    max_ram: MaxRam = None,
    runtime: RuntimeName = None,
    as_json: Json = False,
    camera: Camera = None,
) -> None:
    """Train what quantize wrote to imitate MODEL, with no labels, and write it again.

    If the folder has no model yet, MODEL is quantized first.
    """
    if lr is not None and not 0 < lr < float("inf"):
        raise QuantizationError(f"--lr {lr:g} is not usable. Give a number above 0.")
    if teacher is not None:
        model_names.parse(teacher)
    job = _job(context)
    from bittrue.cli.finetuning import Request
    from bittrue.cli.outcome import Limits

    limits, request = Limits(min_sqnr, min_agreement, max_drop), Request(steps, lr, teacher, resume)
    raise typer.Exit(job.finetune(data, eval_data, labels, limits, request))


@app.command()
def verify(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Out = Path("out"),
    weights: Weights = None,
    recipe: RecipeFile = None,
    labels: Labels = None,
    size: Size = None,
    mean: Mean = None,
    std: Std = None,
    letterbox: Letterbox = None,
    letterbox_corner: Corner = None,
    bgr: Bgr = None,
    batch_size: BatchSize = None,
    min_sqnr: MinSqnr = None,
    min_agreement: MinAgreement = None,
    max_drop: MaxDrop = None,
    runtime: RuntimeName = None,
    as_json: Json = False,
) -> None:
    """Run the file that quantize wrote on all of the data, against the simulation and float."""
    job = _job(context)
    from bittrue.cli.outcome import Limits

    raise typer.Exit(job.verify(data, labels, Limits(min_sqnr, min_agreement, max_drop)))


@app.command()
def analyze(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Out = Path("out"),
    weights: Weights = None,
    recipe: RecipeFile = None,
    labels: Labels = None,
    size: Size = None,
    mean: Mean = None,
    std: Std = None,
    letterbox: Letterbox = None,
    letterbox_corner: Corner = None,
    bgr: Bgr = None,
    samples: Count = None,
    batch_size: BatchSize = None,
    as_json: Json = False,
) -> None:
    """Rank the layers of what quantize wrote by their harm, and write report.html again."""
    raise typer.Exit(_job(context).analyze(data, labels))


@app.command()
def inspect(
    context: typer.Context,
    model: Model,
    data: Annotated[
        Path | None, Option(help="Samples, if the model does not give its input's shape.")
    ] = None,
    weights: Weights = None,
    recipe: RecipeFile = None,
    target: TargetName = None,
    size: Size = None,
    as_json: Json = False,
) -> None:
    """List the layers of MODEL that the target cannot run in integers, and its flash and RAM."""
    raise typer.Exit(_job(context).inspect(data))


@app.command()
def demo(out: Out = Path("out/demo")) -> None:
    """Train a small network on drawn digits, then quantize, export and verify it."""
    from bittrue.cli.demo import run_demo

    raise typer.Exit(run_demo(out))


@app.command()
def targets() -> None:
    """List the built-in targets."""
    from bittrue.targets import Target
    from bittrue.terminal import table

    rows = []
    for target in dict.fromkeys(map(Target.load, Target.names())):
        also = f" (also {', '.join(target.aliases)})" if target.aliases else ""
        rows.append((target.name, target.description + also))
    print(table(sorted(rows)))


def main() -> None:
    with notices.on_command_line():
        try:
            app()
        except QuantizationError as error:
            notices.complain("Error", error)
            sys.exit(2)
