"""An encoder's and a decoder's files, for `generate` to run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bittrue.backends.onnx.pair import Pair


def _array(x: Tensor | None) -> np.ndarray | None:
    return None if x is None else x.contiguous().numpy(force=True)


class FileParts:
    def __init__(self, path: Path) -> None:
        self._pair = Pair(path)

    def encode(self, x: Tensor, mask: Tensor | None) -> Tensor:
        inputs = self._pair.encoder_inputs(x.numpy(force=True), _array(mask))
        return torch.from_numpy(self._pair.encoder.run(inputs)[0])

    def step(
        self, tokens: Tensor, states: Tensor, mask: Tensor | None, cache: Sequence[Tensor]
    ) -> list[Tensor]:
        given = tokens.numpy(force=True), states.numpy(force=True), _array(mask)
        inputs = self._pair.decoder_inputs(*given, list(map(_array, cache)))
        return list(map(torch.from_numpy, self._pair.decoder.run(inputs)))
