"""Syncing only a LoRA adapter, and exporting it in a form that PEFT loads."""

import re
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import meshstore.sync as ts
from support.oracle import as_rank, make_mesh

pytestmark = pytest.mark.default_settings

PROMPT = torch.arange(1, 9).unsqueeze(0)
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}


def base_model():
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SIZES, num_attention_heads=2))


def with_adapter(seed):
    targets = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}
    model = get_peft_model(base_model(), LoraConfig(r=4, **targets))
    torch.manual_seed(seed)
    for parameter in adapter_of(model).values():
        torch.nn.init.normal_(parameter)
    return model


def adapter_of(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def test_only_the_adapter_moves_and_peft_loads_its_export(any_store, key, tmp_path):
    generator, follower = with_adapter(0), ts.Follower(key, store_name=any_store)
    for step in (1, 2):
        for rank in range(2):
            with as_rank(rank, 2):
                trainer = fully_shard(with_adapter(step), mesh=make_mesh((2,)))
                ts.put_state_dict(adapter_of(trainer), key, any_store)
        expected = with_adapter(step)(PROMPT).logits
        assert not torch.equal(generator(PROMPT).logits, expected)
        with warnings.catch_warnings(action="error", category=ts.MismatchWarning):
            assert follower.update(generator, strict=False) == step
        assert torch.equal(generator(PROMPT).logits, expected)
    stat = ts.stat(key, store_name=any_store)
    assert stat.nbytes == sum(each.nbytes for each in adapter_of(generator).values())

    with ts.weights(key, store_name=any_store) as weights:
        tensors = {re.sub(r"\.(modules_to_save\.)?default\b", "", n): t.clone() for n, t in weights}
    generator.peft_config["default"].save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert torch.equal(PeftModel.from_pretrained(base_model(), tmp_path)(PROMPT).logits, expected)
