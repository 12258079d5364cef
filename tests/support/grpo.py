"""A tiny GRPO run, for the tests of `WeightSyncMixin` with a fake vLLM and with a real one."""

import copy

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from meshstore.integrations.trl import WeightSyncMixin


class Trainer(WeightSyncMixin, GRPOTrainer):
    pass


def save_tiny_model(folder):
    words = ["<pad>", "<eos>", *map(str, range(62))]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "llama", num_attention_heads=2, tie_word_embeddings=True, eos_token_id=1, **sizes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def large_tokens(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


def trainer_for(model, url, output, lora=False, kind=Trainer, **options):
    settings = {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": url,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 4,
        "max_steps": 3,
        "learning_rate": 1e-3,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    prompts = Dataset.from_dict({"prompt": [f"{number} {number + 1}" for number in range(16)]})
    return kind(
        model=str(model),
        reward_funcs=large_tokens,
        args=GRPOConfig(str(output), **settings | options),
        train_dataset=prompts,
        peft_config=LoraConfig(target_modules=["q_proj", "down_proj"]) if lora else None,
    )


def merged_weights(trainer):
    """What the server should hold, by PEFT's own merge of a copy."""
    model = copy.deepcopy(trainer.model)
    return (model.merge_and_unload() if hasattr(model, "peft_config") else model).state_dict()


def is_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)
