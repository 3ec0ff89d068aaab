"""Quantization-aware training at 4 bits, after a float warm-up whose optimizer carries on."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import bittrue as bt

torch.manual_seed(0)
pixels, classes = load_digits(return_X_y=True)
order = torch.randperm(len(classes))
images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8)[order] / 16
labels = torch.tensor(classes)[order]
loader = torch.utils.data.DataLoader(list(zip(images[:1300], labels[:1300], strict=True)), 50, True)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(),
    nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(),
    nn.Flatten(), nn.Linear(32 * 16, 10),
)  # fmt: skip
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)


def train(net, epochs):
    net.train()
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
        scheduler.step()


train(model, 2)
options = {"weight_bits": 4, "activation_bits": 4, "wide_outputs": True}
qmodel = bt.prepare(model, images[:2], optimizer=optimizer, **options)
bt.calibrate(qmodel, loader)
train(qmodel, 4)

print(bt.verify(qmodel, bt.export(qmodel, "out/digits.onnx"), images[1300:]))
right = qmodel.eval()(images[1300:]).argmax(1) == labels[1300:]
print(f"Accuracy on {len(right)} other digits: {right.float().mean():.3f}")
