"""`export(..., cache=True)`: a language model's folder, from which a client generates."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bittrue.backends import format_of
from bittrue.backends.protocol import Request
from bittrue.capture.language import STEP_INPUTS
from bittrue.errors import QuantizationError, QuantizationWarning
from bittrue.exporters.client_files import write_client_files
from bittrue.exporters.side_files import earlier_side_files
from bittrue.files import staged
from bittrue.simulation.decoding import Decoder, NoCache
from bittrue.simulation.model import QuantizedModel
from bittrue.verification.decoding import CACHE_KEY, cache_names, check_cached_file


def export_with_cache(
    qmodel: QuantizedModel, file: Path, tokenizer: Any, check: bool, metadata: Mapping[str, str]
) -> list[Path]:
    """Returns every file that was written."""
    try:
        decoder = Decoder(qmodel.simulation)
    except NoCache as error:
        raise QuantizationError(f"{str(file)!r} cannot have a cache: {error}") from None
    _refuse_to_spoil(file.parent)
    program = decoder.program()
    count = len(program.inputs) - len(STEP_INPUTS)
    request = Request(
        qmodel.target,
        repr(str(file)),
        metadata={**metadata, CACHE_KEY: "past_key_values"},
        input_names=[*STEP_INPUTS, *cache_names("past_key_values", count)],
        output_names=["logits", *cache_names("present", count)],
    )
    with staged(file, earlier_side_files(file)[0]) as scratch:
        notes = write_client_files(qmodel.model, tokenizer, scratch.parent)
        format_of(file.suffix).backend.write(program, scratch, request)
        if check:
            unsigned = not qmodel.target.weights.avoid_saturation
            notes += check_cached_file(qmodel, scratch, file, unsigned)
        for note in notes + _length_notes(qmodel, decoder, file):
            warnings.warn(note, QuantizationWarning, stacklevel=3)
        return sorted(file.with_name(each.name) for each in scratch.parent.iterdir())


def _refuse_to_spoil(folder: Path) -> None:
    weights = "model*.safetensors", "pytorch_model*.bin"
    if (folder / "config.json").exists() and any(any(folder.glob(each)) for each in weights):
        raise QuantizationError(
            f"{str(folder)!r} holds a float model, whose config.json would be replaced. Export to "
            "a folder of its own."
        )


def _length_notes(qmodel: QuantizedModel, decoder: Decoder, file: Path) -> list[str]:
    longest = getattr(qmodel.model.config, "max_position_embeddings", None) or 2**12
    for new, earlier in (2, longest - 2), (longest - 2, 2):
        shapes: list[tuple[int, ...]] = [(2, new), (2, longest), (2, new)]
        shapes += [(2, x.shape[1], earlier, x.shape[3]) for x in decoder.empty_cache(0)]
        if not decoder.holds_for(shapes):
            return [
                f"{str(file)!r} holds for short texts only: the model takes another path before it "
                f"reaches {longest} tokens. Run bittrue.verify on texts of your longest length."
            ]
    return []
