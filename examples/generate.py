"""Answers prompts with a Hugging Face model: python generate.py MODEL PROMPT... [--compile]"""

import argparse

import torch
from transformers import AutoTokenizer

import tilewright

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a folder, or a name on the Hub")
parser.add_argument("prompts", nargs="+")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--new-tokens", type=int, default=32)
given = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(given.model)
model = tilewright.from_pretrained(given.model)
if given.compile:
    model.forward = torch.compile(model.forward, backend="tilewright")
tilewright.warm_up()

for prompt in given.prompts:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    words = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    answer = model.generate(words, max_new_tokens=given.new_tokens, do_sample=False)
    print(tokenizer.decode(answer[0, words.shape[1] :], skip_special_tokens=True))

print(tilewright.stats())
