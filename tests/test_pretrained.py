"""Two rows of the scorecard, with real weights and the default settings, on made-up data."""

import pytest
import timm
import torch
import torchvision.transforms.v2 as T
import transformers as hf
from sklearn.datasets import load_sample_images
from support import pretrained, run_file, sqnr
from transformer_cases import LENGTH

import bittrue as bt

pytestmark = pytest.mark.slow


@torch.no_grad()
def test_mobilenet_v3_keeps_its_answers(tmp_path):
    model = pretrained(timm.create_model, "mobilenetv3_small_100.lamb_in1k", pretrained=True).eval()
    normalize = T.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    crop = T.Compose([T.RandomResizedCrop(224), T.ColorJitter(0.3, 0.3, 0.3, 0.5), normalize])
    photographs = [torch.tensor(x).permute(2, 0, 1) / 255 for x in load_sample_images().images]
    *data, x = torch.stack([crop(photographs[i % 2]) for i in range(128)]).split(32)
    qmodel = bt.quantize(model, data)
    (y,) = run_file(bt.export(qmodel, tmp_path / "m.onnx"), x)
    assert sqnr(model(x), y) > 14 and qmodel.quality.good and torch.equal(y, qmodel(x))


@torch.no_grad()
def test_a_reranker_that_was_calibrated_on_single_sentences_scores_pairs(tmp_path):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = pretrained(hf.AutoModelForSequenceClassification.from_pretrained, name).eval()
    tokenizer, things = (
        hf.AutoTokenizer.from_pretrained(name),
        ["bread", "a violin", "glass", "ink"],
    )
    questions = [f"How is {thing} made?" for thing in things]
    answers = [
        f"To make {thing}, a craftsman works for hours with simple tools." for thing in things
    ]
    single = dict(tokenizer(questions + answers, padding=True, return_tensors="pt"))
    pairs = dict(tokenizer(questions * 4, sorted(answers * 4), padding=True, return_tensors="pt"))
    shapes = dict.fromkeys(single, LENGTH["input_ids"])
    qmodel = bt.quantize(model, [single], dynamic_shapes=shapes)
    expected = model(**pairs).logits
    assert expected.max() > 5 and (qmodel(**pairs).logits - expected).abs().mean() < 0.15
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), [pairs]).exact
