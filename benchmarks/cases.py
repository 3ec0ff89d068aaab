"""The four networks that each file format is tried on."""

import face
from imagenet import load_images, load_model

MODELS = "resnet18", "mobilenet_v2", "efficientnet_lite0", "face"


def load_case(name, images, face_weights, count=None):
    """The model, its calibration images, and `count` others with their labels, if it has any."""
    parts = images / "calibration", images / "evaluation"
    if name == "face":
        model, labels = face.load_detector(face_weights), None
        calibration, others = map(face.load_pixels, parts)
    else:
        model, normalization = load_model(name)
        (calibration, _), (others, labels) = (load_images(p, normalization) for p in parts)
        labels = None if name == "mobilenet_v2" else labels  # its weights are random
    chosen = slice(None, None, len(others) // count if count else 1)
    return model.eval(), calibration, others[chosen], None if labels is None else labels[chosen]
