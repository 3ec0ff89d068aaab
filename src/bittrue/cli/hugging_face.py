"""An `hf:` model, with its own way to prepare text, images or speech. No remote code is run."""

from typing import Any

from PIL import Image

from bittrue.cli.images import Preprocessing


def load(
    transformers: Any, name: str, pretrained: bool
) -> tuple[Any, Preprocessing, Any, list[list[str]], Any]:
    """The model, how to prepare images, a tokenizer, its class names, and a feature extractor."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    if pretrained:
        model = kind.from_pretrained(name, config=config, trust_remote_code=False).float()
    else:
        model = getattr(kind, "from_config", kind)(config)
    classes = [[label, *label.split(", ")] for _, label in sorted(config.id2label.items())]
    if model.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return model, Preprocessing(), tokenizer, classes, None
    if model.main_input_name in ("input_values", "input_features"):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        return model, Preprocessing(), None, classes, extractor
    if model.main_input_name != "pixel_values":
        return model, Preprocessing(), None, classes, None
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return (
        model,
        preprocessing_of(processor.to_dict(), getattr(config, "num_channels", 3)),
        None,
        classes,
        None,
    )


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
    )
