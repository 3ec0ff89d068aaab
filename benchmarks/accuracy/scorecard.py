"""Scorecard

These are files for `onnxruntime`, made with no option, and scored on data that did not calibrate
them: 500 images, 128 photographs for mAP, 5 pictures, 50 utterances, 872 sentences, 1,379 pairs,
and 345 pairs for the reranker, which is calibrated on single sentences. The mAP moves by about a
point between files that are equally near to float.

Each peer has the better of two settings for a convolutional model, with a detector's decoding left
in float. For a transformer, NNCF has its transformer mode and ONNX Runtime has `quantize_dynamic`.
On a CPU without VNNI, their files run with the option that keeps signed weights from saturating.
Our methods and their thresholds were developed with these scores in view, so other models may do
worse.
"""

from benchmarks.common.cards import TOOLS, on_the_cpu
from benchmarks.common.tasks import TASKS


def rows(run):
    yield "Model and metric", "Float", "bittrue", "NNCF", "ONNX Runtime's quantizer", "Our change"
    for name, found in run.each(on_the_cpu, TASKS).items():
        label, ours = ", ".join(TASKS[name][:2]), found["bittrue"]
        scores = (found[tool]["score"] for tool in TOOLS)
        yield label, ours["float"], *scores, ours["change"]
        if fast := found.get("fast"):
            yield "The same, at the effort `fast`", "", fast["score"], "", "", fast["change"]
        if ours["note"]:
            own, *theirs = (found[tool]["note"][1] for tool in TOOLS)
            own += f" (`fast`: {fast['note'][1]})" if fast else ""
            yield f"The same, {ours['note'][0]}", "", own, *theirs, ""
