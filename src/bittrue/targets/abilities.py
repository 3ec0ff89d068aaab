"""What the reader of each form of file can do, whatever the chip."""

from dataclasses import dataclass, replace
from typing import Literal

Form = Literal["onnxruntime", "qdq", "qnn", "litert", "tflite-micro", "ethos-u", "executorch"]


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
    suffix: str = ".onnx"  # of the target's own file
    runtime: str | None = None  # set if one that can be installed here has the target's kernels
    integers_only: bool = False  # a float layer is an error
    joins_outputs: bool = False  # a concat that is only returned is done in integers too
    unrolls: bool = False  # a recurrence is captured as ordinary layers, for one length
    loops: bool = False  # the file holds one time step of those, in a loop
    transformers: bool = False  # attention and layer norms need not be left to float kernels
    whole_norms: tuple[str, ...] = ()  # those that it has integer kernels for
    wide_softmax: bool = False  # only at 16 bits is its softmax the same on every CPU
    blocks: tuple[str, ...] = ()  # the layers whose weights may have a scale for each block
    unpacked: tuple[str, ...] = ()  # the layers whose narrow weights still take a byte each
    per_token: bool = False  # a layer's input may be scaled for each token, as it runs


_MOBILE = Abilities(signed_types=True, joins_outputs=True, unrolls=True)
_LITERT = replace(
    _MOBILE,
    one_width=True,
    grouped_scales=True,
    suffix=".tflite",
    runtime="litert",
    transformers=True,
)
_NEVER_PACKED = "depthwise_conv", "conv_transpose"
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
        transformers=True,
        blocks=("linear", "conv", "embedding"),
        per_token=True,
    ),
    "qdq": Abilities(signed_types=True),
    "qnn": Abilities(
        one_width=True,
        clips=False,
        transformers=True,
        whole_norms=("layer_norm", "rms_norm"),
        blocks=("linear",),
    ),
    "litert": replace(_LITERT, wide_softmax=True, unpacked=("conv", *_NEVER_PACKED)),
    "tflite-micro": replace(
        _LITERT, runtime="tflite-micro", integers_only=True, unpacked=_NEVER_PACKED, loops=True
    ),
    "ethos-u": replace(_LITERT, runtime="litert-reference", integers_only=True),  # Vela compresses
    "executorch": replace(_MOBILE, suffix=".pte", runtime="executorch"),
}
