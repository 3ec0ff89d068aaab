"""Models that end in code that depends on values, and methods beside `forward`."""

import copy
import warnings

import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from support import Lambda, calibrated, images, is_near
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import nms

import bittrue as bt


def decibels(expected, actual):
    return 20 * torch.log10(expected.norm() / (expected - actual).norm())


def quantized(model, data, **options):
    with pytest.warns(bt.QuantizationWarning, match="The model is cut") as caught:
        qmodel = bt.quantize(model, data, **options)
    assert any(qmodel.cut in str(each.message) for each in caught)
    return qmodel


class Finder(nn.Module):
    """Its own lines stand before, between and after its layers."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.score, self.box = nn.Conv2d(8, 1, 1), nn.Conv2d(8, 4, 1)

    def forward(self, x, targets=None):
        features = F.relu(self.norm(self.stem(x - 0.5)), inplace=True)
        scores = self.score(features).sigmoid_().view(len(x), -1)
        boxes = self.box(features).flatten(2).transpose(1, 2)
        if self.training:
            chosen = (
                each[: int(target.sum())] for each, target in zip(scores, targets, strict=True)
            )
            return sum(each.mean() for each in chosen) + boxes.square().mean()
        found = []
        for score, box in zip(scores, boxes, strict=True):
            if (keep := score > 0.3).any():
                box = torch.cat([box[:, :2], box[:, :2] + box[:, 2:].exp()], 1)[keep]
                kept = nms(box, score[keep], 0.5)
                found.append({"boxes": box[kept], "scores": score[keep][kept]})
        return {"found": found, "scores": scores}


def test_a_model_that_ends_in_nms_is_cut_before_it(tmp_path):
    model, data = Finder().eval(), images(8)
    qmodel, x = quantized(model, data), data[0]
    assert "test_detectors.py:" in qmodel.cut and len(qmodel.plan.layers) == 3
    result = qmodel(x)
    assert len(result["found"]) == 4 and 25 < decibels(model(x)["scores"], result["scores"]) < 80
    session = ort.InferenceSession(path := bt.export(qmodel, tmp_path / "m.onnx"))
    assert [y.name for y in session.get_outputs()] == ["score", "box"]
    scores = torch.from_numpy(session.run(["score"], {"x": x.numpy()})[0])
    assert torch.equal(scores.sigmoid().flatten(1), result["scores"])
    verified = bt.verify(qmodel, path, [x[:1], x])
    assert verified.exact and bt.analyze(qmodel, data).layers
    bt.save(qmodel, tmp_path / "q.safetensors")
    for twin in bt.load(tmp_path / "q.safetensors", Finder()), copy.deepcopy(qmodel):
        assert torch.equal(twin(x)["scores"], result["scores"])
    Finder().load_state_dict(qmodel.float_state_dict())


def test_it_trains_with_its_own_loss():
    model, data, targets = Finder(), images(8), [torch.ones(9)] * 4
    for x in data * 4:  # so that the running statistics, which calibration uses, are the batches'
        model(x, targets)
    qmodel = quantized(model.eval(), data, effort="fast").train()
    (loss := qmodel(data[0], targets)).backward()
    model.load_state_dict(qmodel.float_state_dict())  # the first steps move gamma and beta
    (expected := model.train()(data[0], targets)).backward()
    assert 0 < abs(loss / expected - 1) < 0.05
    assert decibels(model.box.weight.grad, qmodel.model.box.weight.grad) > 20
    assert qmodel.model.norm.num_batches_tracked == 33


def test_values_that_choose_between_layers_are_still_refused():
    parts = {name: nn.Conv2d(3, 3, 1) for name in "abc"}
    model = Lambda(lambda s, x: s.b(y) if (y := s.a(x)).sum() > 0 else s.c(y), **parts)
    with pytest.raises(bt.QuantizationError, match="branches on a tensor's values"):
        bt.prepare(model, images()[0])


def test_layers_after_the_cut_are_named():
    def forward(self, x):
        rows = self.first(x).flatten(2).transpose(1, 2).flatten(0, 1)
        return self.second(rows[rows[:, 0].detach().numpy().argsort()[:5].copy()])

    model = Lambda(forward, first=nn.Conv2d(3, 4, 1), second=nn.Linear(4, 2))
    with pytest.warns(bt.QuantizationWarning, match=r"'second\.weight' stay float"):
        assert calibrated(model)(images()[0]).shape == (5, 2)


def small(kind):
    layers = (
        nn.Conv2d(3, 16, 3, 4),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 2),
        nn.ReLU(),
    )
    (backbone := nn.Sequential(*layers)).out_channels = 32
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    options = {"min_size": 64, "max_size": 96, "anchor_generator": anchors, "score_thresh": 0.0}
    return kind(backbone, 3, **options)


DETECTORS = {
    "retinanet": lambda: small(detection.RetinaNet),
    "fcos": lambda: small(detection.FCOS),
    "ssdlite": lambda: detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=3
    ),
}


@pytest.mark.parametrize("name", DETECTORS)
@pytest.mark.slow
def test_torchvisions_detectors_work_unmodified(name, tmp_path):
    target = {"boxes": torch.tensor([[4.0, 6.0, 30.0, 28.0]]), "labels": torch.tensor([1])}
    sizes = [(48, 48), (40, 40)], [(64, 64)] * 3, [(50, 50), (32, 32)]
    data = [([torch.rand(3, *size) for size in batch], [target] * len(batch)) for batch in sizes]
    model = DETECTORS[name]()
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.momentum = 0.9
    expected = model(*data[1])
    qmodel = quantized(model.eval(), data, effort="fast")
    assert "'backbone', 'head' are quantized" in qmodel.cut
    wide = [torch.rand(3, 40, 60)]
    assert [set(each) for each in qmodel(wide)] == [{"boxes", "scores", "labels"}]
    path = bt.export(qmodel, tmp_path / "m.onnx")
    assert {"cls_logits", "bbox_regression"} <= {
        y.name for y in ort.InferenceSession(path).get_outputs()
    }
    result = bt.verify(qmodel, path, [data[0], data[1][0]])
    assert result.exact or (name == "fcos" and is_near(result, in_float=True))  # of its group norms
    (losses := qmodel.train()(*data[1]))
    assert losses.keys() == expected.keys()
    assert sum(losses.values()).item() == pytest.approx(sum(expected.values()).item(), rel=0.15)
    sum(losses.values()).backward()
    assert all(p.grad is not None for p in qmodel.model.parameters())


class Cached(nn.Module):
    """The habits of one-stage detectors: a loss in `forward`, and anchors kept by the shape."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.SiLU(), nn.Conv2d(8, 6, 1))
        self.shape, self.anchors = None, torch.empty(0)

    def forward(self, x):
        return self.loss(x) if isinstance(x, dict) else self.predict(x)

    def predict(self, x):
        y = self.body(x)
        if self.training:
            return y
        if self.shape != y.shape:
            self.anchors, self.shape = torch.arange(y.shape[2] * y.shape[3]) / 16, y.shape
        return y.view(y.shape[0], 6, -1) + self.anchors, {"maps": [y, y.relu()]}

    def loss(self, batch, predicted=None):
        if not hasattr(self, "criterion"):
            self.criterion = nn.MSELoss()
        y = self.forward(batch["img"]) if predicted is None else predicted
        return self.criterion(y[batch["cls"] > 0], torch.zeros(()).expand_as(y[batch["cls"] > 0]))

    def twice(self, batch):
        return self.loss(batch) + self.body(batch["img"]).sum()


