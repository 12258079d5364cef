"""The plug-in in one engine inside this process, and on vLLM's classes for what needs a GPU.

The oracle is transformers for the engine, and vLLM's own loader on real tensors for the classes.
"""

import os

import pytest
import torch
from safetensors.torch import load_file
from serving import NEW_TOKENS, PROMPT, config_of, greedy, is_same, model_at, publish, store_in
from transformers import AutoConfig, AutoModelForCausalLM

import meshstore.sync as ts

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import LLM, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8_experts,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from meshstore.integrations.vllm import layers, rehearsal

pytestmark = pytest.mark.timeout(900)

OPTIONS = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quick")
    with store_in(folder):
        publish(0)
        config_of("tied").save_pretrained(folder / "model")
        yield LLM(
            str(folder / "model"),
            load_format="meshstore",
            model_loader_extra_config={"address": str(folder / "address"), "key": "policy"},
            weight_transfer_config={"backend": "meshstore"},
            dtype="float32",
            kv_cache_memory_bytes=256 << 20,
            **OPTIONS,
        )


@pytest.fixture
def worker(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def update(llm, state):
    ts.put_state_dict(state, "policy")
    llm.start_weight_update()
    llm.update_weights({"update_info": {"key": "policy"}})
    llm.finish_weight_update()


def generates_as(llm, model):
    llm.reset_prefix_cache()
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
    [output] = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)[0].outputs
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return is_same([(token, best[token].logprob) for token, best in pairs], greedy(model))


def with_own_head(model):
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 5)
    return model


def test_a_head_that_the_config_ties_is_used_once_it_differs(llm, worker):
    served = worker.get_model()
    assert generates_as(llm, model_at(0))
    update(llm, {name: tensor.clone() for name, tensor in model_at(1).state_dict().items()})
    assert generates_as(llm, model_at(1))
    assert served.lm_head.weight is served.model.embed_tokens.weight
    for model in with_own_head(model_at(2)), with_own_head(model_at(3)), model_at(4):
        update(llm, model.state_dict())
        assert generates_as(llm, model)
    update(llm, dict(model_at(5).named_parameters()))
    assert generates_as(llm, model_at(5))


def test_an_update_is_refused_while_experts_are_balanced(llm, worker, monkeypatch):
    update(llm, model_at(6).state_dict())
    with monkeypatch.context() as patched:
        patched.setattr(worker.parallel_config, "enable_eplb", True)  # only a GPU can start so
        with pytest.raises(ts.InvalidValueError, match=r"load balancing.*No weight was changed"):
            update(llm, model_at(7).state_dict())
    assert generates_as(llm, model_at(6))


def test_a_sleeping_engine_refuses_an_update_and_reloads_on_waking(llm, worker):
    llm.sleep(level=2)
    for parameter in worker.get_model().parameters():  # what that does on a GPU
        parameter.data.fill_(float("nan"))
    with pytest.raises(ts.InvalidValueError, match=r"asleep.*No weight was changed"):
        update(llm, model_at(8).state_dict())
    llm.wake_up(["weights"])
    llm.collective_rpc("reload_weights")
    llm.wake_up()
    assert generates_as(llm, model_at(8))


def test_a_reload_keeps_to_the_version_that_was_the_newest(llm):
    update(llm, model_at(12).state_dict())
    with ts.pin("policy"):
        ts.put_state_dict(model_at(13).state_dict(), "policy")
        llm.collective_rpc("reload_weights")
    assert generates_as(llm, model_at(12))


def test_a_reload_takes_the_newest_version_if_its_own_is_gone(llm):
    version = ts.put_state_dict(model_at(10).state_dict(), "policy")
    llm.start_weight_update()
    llm.update_weights({"update_info": {"key": "policy", "version": version}})
    llm.finish_weight_update()
    ts.put_state_dict(model_at(11).state_dict(), "policy")
    llm.collective_rpc("reload_weights")
    assert generates_as(llm, model_at(11))


