"""Hugging Face's `Trainer`, with checkpoints that do not stall it. Kill it, and run it again.

torchrun --standalone --nproc-per-node 2 examples/hf_trainer.py
"""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from meshstore.integrations.transformers import CheckpointMixin


class MyTrainer(CheckpointMixin, Trainer):
    pass


os.makedirs("out", exist_ok=True)
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (960, 16))]

args = TrainingArguments("out", max_steps=30, save_steps=10, save_total_limit=2, use_cpu=True)
trainer = MyTrainer(model, args, train_dataset=data)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
trained = LlamaForCausalLM.from_pretrained("out")

assert torch.equal(trained.lm_head.weight, model.lm_head.weight)
print(f"OK: out holds the model of step {trainer.state.global_step}")
trainer.end()
