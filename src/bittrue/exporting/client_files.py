"""What a client needs beside a language model's file: its configuration and its tokenizer."""

import copy
import importlib
import json
from pathlib import Path
from typing import Any

import torch

from bittrue.errors import QuantizationError, first_line


def write_client_files(model: Any, tokenizer: Any, folder: Path) -> list[str]:
    """Without `tokenizer`, it is the one that came with the model. Returns warnings."""
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise QuantizationError(
            f"tokenizer is a {type(tokenizer).__name__}. Pass a Hugging Face tokenizer, or leave "
            "it out for the model's own."
        )
    config, settings = copy.deepcopy(model.config), copy.deepcopy(model.generation_config)
    config.use_cache = settings.use_cache = True
    config.dtype = torch.float32  # that of the logits
    config.to_json_file(folder / "config.json")
    settings.to_json_file(folder / "generation_config.json")
    if tokenizer is None and (name := model.name_or_path):
        try:
            tokenizer = _own_tokenizer(name)
        except Exception as error:  # each kind of tokenizer fails in a way of its own
            return [
                f"No tokenizer is written, since that of {name!r} is not on this machine "
                f"({first_line(error)}). Pass tokenizer= to export."
            ]
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        _for_older_readers(folder / "tokenizer_config.json")
    return []


def _for_older_readers(file: Path) -> None:
    """Optimum needs transformers 4, which fails on two of the spellings of transformers 5."""
    settings = json.loads(file.read_bytes())
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    file.write_text(json.dumps(settings, indent=2), "utf-8")


def _own_tokenizer(name: str) -> Any:
    loader = importlib.import_module("transformers").AutoTokenizer
    tokenizer = loader.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # it is made up if its files are missing
        raise FileNotFoundError("it has no vocabulary")
    return tokenizer
