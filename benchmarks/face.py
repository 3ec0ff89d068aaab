"""The "slim" face and landmark detector of github.com/biubug6/Face-Detector-1MB-with-landmark."""

from itertools import pairwise

import safetensors.torch
import torch
from imagenet import load_images
from torch import nn

OUTPUTS = {"loc": 4, "conf": 2, "landm": 10}
WIDTHS = (16, 32, 32, 32, 64, 64, 64, 64, 128, 128, 128, 256, 256)


def _normalized(inputs, outputs, kernel, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return conv, nn.BatchNorm2d(outputs), nn.ReLU()


def _separable(inputs, outputs, stride=1):
    depthwise = nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs)
    return nn.Sequential(depthwise, nn.ReLU(), nn.Conv2d(inputs, outputs, 1))


class FaceDetector(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Sequential(*_normalized(3, 16, 3, 2))
        for n, (inputs, outputs) in enumerate(pairwise(WIDTHS), 2):
            depthwise = _normalized(inputs, inputs, 3, 2 if n in (3, 5, 9, 12) else 1, inputs)
            self.add_module(f"conv{n}", nn.Sequential(*depthwise, *_normalized(inputs, outputs, 1)))
        self.conv14 = nn.Sequential(
            nn.Conv2d(256, 64, 1), nn.ReLU(), _separable(64, 256, 2), nn.ReLU()
        )
        for name, size in OUTPUTS.items():
            heads = [_separable(w, anchors * size) for w, anchors in ((64, 3), (128, 2), (256, 2))]
            self.add_module(name, nn.ModuleList([*heads, nn.Conv2d(256, 3 * size, 3, padding=1)]))

    def forward(self, x):
        features = []
        for n in range(1, 15):
            x = getattr(self, f"conv{n}")(x)
            features += [x] * (n in (8, 11, 13, 14))
        return tuple(
            torch.cat(
                [
                    head(feature).permute(0, 2, 3, 1).reshape(feature.shape[0], -1, size)
                    for head, feature in zip(getattr(self, name), features, strict=True)
                ],
                1,
            )
            for name, size in OUTPUTS.items()
        )


def load_detector(path):
    model = FaceDetector()
    model.load_state_dict(safetensors.torch.load_file(path))
    return model.eval()


def load_pixels(folder):
    """BGR in 0..255, less the detector's mean."""
    images = load_images(folder, ((0.0,), (1 / 255,)))[0].flip(1)
    return images - torch.tensor([104.0, 117.0, 123.0]).view(3, 1, 1)
