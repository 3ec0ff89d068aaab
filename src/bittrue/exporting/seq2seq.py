"""`export(..., cache=True)` for an encoder and a decoder: two files in a client's folder."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bittrue.backends import format_of
from bittrue.backends.protocol import DECODER, ENCODER, PAIR_KEY, Request
from bittrue.capture.seq2seq import HIDDEN, MASK
from bittrue.errors import QuantizationError, QuantizationWarning
from bittrue.exporting.client_files import refuse_to_mix, write_client_files
from bittrue.exporting.earlier_files import side_files_of
from bittrue.exporting.side_files import record_side_files
from bittrue.files import all_or_nothing, staged
from bittrue.model.decoding import NoCache
from bittrue.model.encoder_decoder import EncoderDecoder
from bittrue.model.outputs import OUTPUTS_KEY
from bittrue.model.quantized_model import QuantizedModel
from bittrue.model.sources import source_files
from bittrue.verification.export_check import check_file


def _names(prefix: str, side: str, count: int) -> list[str]:
    return [f"{prefix}.{at // 2}.{side}.{('key', 'value')[at % 2]}" for at in range(count)]


def export_pair(
    qmodel: QuantizedModel, folder: Path, tokenizer: Any, check: bool, metadata: Mapping[str, str]
) -> list[Path]:
    """Returns every file that was written."""
    file, graph = folder / DECODER, qmodel.simulation.graph
    try:
        parts = EncoderDecoder(qmodel.simulation)
    except NoCache as error:
        raise QuantizationError(f"{str(file)!r} cannot have a cache: {error}") from None
    refuse_to_mix(folder)
    (encoder, decoder), masks, count = parts.programs(), [MASK] * parts.takes_mask, parts.kept
    entries = {**metadata, PAIR_KEY: json.dumps(graph.inputs), OUTPUTS_KEY: '["logits"]'}
    crossing = _names("present", "encoder", count)
    encoding = Request(
        qmodel.target,
        repr(str(folder / ENCODER)),
        metadata=entries,
        output_names=["last_hidden_state"],
    )
    decoding = Request(
        qmodel.target,
        repr(str(file)),
        metadata=entries,
        input_names=[
            *("input_ids", HIDDEN, *(f"encoder_{name}" for name in masks)),
            *_names("past_key_values", "decoder", count),
        ],
        output_names=["logits", *_names("present", "decoder", count), *crossing],
        given_later=dict(zip(crossing, _names("past_key_values", "encoder", count), strict=True)),
    )
    write = format_of(file.suffix).backend.write
    with all_or_nothing(source_files(qmodel.model)) as writes, staged(file) as scratch:
        writes.supersede(side_files_of(file, clients=True))
        notes = write_client_files(qmodel.model, tokenizer, scratch.parent)
        write(encoder, scratch.with_name(ENCODER), encoding)
        write(decoder, scratch, decoding)
        record_side_files(scratch)
        unsigned = not qmodel.target.weights.avoid_saturation
        notes += check_file(qmodel, graph, scratch, file, unsigned) if check else []
        for note in notes:
            warnings.warn(note, QuantizationWarning, stacklevel=3)
        return sorted(file.with_name(each.name) for each in scratch.parent.iterdir())
