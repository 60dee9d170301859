"""Checks a pretrained language model's logits through the backend's fused graph, against fp32,
its answer to a question through `tilewright.decode`, and Whisper's logits through our convolutions.

    check_pretrained.py [LANGUAGE_MODEL]

It downloads the models. With no GPU, set TRITON_INTERPRET=1, and expect a quarter of an hour.
"""

import re
import sys
from collections import Counter

import torch
from torch._inductor.utils import run_and_get_code
from transformers import (
    AutoFeatureExtractor,
    AutoModelForCausalLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)

import tilewright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEECH_MODEL = "openai/whisper-tiny"
SENTENCE = "A kernel that is fast and wrong is of no use, so every candidate is checked first. "
QUESTION = "What is a GPU?"
# Few tokens get their norms folded in, and many their rotary embedding.
LENGTHS = (8, 66)
ALLOWANCE = 1.2  # a few tokens' rounding errors scatter by this much


@torch.no_grad()
def check_logits(name=MODEL):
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
        fusions = Counter(re.findall(r"= tilewright_sites.*'_fused'.*kind='(\w+)'", code))
        truth = exact(words).logits
        ours, eager = (median_error(found.logits, truth) for found in (output, model(words)))
        line = f"{length} tokens, {dict(fusions)}: our error {ours:.4f}, eager's {eager:.4f}"
        print(line, flush=True)
        if not fusions or not ours <= ALLOWANCE * eager:
            sys.exit("the fused graph is missing, or further from fp32 than eager is")


def check_answer(name=MODEL):
    """In fp32, so that no two words tie."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(where)
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    ).to(where)
    with tilewright.settings(backends=None if where == "cuda" else "torch", mode="predict"):
        ours = model.generate(**inputs, max_new_tokens=100, custom_generate=tilewright.decode)
    print(tokenizer.decode(ours[0, inputs.input_ids.shape[1] :]))
    was_ours = not any("generate" in line for line in tilewright.summary().left_alone)
    if not was_ours or not torch.equal(ours, model.generate(**inputs, max_new_tokens=100)):
        sys.exit("decode did not run, or its answer is not the plain model's")


@torch.no_grad()
def check_speech():
    """Run a rising tone in fp32, with only the convolutions converted."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    model = AutoModelForSpeechSeq2Seq.from_pretrained(SPEECH_MODEL, dtype=torch.float32).to(where)
    seconds = torch.arange(30 * 16_000) / 16_000
    inputs = AutoFeatureExtractor.from_pretrained(SPEECH_MODEL)(
        torch.sin(700 * seconds**2).numpy(), sampling_rate=16_000, return_tensors="pt"
    ).to(where)
    inputs["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id]]).to(where)
    truth, encoder = model(**inputs).logits, model.model.encoder
    tilewright.convert(torch.nn.ModuleList([encoder.conv1, encoder.conv2]))
    with tilewright.settings(mode="predict", backends="triton"):
        ours = model(**inputs).logits
    error = median_error(ours, truth)
    print(f"Whisper: our logits differ from eager's by {error:.1e} of their norm", flush=True)
    if type(encoder.conv2) is torch.nn.Conv1d or not error < 1e-4:
        sys.exit("the convolutions were not converted, or their result is not eager's")


def median_error(logits, truth):
    """The first token's is ten times the others' in any bf16 run, and would hide theirs."""
    return ((logits - truth).norm(dim=-1) / truth.norm(dim=-1)).median()


if __name__ == "__main__":
    check_speech()
    check_answer(*sys.argv[1:])
    check_logits(*sys.argv[1:])
