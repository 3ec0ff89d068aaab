"""How each family of devices turns integer sums into codes. docs/arithmetic.md has the formulas."""

from typing import Literal

from bittrue.numerics.engines.base import Engine
from bittrue.numerics.engines.dpu import Dpu
from bittrue.numerics.engines.exact import Exact
from bittrue.numerics.engines.hexagon import Hexagon
from bittrue.numerics.engines.pytorch import Fbgemm, Qnnpack

EngineName = Literal["onnxruntime", "exact", "dpu", "hexagon", "fbgemm", "qnnpack"]
ENGINES: dict[EngineName, Engine] = {
    "onnxruntime": Engine(),
    "exact": Exact(),
    "dpu": Dpu(),
    "hexagon": Hexagon(),
    "fbgemm": Fbgemm(),
    "qnnpack": Qnnpack(),
}

__all__ = ["ENGINES", "Engine", "EngineName"]
