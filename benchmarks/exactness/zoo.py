"""Unmodified architectures with random weights, and a function that makes a batch for each."""

import timm
import torch
import torchvision
import transformers as hf
from torch import nn

LENGTH = {"input_ids": {1: torch.export.Dim.AUTO}, "attention_mask": {1: torch.export.Dim.AUTO}}
TEXT = {"vocab_size": 1000, "num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2}


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()

        def block(inputs, outputs):
            layers = [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
            return nn.Sequential(*layers, nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU())

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(w, w // 2, 2, 2) for w in widths[:0:-1])
        self.up = nn.ModuleList(block(w, w // 2) for w in widths[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class BackboneAndHeads(nn.Module):
    """A torchvision detector without its resizing and its non-maximum suppression."""

    def __init__(self, name):
        super().__init__()
        detector = torchvision.models.get_model(name, weights_backbone=None, num_classes=5)
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x):
        return self.head(list(self.backbone(x).values()))


def noise(*shape, key=None):
    return lambda: {key: torch.randn(2, *shape)} if key else (torch.randn(2, *shape),)


def tokens(decoder=False):
    def batch():
        mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
        inputs = {"input_ids": torch.randint(3, 1000, (2, 12)), "attention_mask": mask}
        return inputs | ({"decoder_input_ids": torch.randint(3, 1000, (2, 5))} if decoder else {})

    return batch


def vision(name, side=64, **options):
    return lambda: torchvision.models.get_model(name, **options), noise(3, side, side), None


def from_timm(name, side=64, **options):
    return lambda: timm.create_model(name, **options), noise(3, side, side), None


def from_hf(name, batch, dynamic_shapes=None, **config):
    def build():
        kind = getattr(hf, name)
        return kind(kind.config_class(**config))

    return build, batch, dynamic_shapes


def _whisper_batch():
    return {
        "input_features": torch.randn(2, 80, 100),
        "decoder_input_ids": torch.randint(99, (2, 5)),
    }


PIXELS = noise(3, 64, 64, key="pixel_values")
ZOO = {
    "resnet18": vision("resnet18"),
    "resnext50_32x4d": vision("resnext50_32x4d"),
    "mobilenet_v2": vision("mobilenet_v2"),
    "mobilenet_v3_small": vision("mobilenet_v3_small"),
    "efficientnet_b0": vision("efficientnet_b0"),
    "shufflenet_v2_x0_5": vision("shufflenet_v2_x0_5"),
    "densenet121": vision("densenet121"),
    "squeezenet1_1": vision("squeezenet1_1"),
    "googlenet": vision("googlenet", 96, init_weights=False),
    "regnet_y_400mf": vision("regnet_y_400mf"),
    "mnasnet0_5": vision("mnasnet0_5"),
    "convnext_tiny": vision("convnext_tiny"),
    "swin_t": vision("swin_t"),
    "lraspp_mobilenet_v3_large": vision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "deeplabv3_mobilenet_v3_large": vision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "r2plus1d_18": (torchvision.models.video.r2plus1d_18, noise(3, 4, 32, 32), None),
    "unet": (UNet, noise(3, 64, 64), None),
    "ssdlite320": (
        lambda: BackboneAndHeads("ssdlite320_mobilenet_v3_large"),
        noise(3, 96, 96),
        None,
    ),
    "retinanet": (lambda: BackboneAndHeads("retinanet_resnet50_fpn"), noise(3, 64, 64), None),
    "ghostnet_050": from_timm("ghostnet_050"),
    "tf_efficientnet_lite0": from_timm("tf_efficientnet_lite0"),
    "mobilenetv4_conv_small": from_timm("mobilenetv4_conv_small"),
    "repvgg_a0": from_timm("repvgg_a0"),
    "cs3darknet_focus_s": from_timm("cs3darknet_focus_s"),
    "resnest14d": from_timm("resnest14d"),
    "nf_regnet_b0": from_timm("nf_regnet_b0"),
    "mobilevit_xxs": from_timm("mobilevit_xxs"),
    "deit_tiny_patch16_224": from_timm("deit_tiny_patch16_224", img_size=64),
    "mixer_s32_224": from_timm("mixer_s32_224", img_size=64),
    "bert": from_hf("BertForMaskedLM", tokens(), LENGTH, **TEXT, intermediate_size=256),
    "distilbert": from_hf("DistilBertForSequenceClassification", tokens(), LENGTH, **TEXT),
    "roberta": from_hf("RobertaForTokenClassification", tokens(), LENGTH, **TEXT),
    "gpt2": from_hf("GPT2LMHeadModel", tokens(), LENGTH, **TEXT),
    "llama": from_hf("LlamaForCausalLM", tokens(), LENGTH, **TEXT, intermediate_size=256),
    "t5": from_hf("T5ForConditionalGeneration", tokens(True), **TEXT, d_ff=256),
    "vit": from_hf("ViTForImageClassification", PIXELS, **TEXT, image_size=64),
    "segformer": from_hf("SegformerForSemanticSegmentation", PIXELS),
    "wav2vec2": from_hf(
        "Wav2Vec2ForCTC", noise(4000, key="input_values"), **TEXT, layerdrop=0.0, mask_time_prob=0.0
    ),
    "whisper": from_hf(
        "WhisperForConditionalGeneration",
        _whisper_batch,
        encoder_layers=2,
        decoder_layers=2,
        d_model=96,
        max_source_positions=50,
    ),
}