def test_an_engine_is_not_ready_only_while_its_weights_are_mixed(llm, worker):
    if not hasattr(worker, "has_incomplete_weight_update"):
        pytest.skip("this release of vLLM does not report it")
    state, name = model_at(9).state_dict(), "model.layers.1.mlp.up_proj.weight"
    lacking = {other: state[other] for other in state if other != name}
    uncastable = state | {name: state[name].half().view(torch.bits16)}
    for wrong, is_mixed in (lacking, False), (uncastable, True), (lacking, True):
        with pytest.raises(ts.StoreError, match="a mix" if is_mixed else "No weight was changed"):
            update(llm, wrong)
        assert worker.has_incomplete_weight_update() == is_mixed
    update(llm, state)
    assert not worker.has_incomplete_weight_update() and generates_as(llm, model_at(9))


def test_the_secret_is_not_taken_as_an_option(llm):
    with pytest.raises(ts.InvalidValueError, match="path of an address file") as caught:
        llm.init_weight_transfer_engine({"init_info": {"address": ts.address()}})
    assert ts.address() not in str(caught.value)


# vLLM's model classes, with no engine of their own. They use the first one's process groups.


@pytest.fixture
def experts(llm, monkeypatch):
    """Let quantized experts be built as for a GPU. They load as there, but are not repacked."""
    monkeypatch.setattr(parallel_state, "_EP", parallel_state.get_tp_group())
    monkeypatch.setattr(mxfp4, "select_mxfp4_moe_backend", lambda _: (Mxfp4MoeBackend.MARLIN, None))
    monkeypatch.setattr(fp8_experts, "select_fp8_moe_backend", lambda **_: (None, None))
    for method in mxfp4.GptOssMxfp4MoEMethod, fp8_experts.CompressedTensorsW8A8Fp8MoEMethod:
        monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)
    monkeypatch.setattr(UnquantizedLinearMethod, "process_weights_after_loading", lambda *_: None)


class Built:
    """A model as vLLM builds it for a config, before any weight is loaded."""

    def __init__(self, config, folder, dtype="float32"):
        config.save_pretrained(folder / "config")
        self.config = EngineArgs(
            str(folder / "config"), dtype=dtype, **OPTIONS
        ).create_engine_config()
        self.model_config = self.config.model_config
        with set_current_vllm_config(self.config), set_default_torch_dtype(self.model_config.dtype):
            self.model = initialize_model(self.config)
        for parameter in self.model.parameters():
            if parameter.dtype in (torch.float32, torch.bfloat16) and parameter.dim() > 1:
                parameter.data.zero_()

    def load(self, key):
        with ts.weights(key) as weights, set_current_vllm_config(self.config):
            on_all_ranks = lambda work: [work()]  # noqa: E731
            rehearsal.rehearse(self.model, self.model_config, weights, on_all_ranks, False)
            layers.load(self.model, self.model_config, weights)
        return weights

    def reload(self, key):
        """Memory that is not cleared holds NaN or 255 here, so that it shows."""
        torch.use_deterministic_algorithms(True)
        try:
            with ts.weights(key) as weights, set_current_vllm_config(self.config):
                layers.reload(self.model, self.model_config, weights, torch.device("cpu"))
        finally:
            torch.use_deterministic_algorithms(False)

    def bytes(self):
        return {
            name: p.data.flatten().view(torch.uint8) for name, p in self.model.named_parameters()
        }


def assert_loads_as_vllm_does(built, reference, state):
    with set_current_vllm_config(reference.config), torch.no_grad():
        reference.model.load_weights(state.items())
    torch.testing.assert_close(built.bytes(), reference.bytes())


def test_a_cold_start_uses_a_head_that_differs(llm, tmp_path):
    model, built = with_own_head(model_at(0)), Built(config_of("tied"), tmp_path)
    ts.put_state_dict(model.state_dict(), "own head")
    built.load("own head")
    assert torch.equal(built.model.lm_head.weight, model.lm_head.weight)
    assert torch.equal(built.model.model.embed_tokens.weight, model.model.embed_tokens.weight)


SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}


def test_a_head_that_differs_is_refused_by_a_model_that_has_none(llm, tmp_path):
    config = AutoConfig.for_model("gemma2", architectures=["Gemma2ForCausalLM"], **SIZES)
    model, built = AutoModelForCausalLM.from_config(config), Built(config, tmp_path)
    ts.put_state_dict({name: t.clone() for name, t in model.state_dict().items()}, "gemma")
    built.load("gemma")
    ts.put_state_dict(with_own_head(model).state_dict(), "gemma")
    with pytest.raises(ts.InvalidValueError, match="differs from its embedding"):
        built.load("gemma")


