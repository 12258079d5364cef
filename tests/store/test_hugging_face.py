"""Hugging Face folders in both directions, against `from_pretrained` and `save_pretrained`."""

import asyncio
import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import meshstore.sync as ts
from meshstore._state.exporting import export
from meshstore._state.unstored import fill_unstored
from meshstore_core.storage.local import LocalPath
from support.checkpoints import assert_identical, by_safetensors, command, flip_bit, in_name_order
from support.hugging_face import ARCHITECTURES, assert_same_logits, on_meta, opened, shard, tiny
from support.oracle import as_rank, make_mesh

pytestmark = pytest.mark.default_settings

__all__ = ["command"]  # a fixture


def put(model, key, store):
    ts.put_state_dict({"model": model, "step": 8}, key, store)


def export_with_config(model, config_from, key, store, folder):
    if config_from == "the user":
        model.config.save_pretrained(folder)
        ts.put_state_dict({"model": model.state_dict()}, key, store)
    else:
        put(model, key, store)
    ts.save(key, folder, entry="model", store_name=store)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_files(folder, expected):
    assert_identical(in_name_order(by_safetensors(folder)), in_name_order(by_safetensors(expected)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_from_the_hub_through_shards_and_back(any_store, key, tmp_path, architecture):
    model_class, hub = getattr(transformers, architecture), tmp_path / "hub"
    tiny(architecture).save_pretrained(hub)
    expected = opened(model_class, hub)
    for rank in range(2):
        with as_rank(rank, 2):
            model = shard(on_meta(model_class, hub), 2)
            if rank:
                model.to_empty(device="cpu")
            ts.load_pretrained(model, hub)
            # With the weights that are compared below, these decide the rank's logits.
            assert_identical(dict(model.named_buffers()), dict(expected.named_buffers()))
            put(model, key, any_store)
    ts.save(key, tmp_path / "export", entry="model", store_name=any_store)
    assert_same_logits(opened(model_class, tmp_path / "export"), expected)
    exported = by_safetensors(tmp_path / "export")
    for name, tensor in by_safetensors(hub).items():
        assert_identical(exported[name], tensor)


# Loading


@pytest.mark.parametrize("is_allocated", [False, True])
def test_a_model_from_the_meta_device_gives_the_hubs_logits(tmp_path, is_allocated):
    expected = tiny()
    expected.generation_config.eos_token_id = [2, 7]
    expected.save_pretrained(tmp_path)
    model = on_meta(type(expected), tmp_path)
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    if is_allocated:
        model.to_empty(device="cpu")
    random_state = torch.get_rng_state()
    ts.load_pretrained(model, tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same_logits(model, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.eos_token_id == [2, 7]


def test_buffers_are_computed_only_for_a_model_that_never_had_them(any_store, key):
    expected = tiny()
    put(expected, key, any_store)
    with torch.device("meta"):
        model = type(expected)(expected.config).eval()
    ts.get(key, model.to_empty(device="cpu"), entry="model", store_name=any_store)
    assert_same_logits(model, expected)
    for filled in model, expected:
        filled.model.rotary_emb.inv_freq = changed = torch.ones(4)
        fill_unstored(filled)
        assert changed.tolist() == [1] * 4


def test_a_model_that_was_cast_gets_its_buffers_in_float32(tmp_path):
    saved = tiny("Glm4MoeForCausalLM")
    saved.model.layers[1].mlp.gate.e_score_correction_bias.copy_(7 + torch.arange(16) / 200)
    saved.save_pretrained(tmp_path)
    model = on_meta(type(saved), tmp_path).to(torch.bfloat16)
    ts.load_pretrained(model, tmp_path)
    expected = opened(type(saved), tmp_path, dtype=torch.bfloat16)
    assert_identical(dict(model.named_buffers()), dict(expected.named_buffers()))


def test_tensor_parallel_ranks_get_their_columns_and_rows(tmp_path):
    expected = tiny("GPTNeoXForCausalLM")
    expected.save_pretrained(tmp_path)
    plan = {"mlp.dense_h_to_4h": ColwiseParallel(), "mlp.dense_4h_to_h": RowwiseParallel()}
    with as_rank(1, 2):
        model = on_meta(type(expected), tmp_path)
        parallelize_module(model.gpt_neox.layers[0], make_mesh((2,)), plan, src_data_rank=None)
        ts.load_pretrained(model, tmp_path)
        mlp, whole = model.gpt_neox.layers[0].mlp, expected.gpt_neox.layers[0].mlp
        assert torch.equal(mlp.dense_h_to_4h.weight.to_local(), whole.dense_h_to_4h.weight[12:])
        assert torch.equal(mlp.dense_4h_to_h.weight.to_local(), whole.dense_4h_to_h.weight[:, 12:])


def test_a_rank_reads_only_its_share(tmp_path, monkeypatch):
    # Reads are of whole pages, so an expert must be much larger than one.
    saved = tiny(
        "MixtralForCausalLM", num_local_experts=8, num_attention_heads=4, intermediate_size=8192
    )
    saved.save_pretrained(tmp_path)
    sizes, read_into = [], LocalPath.read_into

    def counted(*arguments):
        sizes.append(count := read_into(*arguments))
        return count

    monkeypatch.setattr(LocalPath, "read_into", counted)
    with as_rank(2, 4):
        ts.load_pretrained(shard(on_meta(type(saved), tmp_path), 4), tmp_path)
    share = sum(parameter.nbytes for parameter in saved.parameters()) / 4
    assert share <= sum(sizes) < 1.05 * share


def test_a_pipeline_stage_gets_its_own_layers(tmp_path):
    expected = tiny()
    expected.save_pretrained(tmp_path)
    stage = on_meta(type(expected), tmp_path)
    stage.model.embed_tokens = stage.model.layers[0] = None
    ts.load_pretrained(stage, tmp_path)
    for name, tensor in stage.state_dict().items():
        assert_identical(tensor, expected.state_dict()[name])
    del stage.model.layers[0]
    with pytest.raises(ts.MismatchError, match="built as layer 1, and has been numbered anew"):
        ts.load_pretrained(stage, tmp_path)


def test_a_head_of_its_own_is_not_tied_away(any_store, key, tmp_path):
    """As google/flan-t5-small: transformers ties every T5 that it builds from a config."""
    expected, hub = tiny("T5ForConditionalGeneration", tie_word_embeddings=False), tmp_path / "hub"
    expected.lm_head.weight = torch.nn.Parameter(torch.randn(40, 16))
    expected.save_pretrained(hub)
    model = on_meta(type(expected), hub)
    ts.load_pretrained(model, hub)
    assert_same_logits(model, expected)
    assert model.encoder.embed_tokens.weight is model.shared.weight
    put(model, key, any_store)
    ts.save(key, tmp_path / "export", entry="model", store_name=any_store)
    assert_same_logits(opened(type(expected), tmp_path / "export"), expected)
    assert config_of(tmp_path / "export")["tie_word_embeddings"] is False
    with as_rank(0, 2), pytest.raises(ts.StoreError, match="a parameter of its own before you"):
        ts.load_pretrained(shard(on_meta(type(expected), hub), 2), hub)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, r"model\.norm\.weight is missing"),
        ({"model.norm.weight": torch.ones(3)}, r"is \(3,\) and not \(16,\)"),
        ({"model.layers.1.block_sparse_moe.experts.4.w3.weight": None}, "experts"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(16)}, "bias has no place"),
    ],
)
def test_a_folder_that_does_not_fit_changes_nothing(tmp_path, change, message):
    saved = tiny("MixtralForCausalLM")
    saved.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | change
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    model = on_meta(type(saved), tmp_path)
    with pytest.raises(ts.MismatchError, match=message):
        ts.load_pretrained(model, tmp_path)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_buffer_that_nobody_computes_is_an_error(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = on_meta(transformers.LlamaForCausalLM, tmp_path)
    model.register_buffer("mask", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(ts.MismatchError, match="'mask'"):
        ts.load_pretrained(model, tmp_path)
    with pytest.raises(ts.InvalidTypeError, match="got a Linear"):
        ts.load_pretrained(torch.nn.Linear(1, 1), tmp_path)


# Exporting


@pytest.mark.parametrize("config_from", ["the model", "the user"])
def test_layers_that_share_an_mlp_are_all_written(any_store, key, tmp_path, config_from):
    model = tiny()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    export_with_config(model, config_from, key, any_store, tmp_path)
    assert_same_logits(opened(type(model), tmp_path), model)
    assert "lm_head.weight" not in by_safetensors(tmp_path)


@pytest.mark.parametrize("way", ["save", "export", "publish", "a copied config", "a hub folder"])
def test_a_cast_keeps_what_transformers_keeps_in_float32(any_store, key, tmp_path, command, way):
    model, hub, folder = tiny("Glm4MoeForCausalLM"), tmp_path / "hub", tmp_path / "export"
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(7 + torch.arange(16) / 200)
    model.save_pretrained(hub)
    expected = opened(type(model), hub, dtype=torch.bfloat16)
    expected.save_pretrained(tmp_path / "expected")
    put(model, key, any_store)
    if way == "save":
        ts.save(key, folder, entry="model", dtype=torch.bfloat16, store_name=any_store)
    elif way == "export":
        with ts.Checkpointer(tmp_path / "run", store_name=any_store) as checkpoints:
            checkpoints.save(1, {"model": model})
            checkpoints.export(folder, dtype=torch.bfloat16)
    elif way == "publish":
        ts.Publisher(key, dtype=torch.bfloat16, store_name=any_store).publish(model, 5)
        ts.save(key, folder, store_name=any_store)
    elif way == "a copied config":
        model.config.save_pretrained(folder)
        ts.put_state_dict(model.state_dict(), key, any_store)
        ts.save(key, folder, dtype=torch.bfloat16, store_name=any_store)
    else:
        assert command("convert", hub, folder, "--dtype", "bfloat16")[0] == 0
    assert config_of(folder) == config_of(tmp_path / "expected")
    assert_identical(opened(type(model), folder).state_dict(), expected.state_dict())
    if way not in ("publish", "a copied config"):  # those keep the model's own names
        assert_same_files(folder, tmp_path / "expected")


@pytest.mark.parametrize("config_from", ["the model", "the user"])
@pytest.mark.parametrize("is_equal", [False, True])
def test_the_config_ties_the_head_only_if_it_is_equal(
    any_store, key, tmp_path, config_from, is_equal
):
    model = tiny()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + (not is_equal))
    export_with_config(model, config_from, key, any_store, tmp_path)
    assert config_of(tmp_path)["tie_word_embeddings"] is is_equal
    assert_same_logits(opened(type(model), tmp_path), model)


def test_a_copied_config_must_describe_the_weights(any_store, key, tmp_path):
    model = tiny("MistralForCausalLM", architectures=["MistralForCausalLM"])
    model.config.save_pretrained(tmp_path)
    ts.put_state_dict(model.model.state_dict(), key, any_store)
    with pytest.raises(ts.CheckpointError, match=r"lm_head\.weight is missing"):
        ts.save(key, tmp_path, store_name=any_store)
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]

    model.config.num_labels = 2
    classifier = transformers.MistralForSequenceClassification(model.config).eval()
    ts.put_state_dict(classifier.state_dict(), key, any_store)
    ts.save(key, tmp_path, store_name=any_store)
    assert config_of(tmp_path)["architectures"] == ["MistralForSequenceClassification"]
    assert_same_logits(opened(type(classifier), tmp_path), classifier)


