"""What the command does for a causal language model: windows of text, and continuations."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import bittrue as bt
from bittrue.analysis.language import Continuation
from bittrue.capture.language import is_causal
from bittrue.cli import notices
from bittrue.cli.models import Source
from bittrue.errors import QuantizationError, WriteError
from bittrue.exporting.cached import export_with_cache

WINDOW = 256
CALIBRATED, SCORED = 64, 32  # windows; the second of those that calibration leaves over
_PROMPT_TOKENS, _NEW_TOKENS = 12, 20
_PROMPTS = (
    "The old lighthouse stood at the end of a narrow road, and every night it",
    "To bake a simple loaf of bread, you first need to mix the flour with",
    "Scientists have long wondered why some birds fly south in the winter while others",
)


def reads_running_text(source: Source) -> bool:
    return source.tokenizer is not None and is_causal(source.model)


def window(source: Source) -> int:
    longest = getattr(source.model.config, "max_position_embeddings", None)
    return source.length or min(WINDOW, longest or WINDOW)


def windows(lines: list[str], source: Source, place: str) -> tuple[list[str], Callable[..., Any]]:
    """The lines as one text, cut into equal parts. The last of those is padded."""
    tokenizer, size = source.tokenizer, window(source)
    rows = tokenizer([f"{line}\n" for line in lines], add_special_tokens=False, verbose=False)
    tokens = [token for row in rows["input_ids"] for token in row]
    if len(tokens) < 3:
        raise QuantizationError(f"{place} holds too little text to predict any. Give a few pages.")
    # Many models expect a mark before every text.
    mark = tokenizer.bos_token_id
    start = [mark] if tokenizer("a")["input_ids"][:1] == [mark] else []
    step = size - len(start)
    parts = [start + tokens[at : at + step] for at in range(0, len(tokens), step)]

    def read(chosen: Sequence[int]) -> dict[str, torch.Tensor]:
        length = source.length or len(parts[0])
        ids, mask = (torch.zeros(len(chosen), length, dtype=torch.long) for _ in range(2))
        for index, part in enumerate(parts[row] for row in chosen):
            ids[index, : len(part)], mask[index, : len(part)] = torch.tensor(part), 1
        return {"input_ids": ids, "attention_mask": mask}

    return [f"window {index}" for index in range(len(parts))], read


def continuations(qmodel: bt.QuantizedModel, source: Source) -> tuple[Continuation, ...]:
    """Of fixed prompts: a report is passed around, and the user's text may be private."""
    rows = source.tokenizer(list(_PROMPTS))["input_ids"]
    count = max(min(_PROMPT_TOKENS, window(source) // 2, *map(len, rows)), 1)
    prompts = torch.tensor([row[:count] for row in rows if row], device=qmodel.simulation.device)
    if not len(prompts):
        return ()
    settings = {
        "attention_mask": torch.ones_like(prompts),
        "max_new_tokens": max(min(_NEW_TOKENS, window(source) - count), 1),
        "do_sample": False,
        "use_cache": True,
        "pad_token_id": source.tokenizer.pad_token_id,
    }
    try:
        said = [model.generate(prompts, **settings)[:, count:] for model in (qmodel, qmodel.model)]  # type: ignore[operator]
    except QuantizationError as error:
        notices.warn(f"No continuations are shown. {error}")
        return ()
    texts = (source.tokenizer.batch_decode(x, skip_special_tokens=True) for x in (prompts, *said))
    return tuple(Continuation(*each) for each in zip(*texts, strict=True))


def client_folder(
    qmodel: bt.QuantizedModel, source: Source, folder: Path, metadata: Any
) -> list[Path]:
    """The folder that a client generates from, if the model can have a cache."""
    try:
        if qmodel.plan.can_decode and reads_running_text(source):
            export_with_cache(qmodel, folder / "model.onnx", source.tokenizer, True, metadata)
            return [folder]
    except WriteError:
        raise
    except QuantizationError as error:
        notices.warn(str(error))
    return []
