"""A PEFT model's adapter and its merged weights, against what PEFT itself saves and merges."""

import copy
import json
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import meshstore.sync as ts
from meshstore._state.entries import model_entries
from meshstore._state.huggingface import kept_precise
from support.buckets import bucket, s3_server
from support.checkpoints import assert_identical, in_name_order
from support.forked import Script
from support.hugging_face import assert_same_logits, logits, opened, shard, tiny
from support.oracle import as_rank

__all__ = ["bucket", "s3_server"]  # fixtures

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ADAPTERS = {
    "LoRA": lambda: peft.LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["norm"]),
    "DoRA": lambda: peft.LoraConfig(target_modules=["up_proj"], use_dora=True),
    "LoRA on the embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "trainable tokens": lambda: peft.LoraConfig(trainable_token_indices=[3, 4]),
    "IA3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
}


def trained(config, base=None):
    model = peft.get_peft_model(base or tiny("MistralForCausalLM"), config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def assert_same_adapter(folder, expected):
    files = [load_file(each / "adapter_model.safetensors") for each in (folder, expected)]
    assert_identical(*map(in_name_order, files))
    ours, theirs = (
        json.loads((each / "adapter_config.json").read_text()) for each in (folder, expected)
    )
    if theirs.get("target_modules"):
        theirs["target_modules"].sort()
    assert ours == theirs


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_sharded_adapter_is_saved_as_peft_saves_it(any_store, key, tmp_path, kind):
    expected = trained(ADAPTERS[kind]())
    expected.save_pretrained(tmp_path / "peft")
    for rank in range(2):
        with as_rank(rank, 2):  # where a gather would give wrong values
            model = copy.deepcopy(expected)
            layers = model.get_base_model().model.layers
            layers[1] = checkpoint_wrapper(layers[1])
            shard(model, 2)
            ts.put_state_dict(model_entries(model, "adapter")[0], key, any_store)
            ts.put_state_dict({"model": model}, "whole", any_store)
    ts.save(key, tmp_path / "published", store_name=any_store)
    ts.save("whole", tmp_path / "export", entry="model", store_name=any_store)
    for name in "published", "export":
        assert_same_adapter(tmp_path / name, tmp_path / "peft")
    base = tiny("MistralForCausalLM")
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "published"), expected)