def test_an_export_with_other_names_is_not_taken_for_the_models_own(any_store, key, tmp_path):
    expected = tiny("GPTNeoXForCausalLM")
    put(expected, key, any_store)
    ts.save(key, tmp_path, entry="model", store_name=any_store)
    ts.load(tmp_path, key, store_name=any_store)
    model = on_meta(type(expected), tmp_path).to_empty(device="cpu")
    with pytest.raises(ts.InvalidValueError, match="load_pretrained"):
        ts.get_state_dict(key, model, store_name=any_store)
    ts.load_pretrained(model, tmp_path)
    assert_same_logits(model, expected)


def test_a_layout_that_transformers_might_misread_is_refused(any_store, key, tmp_path):
    """Its experts are transposed on disk under the same name."""
    model = tiny("Qwen3VLMoeForConditionalGeneration")
    model.config.save_pretrained(tmp_path)
    ts.Publisher(key, store_name=any_store).publish(model, 1)
    with pytest.raises(ts.CheckpointError, match="would misread this model"):
        ts.save(key, tmp_path, store_name=any_store)


def test_a_plain_save_opens_in_transformers_and_loads_back_as_it_was(any_store, key, tmp_path):
    model = tiny("MixtralForCausalLM")
    ts.Publisher(key, store_name=any_store).publish(model, 1)
    ts.save(key, tmp_path, store_name=any_store)
    assert_same_logits(opened(type(model), tmp_path), model)
    ts.load(tmp_path, key, store_name=any_store)
    assert_identical(ts.get_state_dict(key, store_name=any_store), model.state_dict())


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "Glm4MoeForCausalLM"])
def test_an_export_needs_no_transformers(any_store, key, tmp_path, monkeypatch, architecture):
    model = tiny(architecture)
    model.save_pretrained(tmp_path / "hub")
    put(model, key, any_store)
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            patch.setitem(sys.modules, name, None)
        ts.save(key, tmp_path / "export", entry="model", dtype="bfloat16", store_name=any_store)
    expected = opened(type(model), tmp_path / "hub", dtype=torch.bfloat16)
    assert_identical(opened(type(model), tmp_path / "export").state_dict(), expected.state_dict())


