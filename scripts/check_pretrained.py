"""Checks a pretrained language model's logits through the backend's fused graph, against fp32.

    check_pretrained.py [MODEL]

It downloads the model. With no GPU, set TRITON_INTERPRET=1, and expect a quarter of an hour.
"""

import re
import sys
from collections import Counter

import torch
from torch._inductor.utils import run_and_get_code
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "A kernel that is fast and wrong is of no use, so every candidate is checked first. "
# Few tokens get their norms folded in, and many their rotary embedding.
LENGTHS = (8, 66)
ALLOWANCE = 1.2  # a few tokens' rounding errors scatter by this much


@torch.no_grad()
def main(name=MODEL):
    where = "cuda" if torch.cuda.is_available() else "cpu"
    model, exact = (
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(where).eval()
        for dtype in (torch.bfloat16, torch.float32)
    )
    text = AutoTokenizer.from_pretrained(name)(8 * SENTENCE, return_tensors="pt").input_ids
    compiled = torch.compile(model, backend="tilewright", fullgraph=True, dynamic=False)
    for length in LENGTHS:
        words = text[:, :length].to(where)
        with tilewright.settings(mode="predict", backends="triton"):
            output, (code,) = run_and_get_code(compiled, words)
        fusions = Counter(re.findall(r"= torch\.ops\.tilewright\._fused.*kind='(\w+)'", code))
        truth = exact(words).logits
        ours, eager = (median_error(found.logits, truth) for found in (output, model(words)))
        line = f"{length} tokens, {dict(fusions)}: our error {ours:.4f}, eager's {eager:.4f}"
        print(line, flush=True)
        if not fusions or not ours <= ALLOWANCE * eager:
            sys.exit("the fused graph is missing, or further from fp32 than eager is")


def median_error(logits, truth):
    """The first token's is ten times the others' in any bf16 run, and would hide theirs."""
    return ((logits - truth).norm(dim=-1) / truth.norm(dim=-1)).median()


if __name__ == "__main__":
    main(*sys.argv[1:])
