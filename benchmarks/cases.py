"""The four networks that each file format is tried on."""

import face
import torch
import torchvision
from imagenet import load_images, load_model

MODELS = "resnet18", "mobilenet_v2", "efficientnet_lite0", "face"


def load_case(name, images, face_weights, count=None):
    """The model, its calibration images, and `count` others with their labels, if it has any."""
    parts = images / "calibration", images / "evaluation"
    if name == "face":
        model, labels = face.load_detector(face_weights), None
        calibration, others = map(face.load_pixels, parts)
    else:
        model, normalization = load_model("resnet18" if name == "mobilenet_v2" else name)
        (calibration, _), (others, labels) = (load_images(p, normalization) for p in parts)
    if name == "mobilenet_v2":  # random weights, with the statistics of these images
        torch.manual_seed(0)
        model, labels = torchvision.models.mobilenet_v2(), None
        for module in model.modules():
            module.momentum = None
        with torch.no_grad():
            model(calibration[::4])
    chosen = slice(None, None, len(others) // count if count else 1)
    return model.eval(), calibration, others[chosen], None if labels is None else labels[chosen]