def test_the_buffers_of_a_saved_module_belong_to_the_adapter(any_store, key, tmp_path):
    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["1"])
    model = trained(config, nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    model.train()(torch.randn(8, 3))
    model.save_pretrained(tmp_path / "peft")
    ts.Publisher(key, peft="adapter", store_name=any_store).publish(model, 1)
    ts.save(key, tmp_path / "ours", store_name=any_store)
    assert_same_adapter(tmp_path / "ours", tmp_path / "peft")
    assert "base_model.model.1.running_mean" in ts.get_state_dict(key, store_name=any_store)


def test_a_learned_prompt_is_saved_as_peft_computes_it(any_store, key, tmp_path):
    model = trained(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    model.save_pretrained(tmp_path / "peft")
    ts.Publisher(key, peft="adapter", store_name=any_store).publish(model, 1)
    ts.save(key, tmp_path / "ours", store_name=any_store)
    assert_same_adapter(tmp_path / "ours", tmp_path / "peft")
    with pytest.raises(ts.InvalidValueError, match="cannot be merged"):
        model_entries(model, "merged")


def test_resized_embeddings_belong_to_the_adapter(any_store, key, tmp_path):
    tiny("MistralForCausalLM").save_pretrained(tmp_path / "base")
    base = opened(type(tiny("MistralForCausalLM")), tmp_path / "base")
    base.resize_token_embeddings(44, mean_resizing=False)
    model = trained(peft.LoraConfig(), base)
    model.save_pretrained(tmp_path / "peft")
    ts.Publisher(key, peft="adapter", store_name=any_store).publish(model, 1)
    ts.save(key, tmp_path / "ours", store_name=any_store)
    assert_same_adapter(tmp_path / "ours", tmp_path / "peft")


@pytest.mark.filterwarnings("error:.*and not 'adapter_model")
def test_an_adapter_in_a_bucket_has_its_usual_name(any_store, key, tmp_path, bucket, s3_server):
    model = trained(ADAPTERS["LoRA"]())
    model.save_pretrained(tmp_path / "peft")
    ts.Publisher(key, peft="adapter", store_name=any_store).publish(model, 1)
    for _ in range(2):
        ts.save(key, f"{bucket}/lora", store_name=any_store)
    for name in "adapter_model.safetensors", "adapter_config.json":
        s3_server.client.download_file(bucket[5:], f"lora/{name}", str(tmp_path / name))
    assert_same_adapter(tmp_path, tmp_path / "peft")
    ts.load(f"{bucket}/lora", key, store_name=any_store)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_follower_takes_an_adapter(any_store, key, kind):
    model = trained(ADAPTERS[kind]())
    generator = peft.get_peft_model(tiny("MistralForCausalLM"), ADAPTERS[kind]()).eval()
    ts.Publisher(key, peft="adapter", store_name=any_store).publish(model, 1)
    ts.Follower(key, store_name=any_store).update(generator)
    assert_same_logits(generator, model)


@pytest.mark.parametrize(
    ("config", "setting", "published", "own"),
    [
        (peft.LoraConfig, "lora_alpha", 16, 8),
        (peft.LoraConfig, "trainable_token_indices", [1, 2], [3, 4]),
        (partial(peft.FourierFTConfig, n_frequency=4), "random_loc_seed", 1, 2),
        (partial(peft.FourierFTConfig, n_frequency=4), "scaling", 100.0, 200.0),
        (partial(peft.LoraConfig, r=2), "init_lora_weights", "pissa", True),
        (partial(peft.OFTConfig, oft_block_size=4), "use_cayley_neumann", True, False),
    ],
)
def test_an_adapter_that_fits_but_means_otherwise_is_not_followed(
    any_store, key, config, setting, published, own
):
    model = trained(config(**{setting: published}))
    ts.Publisher(key, peft="adapter", store_name=any_store).publish(model, 1)
    with pytest.raises(ts.InvalidValueError, match=f"stored adapter has {setting}="):
        ts.Follower(key, store_name=any_store).update(trained(config(**{setting: own})))


@pytest.mark.parametrize("kind", ADAPTERS)
def test_merged_weights_are_the_trained_model(any_store, key, tmp_path, kind):
    model = trained(ADAPTERS[kind]())
    before = copy.deepcopy(model.state_dict())
    ts.Publisher(key, peft="merged", store_name=any_store).publish(model, 1)
    assert_identical(model.state_dict(), before)
    ts.save(key, tmp_path, store_name=any_store)
    expected = model.merge_and_unload()
    assert_identical(opened(type(expected), tmp_path).state_dict(), expected.state_dict())
    generator = tiny("MistralForCausalLM")
    ts.Follower(key, store_name=any_store).update(generator)
    assert_same_logits(generator, expected)


def test_a_merge_into_a_tied_head_leaves_the_embedding_alone(any_store, key, tmp_path):
    model = trained(peft.LoraConfig(target_modules=["lm_head"]), tiny())
    ts.Publisher(key, peft="merged", store_name=any_store).publish(model, 1)
    ts.save(key, tmp_path, store_name=any_store)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    torch.testing.assert_close(logits(opened(type(tiny()), tmp_path)), logits(model))


ON_TWO_RANKS = """
import copy, sys, peft, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
import meshstore.sync as ts
from meshstore._state.entries import model_entries
from support.hugging_face import logits, on_meta, shard, tiny

dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
hub = tiny("MixtralForCausalLM")
model = shard(on_meta(type(hub), sys.argv[3]), 2)
ts.load_pretrained(model, sys.argv[3])
torch.testing.assert_close(logits(model), logits(hub))

config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
model = peft.get_peft_model(tiny("MistralForCausalLM"), config).eval()
expected = copy.deepcopy(model).merge_and_unload().state_dict()
fully_shard(model.get_base_model().lm_head)
before = logits(shard(model, 2))
merged, _ = model_entries(model, "merged")
torch.testing.assert_close({n: t.full_tensor() for n, t in merged.items()}, dict(expected))
assert torch.equal(logits(model), before)
dist.destroy_process_group()
"""


def test_real_ranks_load_a_model_and_merge_an_adapter_under_fsdp2(tmp_path):
    tiny("MixtralForCausalLM").save_pretrained(tmp_path / "hub")
    (tmp_path / "merge.py").write_text(ON_TWO_RANKS)
    ranks = [
        Script(
            tmp_path / "merge.py",
            f"file://{tmp_path}/group",
            rank,
            tmp_path / "hub",
            log=tmp_path / f"{rank}.log",
        )
        for rank in range(2)
    ]
    for rank in ranks:
        assert rank.wait() == 0, rank.output


def test_a_cast_leaves_alone_what_is_float32_on_purpose():
    router = nn.Linear(2, 2)
    router.register_buffer("load", torch.zeros(2))
    assert kept_precise(router, router.state_dict(), torch.bfloat16) == {"load"}
    model = tiny("Glm4MoeForCausalLM")
    kept = kept_precise(model, model.state_dict(), torch.bfloat16)
    assert kept == {
        f"model.layers.1.mlp.gate.{name}" for name in ("weight", "e_score_correction_bias")
    }
    with pytest.raises(ts.InvalidValueError, match="has no adapter"):
        model_entries(router, "merged")


def test_resized_embeddings_that_are_trained_whole_are_exported(any_store, key, tmp_path):
    def resized():
        base = opened(type(tiny()), tmp_path / "base")
        base.resize_token_embeddings(44, mean_resizing=False)
        return base

    tiny().save_pretrained(tmp_path / "base")
    config = partial(peft.LoraConfig, modules_to_save=["embed_tokens", "lm_head"])
    model = trained(config(), resized())
    ts.put_state_dict({"model": model}, key, any_store)
    ts.save(key, tmp_path / "ours", entry="model", store_name=any_store)
    assert_same_logits(peft.PeftModel.from_pretrained(resized(), tmp_path / "ours"), model)
    ts.Publisher(f"{key}/adapter", peft="adapter", store_name=any_store).publish(model, 1)
    generator = trained(config(), resized())
    ts.Follower(f"{key}/adapter", store_name=any_store).update(generator)
    assert_same_logits(generator, model)


def test_an_adapter_is_not_followed_while_the_last_one_is_merged(any_store, key):
    model, generator = (trained(peft.LoraConfig(r=2)) for _ in range(2))
    ts.Publisher(key, peft="adapter", store_name=any_store).publish(model, 1)
    follower = ts.Follower(key, store_name=any_store)
    generator.merge_adapter()
    with pytest.raises(ts.InvalidValueError, match="unmerge_adapter"):
        follower.update(generator)
    generator.unmerge_adapter()
    follower.update(generator)
    torch.testing.assert_close(logits(generator), logits(model))
