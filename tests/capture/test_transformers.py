import pytest
import torch
import transformers
from support import Lambda, calibrated, is_near, run_file, sqnr, verified
from torch import nn

import bittrue as bt

LENGTH = {"input_ids": {1: torch.export.Dim.AUTO}, "attention_mask": {1: torch.export.Dim.AUTO}}


def sentences(length):
    mask = (torch.arange(length) < torch.tensor([length, 3, length - 1, 2])[:, None]).long()
    ids = torch.randint(1, 100, (4, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": torch.tensor([0, 1, 1, 0])}


@pytest.mark.parametrize("attention", [pytest.param("eager", marks=pytest.mark.slow), "sdpa"])
def test_a_hugging_face_model_works_as_it_is(attention):
    config = transformers.DistilBertConfig(
        vocab_size=100, dim=32, n_layers=1, n_heads=2, hidden_dim=64, attn_implementation=attention
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    qmodel = bt.quantize(model, [sentences(n) for n in (9, 5, 12, 7) * 8], dynamic_shapes=LENGTH)
    batch = sentences(17)
    expected, actual = model(**batch), qmodel(**batch)
    assert type(actual) is type(expected) and qmodel.config.dim == 32
    assert sqnr(expected.logits, actual.logits) > 20
    assert actual.loss.item() == pytest.approx(expected.loss.item(), abs=0.01)
    result = verified(qmodel, [batch, sentences(4)])
    assert is_near(result, in_float=True) and "Gemm" not in result.float_ops
    qmodel.train()(**batch).loss.backward()
    assert all(p.grad.isfinite().all() for p in qmodel.parameters())


@pytest.mark.parametrize("how", ["add", "where", "masked_fill", "additive input"])
@pytest.mark.parametrize("fill", [-1e4, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.sweep
def test_masks_never_set_a_range(how, fill, tmp_path):
    def forward(m, x, mask):
        scores = m.query(x) @ m.key(x).transpose(1, 2) / 4
        if how == "add":
            scores = scores + torch.zeros_like(mask, dtype=x.dtype).masked_fill(~mask, fill)
        elif how == "additive input":
            scores = scores + mask
        else:
            scores = (
                torch.where(mask, scores, fill)
                if how == "where"
                else scores.masked_fill(~mask, fill)
            )
        weights = scores.softmax(-1)
        return weights, m.out(weights @ x)

    layers = {name: nn.Linear(16, 16) for name in ("query", "key", "out")}
    model, x = Lambda(forward, **layers), torch.randn(4, 6, 16) * 2
    keep = (torch.arange(6) < torch.tensor([6, 3, 2, 5])[:, None])[:, None]
    mask = torch.where(keep, 0.0, fill) if how == "additive input" else keep
    qmodel = calibrated(model, [(x, mask)], example_inputs=(x, mask))
    deployed = run_file(bt.export(qmodel, tmp_path / "m.onnx"), x, mask)
    for weights, y in (deployed, qmodel(x, mask), qmodel.train()(x, mask)):
        assert not (weights * ~keep).any()
        assert sqnr(model(x, mask)[0], weights) > 28 and sqnr(model(x, mask)[1], y) > 28


def test_an_outlier_channel_after_layer_norm_is_smoothed_away():
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    with torch.no_grad():
        model[0].weight[3] = 200
        model[0].bias[5] = 100
        model[1].weight[:, [3, 5]] /= 200
    data = [torch.randn(8, 10, 32) for _ in range(3)]
    assert sqnr(model(data[0]), calibrated(model, data)(data[0])) > 30
