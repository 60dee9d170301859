"""Trains a small Llama with transformers' Trainer, under our backend: python trainer.py FOLDER"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import tilewright

# Without this, Dynamo gives up on every layer that is checkpointed.
torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False))
model.compile(backend="tilewright")

words = torch.arange(16)
data = [{"input_ids": words, "labels": words}] * 8
options = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 0.01}
arguments = TrainingArguments(sys.argv[1], gradient_checkpointing=True, logging_steps=1, **options)
trainer = Trainer(model=model, args=arguments, train_dataset=data)
trainer.train()

print(tilewright.summary())
