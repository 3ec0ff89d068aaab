"""What a client needs beside a Hugging Face model's file: its configuration and its processors."""

import copy
import importlib
import json
from pathlib import Path
from typing import Any

import torch

from bittrue.capture.language import can_generate
from bittrue.errors import QuantizationError, WriteError, first_line

_LOADERS = {
    "input_ids": "AutoTokenizer",
    "pixel_values": "AutoImageProcessor",
    "input_values": "AutoFeatureExtractor",
    "input_features": "AutoFeatureExtractor",
}
_PARTS = "tokenizer", "feature_extractor", "image_processor"


def holds_float_model(folder: Path) -> bool:
    weights = "model*.safetensors", "pytorch_model*.bin"
    return (folder / "config.json").exists() and any(any(folder.glob(each)) for each in weights)


def refuse_to_mix(folder: Path) -> None:
    """Even an equal config.json would then count as the export's, and go with it."""
    if holds_float_model(folder):
        raise WriteError(
            f"{str(folder)!r} holds a float model, whose config.json would be replaced. Export to "
            "a folder of its own."
        )


def write_client_files(model: Any, processor: Any, folder: Path) -> list[str]:
    """Without `processor`, they are those that came with the model. Returns warnings."""
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise QuantizationError(
            f"tokenizer is a {type(processor).__name__}. Pass a Hugging Face tokenizer or "
            "processor, or leave it out for the model's own."
        )
    _write_configuration(model, folder)
    # Only transformers 5 reads a processor that is saved whole.
    given = [part for name in _PARTS if (part := getattr(processor, name, None))]
    given, notes = given or [processor] * (processor is not None), list[str]()
    has_words = any(hasattr(part, "get_vocab") for part in given)
    wanted = [model.main_input_name] * (model.main_input_name in _LOADERS)
    wanted += ["input_ids"] * (can_generate(model) or type(model).__name__.endswith("ForCTC"))
    for kind in dict.fromkeys(wanted) if model.name_or_path else ():
        if has_words if kind == "input_ids" else len(given) > has_words:
            continue
        try:
            given.append(_own(_LOADERS[kind], model.name_or_path))
        except Exception as error:  # each kind fails in a way of its own
            notes.append(
                f"No {'tokenizer' if kind == 'input_ids' else 'preprocessor'} is written, since "
                f"that of {model.name_or_path!r} is not on this machine ({first_line(error)}). "
                "Pass tokenizer= to export."
            )
    for part in given:
        part.save_pretrained(folder)
    if (settings := folder / "tokenizer_config.json").exists():
        _for_older_readers(settings)
    return notes


def _write_configuration(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = torch.float32  # that of the outputs
    # Told nothing, transformers.js looks for a file of another name in a browser.
    setattr(config, "transformers.js_config", {"dtype": "fp32"})
    if can_generate(model):
        settings = copy.deepcopy(model.generation_config)
        config.use_cache = settings.use_cache = True
        settings.to_json_file(folder / "generation_config.json")
    config.to_json_file(folder / "config.json")


def _for_older_readers(file: Path) -> None:
    """Optimum needs transformers 4, which fails on two of the spellings of transformers 5."""
    settings = json.loads(file.read_bytes())
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    file.write_text(json.dumps(settings, indent=2), "utf-8")


def _own(loader: str, name: str) -> Any:
    kind = getattr(importlib.import_module("transformers"), loader)
    found = kind.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    # A tokenizer is made up if its files are missing.
    if hasattr(found, "get_vocab") and len(found) <= len(found.all_special_ids):
        raise FileNotFoundError("it has no vocabulary")
    return found
