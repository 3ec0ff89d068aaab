"""How each family of devices turns integer sums into codes. docs/arithmetic.md has the formulas."""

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
