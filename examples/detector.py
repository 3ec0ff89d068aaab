"""A detector from its float checkpoint, through QAT with its own loss, to a verified file.

    python examples/detector.py [CHECKPOINT]

The model is torchvision's RetinaNet, unmodified but small, and it finds a box on noise. If the
checkpoint is missing, the float model is trained first.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_iou

import bittrue as bt

SIDE, WIDTH = 48, 16


def network():
    layers = []
    for inputs in (3, WIDTH, WIDTH):
        layers += [nn.Conv2d(inputs, WIDTH, 3, 2, 1), nn.BatchNorm2d(WIDTH), nn.ReLU()]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = WIDTH
    anchors = AnchorGenerator(((18,),), ((1.0,),))
    sizes = {"min_size": SIDE, "max_size": SIDE, "size_divisible": 8}
    model = RetinaNet(backbone, 1, anchor_generator=anchors, **sizes)
    for name, module in model.head.named_modules():
        if isinstance(module, nn.Conv2d) and ".conv." in name:  # the default suits wide layers
            nn.init.kaiming_normal_(module.weight)
    return model


def batch(rows=8):
    images, targets = torch.rand(rows, 3, SIDE, SIDE) / 2, []
    for image in images:
        (left, top), (width, height) = torch.randint(24, (2,)), torch.randint(14, 24, (2,))
        image[:, top : top + height, left : left + width] += 0.5
        box = torch.tensor([[left, top, left + width, top + height]]).float()
        targets.append({"boxes": box, "labels": torch.tensor([0])})
    return list(images), targets


def train(model, steps, lr):
    optimizer = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        sum(model(*batch()).values()).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def overlap(model, images, targets):
    """The mean IoU of each image's best detection."""
    pairs = zip(model(images), targets, strict=True)
    return sum(float(box_iou(y["boxes"][:1], t["boxes"]).sum()) for y, t in pairs) / len(images)


def main(checkpoint="detector.pt"):
    torch.manual_seed(0)
    model, test = network(), batch(64)
    if not Path(checkpoint).exists():
        torch.save(train(network(), 200, 5e-3).state_dict(), checkpoint)
    model.eval().load_state_dict(torch.load(checkpoint, weights_only=True))

    data = [batch() for _ in range(8)]
    qmodel = bt.quantize(model, data, weight_bits=4, effort="fast")
    print(qmodel.cut)
    calibrated = overlap(qmodel, *test)
    train(qmodel, 60, 1e-3)

    print(bt.verify(qmodel, bt.export(qmodel, "out/detector.onnx"), [test]))
    before, after = overlap(model, *test), overlap(qmodel, *test)
    print(f"IoU: float {before:.3f}, calibrated {calibrated:.3f}, trained {after:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
