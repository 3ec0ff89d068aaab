"""How each family of devices turns integer sums into codes.

In the classes' formulas, `s` is a scale, `z` a zero point, `q` a stored code and `k = q - z`. `acc`
is a layer's sum of products and `kb` its bias, `M` is the ratio of the inputs' scales to the
result's, and `[v]` is `floor(v + 0.5)`.
"""

from bittrue.targets.arithmetic.base import Arithmetic
from bittrue.targets.arithmetic.dpu import Dpu
from bittrue.targets.arithmetic.hexagon import Hexagon, HexagonV73
from bittrue.targets.arithmetic.litert import ExecuTorch, LiteRt, LiteRtMicro, Xnnpack
from bittrue.targets.arithmetic.onnxruntime import OnnxRuntime
from bittrue.targets.arithmetic.pytorch import Fbgemm, Qnnpack
from bittrue.targets.arithmetic.tidl import Tidl

ARITHMETIC: dict[str, Arithmetic] = {
    "onnxruntime": OnnxRuntime(),
    "exact": Arithmetic(),
    "dpu": Dpu(),
    "hexagon": Hexagon(),
    "hexagon-v73": HexagonV73(),
    "fbgemm": Fbgemm(),
    "qnnpack": Qnnpack(),
    "tidl": Tidl(),
    "litert": LiteRt(),
    "tflite-micro": LiteRtMicro(),
    "xnnpack": Xnnpack(),
    "executorch": ExecuTorch(),
}

__all__ = ["ARITHMETIC", "Arithmetic"]
