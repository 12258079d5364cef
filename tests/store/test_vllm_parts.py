"""The parts of the vLLM plug-in that need no vLLM. `make test-vllm-quick` runs the rest."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import meshstore.sync as ts
from meshstore._tensors.dtensor.modes import WriteCounter
from meshstore.integrations.vllm.names import checkpoint_pairs

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.mark.parametrize("kind", ["mixtral", "gpt_neox", "llama"])
def test_a_published_model_has_its_checkpoints_names_and_stays_lazy(any_store, key, tmp_path, kind):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES))
    model.save_pretrained(tmp_path)
    ts.Publisher(key, store_name=any_store).publish(model, 1)
    with ts.weights(key, store_name=any_store) as weights:
        halves = {name: tensor.chunk(2)[1].clone() for name, tensor in checkpoint_pairs(weights)}
    saved = load_file(tmp_path / "model.safetensors")
    assert_close(
        halves, {name: tensor.chunk(2)[1] for name, tensor in saved.items()}, atol=0, rtol=0
    )
    assert weights.read_bytes == sum(tensor.nbytes for tensor in halves.values())


def test_a_dry_run_shows_what_is_cut_and_what_is_unfilled(any_store, key):
    state = {"wide": torch.ones(4, 7), "experts": torch.ones(3, 2, 2), "spare": torch.ones(1)}
    ts.put_state_dict(state, key, store_name=any_store)
    linear, experts = torch.empty(3, 4, device="meta"), torch.empty(3, 4, 2, device="meta")
    with ts.weights(key, store_name=any_store) as weights:
        tensors = dict(weights)
        with WriteCounter() as writes, weights._measuring_reach() as reach:
            linear.copy_(tensors["wide"].T.contiguous()[3:6])
            experts[:, :2].copy_(tensors["experts"])
            experts[1, 2:].copy_(tensors["experts"][1])
    assert reach == {"wide": (4, 6), "experts": (3, 2, 2)} and weights.read_bytes == 0
    assert writes.count(linear) == 12 and writes.count_by_row(experts) == [4, 8, 4]
