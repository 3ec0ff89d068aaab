"""Other targets

The models and the data are the scorecard's, and the only option is the target. The files for
LiteRT, microcontrollers and the Ethos-U ran on LiteRT's or tflite-micro's kernels. The rows for
Qualcomm, TI and AMD are those of `eval()`. None ran on a vendor's hardware. TI's TDA4VM and AMD's
DPU have one power-of-two scale for a whole tensor and no more bits to give, and on the DPU an
average keeps its input's scale.
"""

from benchmarks.common.cards import Card
from benchmarks.common.tasks import TASKS

TARGETS = {
    "mobilenetv3": ["litert", "qualcomm-htp", "ethos-u55", "litert-micro"],
    "efficientnet_b0": ["tidl-tda4vm", "vitis-dpu"],
    "yolov5n": ["litert", "qualcomm-htp"],
}


def measured(run, case):
    name, target = case.split()
    found = Card(run, name).ours(target)
    scores = (found[key] for key in ("float", "score", "change"))
    return ", ".join(TASKS[name][:2]), f"`{target}`", *scores


def rows(run):
    yield "Model and metric", "Target", "Float", "bittrue", "Change"
    cases = [f"{name} {target}" for name, targets in TARGETS.items() for target in targets]
    yield from run.each(measured, cases).values()