def test_methods_that_call_forward_run_quantized():
    qmodel, x = calibrated(Cached().eval()).train(), images()[0]
    qmodel.configure_training(ranges="frozen")
    batch = {"img": x, "cls": torch.tensor([1, 0, 1, 1])}
    expected = qmodel(x)[[0, 2, 3]].square().mean()
    assert expected != qmodel.model.loss(batch)
    for loss in qmodel.loss(batch), qmodel(batch), qmodel.loss(batch, qmodel(x)):
        assert loss.requires_grad and torch.allclose(loss, expected, 1e-6, 0)
    with pytest.raises(bt.QuantizationError, match=r"twice\(\) uses 'body\.0\.weight' outside"):
        qmodel.twice(batch)
    with pytest.raises(AttributeError, match="does not call forward"):
        qmodel.predict(x)


@pytest.mark.parametrize("target,suffix", [("onnxruntime", "onnx"), ("litert", "tflite")])
def test_a_head_that_caches_by_shape_exports_at_any_batch(target, suffix, tmp_path):
    data = images()
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        qmodel = calibrated(Cached().eval(), data, target=target)
        path = bt.export(qmodel, tmp_path / f"m.{suffix}", batch_size=1, outputs=[0])
    result = bt.verify(qmodel, path, data)
    assert result.exact and result.values == 3 * 4 * 6 * 16


def test_outputs_are_kept_by_position_or_key(tmp_path):
    def forward(self, x):
        y = self.a(x)
        return {"main": y, "aux": [self.b(y), self.b(y).erf()], "last": y.relu()}

    qmodel, x = (
        calibrated(Lambda(forward, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 64, 3))),
        images()[0],
    )
    whole = bt.export(qmodel, tmp_path / "whole.onnx")
    path = bt.export(qmodel, tmp_path / "m.onnx", outputs=[-1, "main"], output_names=["z"])
    session, expected = ort.InferenceSession(path), qmodel(x)
    assert [y.name for y in session.get_outputs()] == ["z", "main"]
    actual = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert all(
        map(torch.equal, map(torch.from_numpy, actual), (expected["last"], expected["main"]))
    )
    assert bt.verify(qmodel, path, [x]).exact and path.stat().st_size < whole.stat().st_size - 2000
    assert len(ort.InferenceSession(bt.export(qmodel, path, outputs=["aux"])).get_outputs()) == 2
    for wrong, cause in (
        ([4], "position below 4"),
        (["mian"], "'main'"),
        ([], "none"),
        ([0, 0], "twice"),
    ):
        with pytest.raises(bt.QuantizationError, match=cause):
            bt.export(qmodel, path, outputs=wrong)
