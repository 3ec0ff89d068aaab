"""Optimum's tokens and logits against those of `qmodel.generate`.

python benchmarks/language_client.py OUT

OUT is that of language_accuracy.py. Optimum needs an older transformers, so run this in an
environment of its own, without bittrue: pip install "optimum-onnx[onnxruntime]".
"""

import sys
from pathlib import Path

import numpy as np
import torch
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

folder = Path(sys.argv[1])
expected = np.load(folder / "expected.npz")
tokens, logits = (torch.from_numpy(expected[key]) for key in ("tokens", "logits"))
model, new = ORTModelForCausalLM.from_pretrained(folder), logits.shape[1]
same_tokens = same_logits = 0
for row, wanted in zip(tokens, logits, strict=True):
    prompt = row[None, :-new]
    result = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=new,
        max_new_tokens=new,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    same_tokens += torch.equal(result.sequences[0], row)
    same_logits += int((torch.cat(result.logits) == wanted).sum())
print(
    f"{same_tokens} of {len(tokens)} texts and {same_logits:,} of {logits.numel():,} logits equal"
)
print(repr(AutoTokenizer.from_pretrained(folder).decode(result.sequences[0])))
sys.exit(same_logits != logits.numel())
