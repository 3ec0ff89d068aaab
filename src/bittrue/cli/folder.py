"""The folder that the command writes: which of its files are the command's own."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bittrue.backends import FORMATS
from bittrue.backends.protocol import DECODER, ENCODER
from bittrue.cli import notices
from bittrue.cli.preprocessing_record import KEY
from bittrue.errors import QuantizationError
from bittrue.exporting.client_files import refuse_to_mix
from bittrue.exporting.earlier_files import entries_of_export, side_files_of
from bittrue.exporting.side_files import endings_for
from bittrue.files import Identity, all_or_nothing
from bittrue.files.ownership import RECORD_KEY, Rights, record, recorded, tensor_metadata
from bittrue.files.staging import Writes
from bittrue.model.storage.checkpoint import header_of, target_of
from bittrue.targets import Target

CHECKPOINT, REPORT, GENERATION = "checkpoint.safetensors", "report.html", "generation"
PROGRESS = "finetune.safetensors"  # and the key in its metadata that marks it
_GRAPHS = [f"model{suffix}" for suffix in FORMATS if suffix != ".safetensors"]


def model_in(out: Path, target: Target, is_paired: bool = False) -> Path:
    """Of an encoder and a decoder, it is the decoder's file."""
    return out / (DECODER if is_paired else f"model{target.abilities.suffix}")


def writes_c(target: Target) -> bool:
    return target.file.form == "tflite-micro"


@contextmanager
def replacing(model: Path, target: Target, inputs: frozenset[Identity]) -> Iterator[Writes]:
    """What is written inside takes the place of all that an earlier run wrote.

    A file that is in the way is refused at once, before any work.
    """
    with all_or_nothing(inputs, out := model.parent) as writes:
        _claim(model, target, writes.rights)
        yield writes
    for other in (out / name for name in (*_GRAPHS, DECODER, f"{GENERATION}/model.onnx")):
        if other not in writes.waiting and entries_of_export(other):
            notices.warn(f"{str(other)!r} is another export. Move it away before you hand over.")


def check_room(model: Path, target: Target, inputs: frozenset[Identity]) -> None:
    """Refuse now what `replacing` would refuse later."""
    _claim(model, target, Rights(inputs=set(inputs)))


def _claim(model: Path, target: Target, rights: Rights) -> None:
    out, is_paired = model.parent, model.name == DECODER
    rights.earlier.update([*_earlier_run(out), *unsealed_report(out)])
    rights.earlier.update([out / PROGRESS] * is_progress(out / PROGRESS))
    if entries_of_export(model):
        rights.earlier.update([model, *side_files_of(model, is_paired)])
    endings = [*endings_for(target), *[".cc", ".h"] * writes_c(target)]
    for name in (model.name, CHECKPOINT, REPORT, *(f"model{ending}" for ending in endings)):
        rights.check(out / name)
    if is_paired:
        refuse_to_mix(out)
        rights.check(out / ENCODER)


def is_progress(file: Path) -> bool:
    return PROGRESS in (tensor_metadata(file) or {})


def record_of(out: Path, writes: Writes) -> dict[str, str]:
    """The checkpoint's metadata, which lists all that has been written before it."""
    return {RECORD_KEY: record(out / CHECKPOINT, writes.waiting)}


def _earlier_run(out: Path) -> list[Path]:
    checkpoint = out / CHECKPOINT
    entries = tensor_metadata(checkpoint) if checkpoint.is_file() else None
    if entries and RECORD_KEY in entries:
        return [checkpoint, *recorded(checkpoint, entries[RECORD_KEY])]
    if not _is_unrecorded_run(out):
        return []
    graphs = [model_in(out, target_of(checkpoint)), out / "model.xmodel"]
    graphs = [f for f in (*graphs, out / GENERATION / "model.onnx") if entries_of_export(f)]
    beside = [other for file in graphs for other in side_files_of(file, clients=True)]
    return [checkpoint, *graphs, *beside]


def _is_unrecorded_run(out: Path) -> bool:
    """Whether the command of a release that kept no record wrote the checkpoint and its model."""
    with suppress(QuantizationError):
        header = header_of(out / CHECKPOINT)
        model = model_in(out, target_of(out / CHECKPOINT))
        return header.digest is None and KEY in entries_of_export(model)
    return False


def unsealed_report(out: Path) -> list[Path]:
    """The report, if one of those releases wrote it. Today's ends in a seal."""
    with suppress(OSError):
        page = (out / REPORT).read_bytes()
        if b": quantization report</title>" in page and page.rstrip().endswith(b"</html>"):
            return [out / REPORT]
    return []
