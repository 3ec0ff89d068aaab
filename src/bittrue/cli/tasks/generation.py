"""The word error rate of a model that writes text, against the truth or else against float."""

from pathlib import Path
from typing import Any

import torch

from bittrue.analysis.verdict import Example, Score
from bittrue.cli.data import Samples
from bittrue.cli.tasks.base import SHOWN
from bittrue.cli.tasks.transcription import Transcription, word_error_rate
from bittrue.model.batches import count
from bittrue.model.decoder_inputs import most_tokens, quietly
from bittrue.model.seq2seq_generation import generating
from bittrue.terminal import progress
from bittrue.verification.pair import FileParts


class Generation(Transcription):
    def _texts(self, samples: Samples, model: Any) -> list[str]:
        """The likeliest token at each step."""
        texts: list[str] = []
        longest = max(model.generation_config.max_length or 0, most_tokens(model))
        options = {"num_beams": 1, "do_sample": False, "use_cache": True, "max_length": longest}
        with progress("Generating", count(samples), None) as advance:
            for batch in samples:
                given = batch if isinstance(batch, dict) else {model.main_input_name: batch}
                with torch.no_grad(), quietly():
                    said = model.generate(**given, **options, max_new_tokens=None)
                    texts += self._tokenizer.batch_decode(said, skip_special_tokens=True)
                advance()
        return texts

    def of_model(self, samples: Samples, model: Any) -> float:
        return -self.value(dict(zip(samples.rows, self._texts(samples, model), strict=True)))

    def compared(
        self, samples: Samples, model: Any, file: Path
    ) -> tuple[Score, tuple[Example, ...]]:
        """The file's score beside the float model's, and a few of their texts."""
        theirs, ours = (
            dict(zip(samples.rows, self._texts(samples, each), strict=True))
            for each in (model, generating(model, FileParts(file)))
        )
        if self.is_labelled:
            name, rates = self.metric, (self.value(ours), self.value(theirs))
        else:
            name, rates = f"{self.metric} against float", (word_error_rate(theirs, ours), 0.0)
        shown = samples.spread(SHOWN).rows
        examples = (Example(samples.names[row], theirs[row], ours[row], False) for row in shown)
        return Score(name, *rates, rates[0] - rates[1]), tuple(examples)
