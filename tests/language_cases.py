"""Small causal language models, and a client for their files that uses no bittrue code."""

import numpy as np
import onnxruntime as ort
import torch
import transformers

WORDS = 99
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED, _WINDOW = {"num_key_value_heads": 2}, {"head_dim": 16, "sliding_window": 5}
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "gpt2": {},
    "mistral": _GROUPED | _WINDOW,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma2": _GROUPED | _WINDOW,
    "gemma3_text": _GROUPED | _WINDOW,
    "olmo2": _GROUPED,
    "phi": _GROUPED,
    "phi3": _GROUPED,
    "gpt_neox": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5, "num_layers": 2},
    "gptj": {"rotary_dim": 8},
    "gpt_bigcode": {},
    "falcon": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "bloom": {},
    "mpt": {"use_cache": True},
}
TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "max_position_embeddings": 32,
}


def language_model(family, attention=None, **sizes):
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, {}) | sizes)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def texts(count=6, rows=4, length=16):
    return [torch.randint(3, WORDS, (rows, length)) for _ in range(count)]


def greedy(model, prompts, count, mask=None, **options):
    """The whole texts, and the logits of each new token."""
    result = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts) if mask is None else mask,
        max_new_tokens=count,
        eos_token_id=None,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences, torch.stack(result.logits, 1)


def empty_cache(session, rows):
    types = {"tensor(int8)": np.int8, "tensor(int16)": np.int16, "tensor(float)": np.float32}
    kept = session.get_inputs()[3:]
    return [np.zeros((rows, x.shape[1], 0, x.shape[3]), types[x.type]) for x in kept]


def greedy_from_file(path, prompts, count, mask=None, options=None):
    session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names, past = [x.name for x in session.get_inputs()], empty_cache(session, len(prompts))
    text = new = prompts.numpy()
    mask, steps = np.ones_like(text) if mask is None else mask.numpy(), []
    for _ in range(count):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -new.shape[1] :]
        logits, *past = session.run(
            None, dict(zip(names, [new, mask, positions, *past], strict=True))
        )
        steps.append(logits[:, -1])
        new = steps[-1].argmax(1)[:, None]
        text, mask = np.hstack([text, new]), np.hstack([mask, np.ones_like(new)])
    return torch.from_numpy(text), torch.from_numpy(np.stack(steps, 1))