def test_damage_in_a_tensor_that_is_converted_fails_the_export(any_store, key, tmp_path):
    put(tiny("MixtralForCausalLM"), key, any_store)
    ts.save(key, tmp_path / "step", store_name=any_store)
    [file] = (tmp_path / "step").glob("*.safetensors")
    experts = load_file(file)["model.model.layers.0.mlp.experts.down_proj"]
    flip_bit(file, file.read_bytes().index(experts.numpy().tobytes()))
    with pytest.raises(ts.CheckpointError, match="is damaged"):
        asyncio.run(export(tmp_path / "step", tmp_path / "export"))
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("change", ["a layer less", "a renamed weight"])
def test_a_model_that_its_own_config_no_longer_describes(any_store, key, tmp_path, change):
    model = tiny()
    if change == "a layer less":
        del model.model.layers[1]
    else:  # as get_peft_model does to the model that it is given
        model.model.norm = torch.nn.Sequential(model.model.norm)
    put(model, key, any_store)
    with pytest.raises(ts.CheckpointError, match="would draw at random"):
        ts.save(key, tmp_path / "export", entry="model", store_name=any_store)
    assert not (tmp_path / "export").exists()


def test_a_model_that_was_built_without_its_pooler_is_exported(any_store, key, tmp_path):
    put(tiny("BertForMaskedLM").bert, key, any_store)
    ts.save(key, tmp_path, entry="model", store_name=any_store)
    opened(transformers.BertModel, tmp_path, add_pooling_layer=False)


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "LlavaForConditionalGeneration"])
def test_a_second_export_has_its_own_stop_tokens(any_store, key, tmp_path, architecture):
    def exported(model):
        put(model, key, any_store)
        ts.save(key, tmp_path, entry="model", store_name=any_store)
        return opened(type(model), tmp_path).generation_config.eos_token_id

    model = tiny(architecture)
    assert exported(model) == 2
    model.config.get_text_config().eos_token_id = model.generation_config.eos_token_id = 5
    assert exported(model) == 5
    model.generation_config.eos_token_id = [5, 7]
    assert exported(model) == [5, 7]
    assert exported(tiny(architecture)) == [5, 7]  # it has none but its config's, so the file stays
