"""What the reader of each form of file can do, whatever the chip."""

from dataclasses import dataclass
from typing import Literal

Form = Literal["onnxruntime", "qdq", "qnn"]


@dataclass(frozen=True)
class Abilities:
    compiled: bool = True  # a vendor's compiler reads the file, and float layers leave the chip
    kernel_bits: int = 16  # a wider layer is computed in float
    partly_float: bool = False  # a layer may quantize only some of its tensors
    float_sums: bool = False  # a layer may hand its whole accumulator to a recurrence
    exact_scalars: bool = False  # an add or a multiply takes a number on a grid of its own
    free_zero_points: bool = False  # a tensor may be asymmetric, whatever the target's scheme
    slice_scales: bool = False  # each slice of an output may have its own scale
    grouped_scales: bool = False  # a grouped transposed convolution may have one for each channel
    signed_types: bool = False  # codes that are centred on zero are stored signed
    one_width: bool = False  # a layer with a 16-bit result reads 16-bit codes
    clips: bool = True  # a Clip before a Q node clamps; if not, it takes Max and Min


ABILITIES: dict[Form, Abilities] = {
    "onnxruntime": Abilities(
        compiled=False,
        kernel_bits=8,
        partly_float=True,
        float_sums=True,
        exact_scalars=True,
        free_zero_points=True,
        slice_scales=True,
        grouped_scales=True,
    ),
    "qdq": Abilities(signed_types=True),
    "qnn": Abilities(one_width=True, clips=False),
}
