"""Tiny models with an encoder and a decoder, whose random weights give varied text."""

import torch
import transformers as hf

WORDS = 48
_TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
_SIZES = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3, **_TOKENS}
for _side in ("encoder", "decoder"):
    _SIZES |= {f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 32}


def t5(**more):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes | _TOKENS | more))


def bart(**more):
    options = {"max_position_embeddings": 40, "forced_eos_token_id": None}
    return hf.BartForConditionalGeneration(hf.BartConfig(**_SIZES | options | more))


def marian():
    return hf.MarianMTModel(hf.MarianConfig(**_SIZES, max_position_embeddings=40))


def whisper(frames=20, **more):
    options = {"max_source_positions": frames, "max_target_positions": 40, "num_mel_bins": 8}
    options |= {"bos_token_id": 2, "suppress_tokens": None, "begin_suppress_tokens": None}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**_SIZES | options | more))


FAMILIES = {
    "t5": t5,
    "whisper": whisper,
    "bart": bart,
    "marian": marian,
    "gated t5": lambda: t5(feed_forward_proj="gated-gelu"),
    "long whisper": lambda: whisper(600),
}


def made(name):
    torch.manual_seed(0)
    return FAMILIES[name]().eval()


def batches(model, count=3, rows=3, length=7):
    """The encoder's inputs alone. Each batch of text has padding."""
    if model.main_input_name == "input_features":
        frames = 2 * model.config.max_source_positions
        return [{"input_features": torch.randn(rows, 8, frames)} for _ in range(count)]
    mask = (torch.arange(length) < length - torch.arange(rows).view(-1, 1)).long()
    texts = (torch.randint(3, WORDS, (rows, length)) * mask for _ in range(count))
    return [{"input_ids": text, "attention_mask": mask} for text in texts]
