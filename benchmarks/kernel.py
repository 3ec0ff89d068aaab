"""Fake quantization with a learned scale, forward and backward, as a multiple of ReLU's cost.

python benchmarks/kernel.py
"""

import statistics
import time

import torch

from bittrue.numerics.fake_quant import fake_quantize


def main():
    torch.set_num_threads(2)
    table = torch.tensor([0.02, -128, 127, -128.5, 127.5], requires_grad=True)
    scale, zero = torch.tensor([0.02], requires_grad=True), torch.zeros(1)
    candidates = {
        "ReLU": torch.relu,
        "bittrue": lambda x: fake_quantize(x, table)[0],
        "PyTorch's learnable kernel": lambda x: torch._fake_quantize_learnable_per_tensor_affine(
            x, scale, zero, -128, 127
        ),
    }
    print(f"| Elements | {' | '.join(list(candidates)[1:])} |\n|---|---|---|")
    for shape in ((16, 16, 56, 56), (16, 64, 56, 56)):
        x, grad = torch.randn(shape, requires_grad=True), torch.randn(shape)
        times = {name: [] for name in candidates}
        for _ in range(30):  # interleaved, so that drift in the machine's speed cancels
            for name, function in candidates.items():
                start = time.perf_counter()
                for _ in range(10):
                    x.grad = None
                    function(x).backward(grad)
                times[name].append(time.perf_counter() - start)
        relu, *others = (statistics.median(values) for values in times.values())
        print(f"| {x.numel():,} | {' | '.join(f'{other / relu:.2f}' for other in others)} |")


if __name__ == "__main__":
    main()
