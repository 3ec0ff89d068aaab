"""Building the model that the command line names."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import bittrue
from bittrue.cli import hugging_face, model_file, model_names
from bittrue.cli.images import Picture, Preprocessing, is_strip
from bittrue.cli.weights import load_weights, read_weights
from bittrue.errors import QuantizationError, first_line, suggest

Transform = tuple[Preprocessing, Callable[[Any], Tensor]]  # what it amounts to, and the function


@dataclass(frozen=True)
class Source:
    model: nn.Module
    preprocessing: Preprocessing
    tokenizer: Any = None
    classes: Sequence[Sequence[str]] = ()  # the spellings of each class
    extractor: Any = None  # a speech model's
    length: int | None = None  # of every text or recording, for a file that takes only one
    arrange: Callable[[Tensor], Any] = lambda images: images  # from float32 and NCHW
    takes_frames: bool = False
    batch_size: int | None = None  # the only one that it takes
    hub_name: str = ""  # an `hf:` model's name or folder
    transform: Transform | None = None

    def prepare(self, picture: Picture) -> Tensor:
        """By the model's own transform, unless a flag has changed what that does."""
        ours = self.preprocessing
        if self.transform and not self.takes_frames and ours.is_like(self.transform[0]):
            picture = ours.opened(picture)
            pixels = None if is_strip(picture) else self.transform[1](picture)
            if pixels is not None and pixels.shape[1:] == ours.size:  # a file takes one size
                return pixels
        return ours(picture)


def load_model(spec: str, weights: Path | None) -> Source:
    library, name = model_names.parse(spec)
    builders = {"timm": _from_timm, "torchvision": _from_torchvision, "hf": _from_hugging_face}
    if library in builders:
        try:
            source = builders[library](name, weights)
        except QuantizationError:
            raise
        except Exception as error:
            raise QuantizationError(
                f"{spec!r} cannot be loaded ({first_line(error)}). Check the name and the network, "
                "or give --weights."
            ) from error
    elif library in ("onnx", "tflite"):
        source = _imported(getattr(bittrue, f"from_{library}"), Path(spec), weights)
    else:
        own = _from_file(*spec.rsplit(":", 1))
        first = next((m for m in own.modules() if isinstance(m, nn.Conv2d)), None)
        source = Source(own, Preprocessing(first.in_channels if first else 3, guessed=True))
    if weights is not None:
        load_weights(source.model, weights)
    source.model.eval()
    return source


def _optional(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise QuantizationError(
            f"{package} cannot be imported ({error}). Run: pip install {package}"
        ) from None


def _from_hugging_face(name: str, weights: Path | None) -> Source:
    return Source(
        **hugging_face.load(_optional("transformers"), name, weights is None), hub_name=name
    )


def _imported(read: Callable[[Path], Any], file: Path, weights: Path | None) -> Source:
    if weights is not None:
        raise QuantizationError(f"{str(file)!r} holds its own weights. Leave out --weights.")
    model = read(file)
    tokenizer, length = None, None
    if model_file.reads_text(model) and (found := model_file.beside(file, "tokenizer_config.json")):
        tokenizer = model_file.tokenizer_of(_optional("transformers"), found.parent)
        shape = next(x.shape for x in model.inputs if x.name == "input_ids")
        length = shape[-1] if shape and isinstance(shape[-1], int) else None
    return Source(
        model,
        model_file.preprocessing(model, file),
        tokenizer,
        _imagenet_classes(1000),  # which count only if the model has as many
        length=length,
        arrange=partial(model_file.arranged, model),
        batch_size=model.fixed_batch,
    )


def _imagenet_classes(count: int) -> list[list[str]]:
    """Synset IDs and names, if timm is there to supply them."""
    if count != 1000 or importlib.util.find_spec("timm") is None:
        return []
    info = _optional("timm.data").ImageNetInfo()
    return [
        [synset, *info.label_name_to_description(synset, detailed=False).split(", ")]
        for synset in info.label_names()
    ]


def _with_own_head(build: Callable[..., nn.Module], weights: Path | None, usual: int = 0) -> Any:
    """Fine-tuned weights often have another number of classes than the architecture's default.

    A detector's head has several rows for each of its `usual` number of classes.
    """
    model = build()
    if weights is None:
        return model
    own, state = model.state_dict(), read_weights(weights, model)
    differing = [key for key in own if key in state and state[key].shape[:1] != own[key].shape[:1]]
    if not differing:
        return model
    rows, before = len(state[differing[-1]]), len(own[differing[-1]])
    return build(num_classes=rows * usual // before if usual else rows)


def _from_timm(name: str, weights: Path | None) -> Source:
    timm = _optional("timm")
    if ":" not in name and not timm.is_model(name):
        raise QuantizationError(
            f"timm has no model {name!r}. {suggest(name.split('.')[0], timm.list_models())}"
        )
    model = _with_own_head(partial(timm.create_model, name, pretrained=weights is None), weights)
    config = timm.data.resolve_model_data_config(model)
    channels, height, width = config["input_size"]
    keys = "crop_pct", "interpolation", "mean", "std"
    preprocessing = Preprocessing(channels, (height, width), *(config[key] for key in keys))
    preprocessing = replace(preprocessing, keeps_aspect=config.get("crop_mode") != "squash")
    classes = _imagenet_classes(getattr(model, "num_classes", 0))
    own = preprocessing, timm.data.create_transform(**config)
    return Source(model, preprocessing, classes=classes, transform=own)


def _from_torchvision(name: str, weights: Path | None) -> Source:
    models = _optional("torchvision").models
    if name not in models.list_models():
        raise QuantizationError(
            f"torchvision has no model {name!r}. {suggest(name, models.list_models())}"
        )
    default = models.get_model_weights(name).DEFAULT
    options = {"weights": None if weights else default}
    if "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters:
        options["weights_backbone"] = None
    names, recipe = default.meta.get("categories", []), default.transforms()
    model = _with_own_head(partial(models.get_model, name, **options), weights, len(names))
    if name in models.list_models(models.detection):  # it resizes and normalizes by itself
        size = model.transform.fixed_size or (model.transform.min_size[-1],) * 2
        preprocessing = Preprocessing(3, (size[1], size[0]), keeps_aspect=False)
        return Source(model, preprocessing, arrange=lambda images: (list(images),))
    side = getattr(recipe, "crop_size", recipe.resize_size)[0]
    share = side / recipe.resize_size[0]
    preprocessing = Preprocessing(
        3, (side, side), share, recipe.interpolation.value, recipe.mean, recipe.std
    )
    synsets = _imagenet_classes(len(names)) or [[] for _ in names]
    classes = [[name, *more] for name, more in zip(names, synsets, strict=True)]
    return Source(model, preprocessing, classes=classes, transform=(preprocessing, recipe))


def _from_file(file: str, factory: str) -> nn.Module:
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"bittrue_user_{path.stem}", path)
    assert spec and spec.loader
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` would, for its own imports
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        found = getattr(module, factory, None)
        model = found() if callable(found) and not isinstance(found, nn.Module) else found
    except Exception as error:
        raise QuantizationError(
            f"Running {file}:{factory} fails ({first_line(error)}). It must work with no arguments."
        ) from error
    if found is None:
        names = [name for name, value in vars(module).items() if callable(value)]
        raise QuantizationError(f"{file!r} defines no {factory!r}. {suggest(factory, names)}")
    if not isinstance(model, nn.Module):
        raise QuantizationError(
            f"{file}:{factory} gives a {type(model).__name__}. Return a torch.nn.Module."
        )
    return model
