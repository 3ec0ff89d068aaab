from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support import Lambda, Net, images
from torch import nn
from transformer_cases import TEXT, tokens

import bittrue as bt
from bittrue.graph.float_run import FloatRun
from bittrue.ir.composites import SOFTMAX

LEAST = torch.finfo(torch.float32).min


def respelled(model, inputs, target):
    """The graph's operations, once it is shown to compute what the captured one does."""
    qmodel = bt.prepare(model.eval(), inputs, target=target)
    graph, given = (
        qmodel.simulation.graph,
        list(inputs.values() if "input_ids" in inputs else inputs),
    )
    new, old = (FloatRun(g, qmodel.model, given).run() for g in (graph, graph.captured))
    torch.testing.assert_close(new, old, rtol=1e-4, atol=1e-5)
    return graph


def counts(graph):
    return Counter(node.op for node in graph)


def test_parts_that_are_written_out_are_recognized():
    found = counts(respelled(TEXT["by hand"](), tokens(), "onnxruntime"))
    assert (found["layer_norm"], found["gelu"], found["matmul"], found[SOFTMAX]) == (1, 1, 2, 1)
    assert not found.keys() & {"mean", "sqrt", "erf", "einsum"}


LOOKALIKES = {
    "no gelu": lambda x: x * 0.5 * (1 + torch.erf(x)),
    "unbiased": lambda x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "another axis": lambda x: x * (x.pow(2).mean(1, True) + 1e-5).rsqrt(),
    "another tensor": lambda x: x * (x.relu().pow(2).mean(-1, True) + 1e-5).rsqrt(),
    "squared scores": lambda x: (x @ x.mT) * 0.5 + (x @ x.mT) / -3,
    "arithmetic": lambda x: (2 - x) / 4 - (-x).square().sum(1, keepdim=True) - 1,
    "two summed axes": lambda x: torch.einsum("bid,bid->b", x, x),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_part_keeps_its_function(name):
    model = Lambda(lambda m, x: LOOKALIKES[name](m.norm(x)), norm=nn.LayerNorm(8))
    found = counts(respelled(model, (torch.randn(3, 5, 8),), "qualcomm-htp"))
    assert found["layer_norm"] == 1 and not found.keys() & {"gelu", "rms_norm"}


MASKS = {
    "added": lambda m, s, keep: s + torch.where(keep, 0.0, LEAST),
    "filled": lambda m, s, keep: s.masked_fill(~keep, -torch.inf),
    "chosen": lambda m, s, keep: torch.where(keep, s, -1e9),
    "from numbers": lambda m, s, keep: s + (1 - keep.float()) * -1e4,
    "two": lambda m, s, keep: (s + m.causal).masked_fill(keep == 0, LEAST),
    "with a bias": lambda m, s, keep: s + (m.bias + torch.where(keep, 0.0, LEAST))[:, :5],
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.sweep
def test_no_grid_holds_a_mask(name):
    def forward(m, x, keep):
        return MASKS[name](m, m.q(x) @ x.mT, keep).softmax(-1) @ x

    model = Lambda(forward, q=nn.Linear(8, 8), bias=nn.Parameter(torch.randn(5, 5)))
    model.register_buffer("causal", torch.full((5, 5), -torch.inf).triu(1))
    inputs = torch.randn(3, 5, 8), (torch.arange(5) < torch.tensor([5, 1, 3])[:, None])[:, None]
    respelled(model, inputs, "litert")
    qmodel = bt.quantize(model, [inputs], example_inputs=inputs, target="litert", effort="fast")
    assert qmodel.quantizers.ranges.abs().max() <= 100
    assert not bt.inspect(model, inputs, target="litert").findings


def test_a_model_with_no_attention_and_no_norm_is_left_alone():
    model = nn.Sequential(Net(), Lambda(lambda m, x: F.softmax(x, 1)))
    assert not bt.prepare(model, images()[0]).simulation.graph.rewrites
