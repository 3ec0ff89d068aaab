"""An `hf:` model, with its own way to prepare text, images or speech. No remote code is run."""

from typing import Any

from PIL import Image

from bittrue.capture.seq2seq import is_seq2seq
from bittrue.cli.images import Preprocessing


def load(transformers: Any, name: str, pretrained: bool) -> dict[str, Any]:
    """The fields of a `Source`."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if pretrained:
        model = kind.from_pretrained(name, config=config, trust_remote_code=False).float()
    else:
        model = getattr(kind, "from_config", kind)(config)
    if not is_seq2seq(model):
        without_cache(model)
    classes = [[label, *label.split(", ")] for _, label in sorted(config.id2label.items())]
    found, kind = (
        {"model": model, "preprocessing": Preprocessing(), "classes": classes},
        model.main_input_name,
    )
    if kind == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return found | {"tokenizer": tokenizer}
    if kind in ("input_values", "input_features"):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        return found | {"extractor": extractor}
    if kind != "pixel_values":
        return found
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    preprocessing = preprocessing_of(processor.to_dict(), getattr(config, "num_channels", 3))

    def transform(image: Image.Image) -> Any:
        return processor(image, return_tensors="pt")["pixel_values"][0].float()

    return found | {"preprocessing": preprocessing, "transform": (preprocessing, transform)}


def without_cache(model: Any) -> None:
    """So that a file does not return every layer's keys and values."""
    for config in (getattr(module, "config", None) for module in model.modules()):
        if hasattr(config, "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]


def preprocessing_of(settings: dict[str, Any], channels: int) -> Preprocessing:
    size = {key: value for key, value in dict(settings["size"]).items() if value}
    crop = settings.get("crop_size") if settings.get("do_center_crop") else None
    side = size.get("shortest_edge") or size["height"]
    result = (crop["height"], crop["width"]) if crop else (side, size.get("width", side))
    share = result[0] / side if crop else settings.get("crop_pct") or 1.0
    normalizes = settings.get("do_normalize", True)
    # The flags, and so `Preprocessing`, count pixels from 0 to 1.
    unit = (
        255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    )
    return Preprocessing(
        channels,
        result,
        share,
        Image.Resampling(int(settings.get("resample", 2))).name,
        [value / unit for value in (settings["image_mean"] if normalizes else [0.0])],
        [value / unit for value in (settings["image_std"] if normalizes else [1.0])],
        keeps_aspect="shortest_edge" in size,
        bgr=bool(settings.get("do_flip_channel_order")),
    )
