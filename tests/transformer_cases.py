"""Small transformers, with their parts spelled in the ways that people spell them."""

import math

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

LENGTH = {"input_ids": {1: torch.export.Dim.AUTO}, "attention_mask": {1: torch.export.Dim.AUTO}}
SIZES = {
    "vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4,
    "intermediate_size": 64, "max_position_embeddings": 640,
}  # fmt: skip


def tokens(length=9, rows=4):
    lengths = torch.tensor([length, 3, length - 1, 2] * rows)[:rows].clamp(min=1)
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(3, 99, (rows, length)) * mask, "attention_mask": mask}


def first(outputs):
    return outputs if torch.is_tensor(outputs) else outputs[0]


def sharpened(model):
    """Fresh weights attend to every token alike, which would hide a wrong softmax or mask."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2 and not any(word in name for word in ("embed", "wte", "wpe")):
            nn.init.normal_(parameter, std=0.18)
        elif "norm" in name.lower() or "ln_" in name:
            parameter.data += torch.randn_like(parameter) * 0.2
    return model.eval()


def _from(kind, **config):
    return lambda: sharpened(kind(kind.config_class(**SIZES | config)))


class Sentences(nn.Module):
    """The mean over a sentence's tokens, at unit length."""

    def __init__(self):
        super().__init__()
        self.bert = _from(hf.BertModel)()

    def forward(self, input_ids, attention_mask):
        states = self.bert(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask[..., None].expand(states.shape).float()
        return F.normalize((states * mask).sum(1) / mask.sum(1).clamp(min=1e-9))


class Block(nn.Module):
    """Written with PyTorch alone, so that stored states do not depend on another library."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(99, 16), nn.LayerNorm(16)
        self.q, self.k, self.v, self.up = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids)
        y = self.norm(x)
        parts = (f(y).unflatten(-1, (2, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(*parts, attention_mask[:, None, None].bool())
        return x + F.gelu(self.up(y.transpose(1, 2).flatten(2)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(99, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=True)

    def forward(self, input_ids, attention_mask):
        return self.layer(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)


class ByHand(nn.Module):
    """Every part is written out, and the mask is in the manner of the first BERT."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.up = nn.Embedding(99, 32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.gain, self.shift = (nn.Parameter(torch.rand(32) + 0.5) for _ in range(2))

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids)
        mean = x.mean(-1, keepdim=True)
        spread = (x - mean).pow(2).mean(-1, keepdim=True)
        x = self.gain * ((x - mean) / torch.sqrt(spread + 1e-5)) + self.shift
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        scores = torch.einsum("bhid,bhjd->bhij", q, k) / math.sqrt(8)
        scores = scores + (1.0 - attention_mask[:, None, None].float()) * -10000.0
        y = self.up(torch.einsum("bhij,bhjd->bihd", scores.softmax(-1), v).flatten(2))
        return x - y * 0.5 * (1 + torch.erf(y / math.sqrt(2)))


TEXT = {
    "bert": _from(hf.BertModel),
    "llama": _from(hf.LlamaForCausalLM, num_key_value_heads=2, use_cache=False),
    "by hand": lambda: ByHand().eval(),
    "gpt2": _from(hf.GPT2LMHeadModel, use_cache=False, attn_implementation="eager"),
    "sentences": lambda: Sentences().eval(),
    "pytorch": lambda: Encoder().eval(),
    "roberta": _from(hf.RobertaModel, attn_implementation="eager"),
    "t5": lambda: hf.T5EncoderModel(
        hf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    ).eval(),
}