@pytest.mark.parametrize("layer", ["mlp.up_proj", "mlp.down_proj", "self_attn.k_proj"])
def test_a_first_version_with_a_larger_tensor_is_refused(llm, tmp_path, layer):
    state, name = model_at(0).state_dict(), f"model.layers.1.{layer}.weight"
    dim = int(layer == "mlp.down_proj")
    state[name] = torch.cat([state[name], state[name].narrow(dim, 0, 1)], dim)
    ts.put_state_dict(state, "larger")
    with pytest.raises(ts.InvalidValueError, match=f"larger model.*{name}"):
        Built(config_of("tied"), tmp_path).load("larger")


def test_a_published_mixtral_loads_as_its_checkpoint_does(experts, tmp_path):
    config = AutoConfig.for_model("mixtral", architectures=["MixtralForCausalLM"], **SIZES)
    model, built = AutoModelForCausalLM.from_config(config), Built(config, tmp_path)
    ts.put_state_dict(model.state_dict(), "bare")
    with pytest.raises(ts.InvalidValueError, match=r"ts\.Publisher"):
        built.load("bare")
    ts.Publisher("mixtral").publish(model, 1)
    assert built.load("mixtral").read_bytes == sum(p.nbytes for p in model.parameters())
    model.save_pretrained(tmp_path)
    checkpoint = load_file(tmp_path / "model.safetensors")
    assert_loads_as_vllm_does(built, Built(config, tmp_path), checkpoint)


def test_mxfp4_gpt_oss_loads_into_padded_experts(experts, tmp_path):
    sizes = SIZES | {"hidden_size": 160, "intermediate_size": 96, "num_local_experts": 4}
    config = AutoConfig.for_model("gpt_oss", architectures=["GptOssForCausalLM"], **sizes)
    state = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    for name in [name for name in state if name.endswith("_proj")]:
        experts, columns, rows = state.pop(name).shape
        blocks = experts, rows, columns // 32
        state[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(120, 130, blocks, dtype=torch.uint8)
    config.quantization_config = {"quant_method": "mxfp4"}
    built = Built(config, tmp_path, "bfloat16")
    assert min(map(layers.unpadded_share, built.model.modules())) < 1
    ts.put_state_dict(state, "gpt-oss")
    built.load("gpt-oss")
    assert_loads_as_vllm_does(built, Built(config, tmp_path, "bfloat16"), state)
    state["model.layers.0.mlp.experts.down_proj_scales"] += 1
    ts.put_state_dict(state, "gpt-oss")
    built.reload("gpt-oss")
    assert_loads_as_vllm_does(built, Built(config, tmp_path, "bfloat16"), state)
    del state["model.layers.0.mlp.experts.down_proj_scales"]
    ts.put_state_dict(state, "gpt-oss")
    with pytest.raises(ts.InvalidValueError, match=r"w2_weight_scale.*unfilled"):
        built.load("gpt-oss")


def test_static_fp8_experts_from_compressed_tensors_load(experts, tmp_path):
    config = config_of("moe")
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for name in [name for name in state if ".experts." in name]:
        state[name] = state[name].to(torch.float8_e4m3fn)
        state[f"{name}_scale"] = torch.rand(1)
        state[name.replace("weight", "input_scale")] = torch.tensor([0.5])
    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": fp8, "input_activations": fp8}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    }
    built = Built(config, tmp_path, "bfloat16")
    ts.put_state_dict(state, "fp8")
    built.load("fp8")
    assert_loads_as_vllm_does(built, Built(config, tmp_path, "bfloat16"), state)
    for name in [name for name in state if "input_scale" in name]:
        state[name] = torch.tensor([0.25])
    ts.put_state_dict(state, "fp8")
    built.reload("fp8")
    assert_loads_as_vllm_does(built, Built(config, tmp_path, "bfloat16"), state)
    del state["model.layers.0.mlp.experts.2.down_proj.input_scale"]
    ts.put_state_dict(state, "fp8")
    with pytest.raises(ts.InvalidValueError, match=r"w2_input_scale.*unfilled"):
        built.load("fp8")
