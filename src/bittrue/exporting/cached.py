"""`export(..., cache=True)`: a language model's folder, from which a client generates."""

import bisect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bittrue.backends import format_of
from bittrue.backends.protocol import CACHE_KEY, Request
from bittrue.capture.language import STEP_INPUTS
from bittrue.errors import QuantizationError, QuantizationWarning
from bittrue.exporting.client_files import refuse_to_mix, write_client_files
from bittrue.exporting.earlier_files import side_files_of
from bittrue.exporting.side_files import record_side_files
from bittrue.files import all_or_nothing, staged
from bittrue.model.decoding import Decoder, NoCache
from bittrue.model.quantized_model import QuantizedModel
from bittrue.model.sources import source_files
from bittrue.verification.decoding import cache_names, check_cached_file

_SHORTEST = 4  # two tokens in the cache and two new ones, since a size of 1 is a special case


def export_with_cache(
    qmodel: QuantizedModel, file: Path, tokenizer: Any, check: bool, metadata: Mapping[str, str]
) -> list[Path]:
    """Returns every file that was written."""
    try:
        decoder = Decoder(qmodel.simulation)
    except NoCache as error:
        raise QuantizationError(f"{str(file)!r} cannot have a cache: {error}") from None
    _require_every_length(qmodel, decoder, file)
    refuse_to_mix(file.parent)
    program = decoder.program()
    count = len(program.inputs) - len(STEP_INPUTS)
    request = Request(
        qmodel.target,
        repr(str(file)),
        metadata={**metadata, CACHE_KEY: "past_key_values"},
        input_names=[*STEP_INPUTS, *cache_names("past_key_values", count)],
        output_names=["logits", *cache_names("present", count)],
    )
    with all_or_nothing(source_files(qmodel.model)) as writes, staged(file) as scratch:
        writes.supersede(side_files_of(file, clients=True))
        notes = write_client_files(qmodel.model, tokenizer, scratch.parent)
        format_of(file.suffix).backend.write(program, scratch, request)
        record_side_files(scratch)
        if check:
            check_cached_file(qmodel, scratch, file, not qmodel.target.weights.avoid_saturation)
        for note in notes:
            warnings.warn(note, QuantizationWarning, stacklevel=3)
        return sorted(file.with_name(each.name) for each in scratch.parent.iterdir())


def _require_every_length(qmodel: QuantizedModel, decoder: Decoder, file: Path) -> None:
    """The file must hold for any text that its configuration allows a client to give it."""

    def fails(length: int) -> bool:
        def shapes(new: int) -> list[tuple[int, ...]]:
            cached = [(2, x.shape[1], length - new, x.shape[3]) for x in decoder.empty_cache(0)]
            return [(2, new), (2, length), (2, new), *cached]

        return not all(decoder.holds_for(shapes(new)) for new in (2, length - 2))

    longest = getattr(qmodel.model.config, "max_position_embeddings", None) or 2**12
    if fails(longest):
        most = _SHORTEST - 1 + bisect.bisect_left(range(_SHORTEST, longest), True, key=fails)
        raise QuantizationError(
            f"{str(file)!r} would hold for texts of up to {most} tokens only: beyond those the "
            f"model takes another path, and its configuration allows {longest}. Nothing was "
            f"written. If {most} are enough, set the model's config.max_position_embeddings to "
            "that, and quantize it again."
        )
