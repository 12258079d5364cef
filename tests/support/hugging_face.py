"""Tiny random models of transformers, and ways to shard and compare them."""

import copy

import torch
import transformers
from torch.distributed.fsdp import fully_shard

from support.oracle import make_mesh

_SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = _DECODER | {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
_ROUTED = _EXPERTS | {"n_routed_experts": 16, "n_group": 1, "topk_group": 1}
_T5 = {"vocab_size": 40, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}
_BART = {"vocab_size": 40, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
for _side in "encoder", "decoder":
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}

ARCHITECTURES = {
    "LlamaForCausalLM": _DECODER | {"tie_word_embeddings": True},
    "MistralForCausalLM": _DECODER,
    "Qwen3ForCausalLM": _DECODER,
    "Gemma3ForCausalLM": _DECODER | {"layer_types": ["sliding_attention", "full_attention"]},
    "Phi3ForCausalLM": _DECODER,
    "GPT2LMHeadModel": _SIZES | {"n_positions": 16},
    "GPTNeoXForCausalLM": _SIZES,
    "GPTJForCausalLM": _SIZES | {"rotary_dim": 4, "n_positions": 16},
    "OPTForCausalLM": _SIZES | {"ffn_dim": 24, "max_position_embeddings": 16},
    "MambaForCausalLM": _SIZES | {"state_size": 4},
    "MixtralForCausalLM": _DECODER | {"num_local_experts": 11},
    "Qwen3MoeForCausalLM": _EXPERTS | {"num_experts": 4},
    "OlmoeForCausalLM": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2},
    "Glm4MoeForCausalLM": _ROUTED,
    "DeepseekV3ForCausalLM": _ROUTED | _LATENT | {"first_k_dense_replace": 1, "v_head_dim": 8},
    "GptOssForCausalLM": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "BertForMaskedLM": _SIZES | {"max_position_embeddings": 16},
    "NomicBertForMaskedLM": _SIZES | {"max_position_embeddings": 16, "head_dim": 8},
    "T5ForConditionalGeneration": _T5,
    "BartForConditionalGeneration": _BART | {"max_position_embeddings": 16},
    "MarianMTModel": _BART | {"max_position_embeddings": 16},
    "ViTForImageClassification": _VISION,
    "LlavaForConditionalGeneration": {
        "text_config": _DECODER | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model"},
    },
    "Qwen3VLMoeForConditionalGeneration": {  # its experts are transposed on disk
        "text_config": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 12},
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
        | {"out_hidden_size": 16, "num_position_embeddings": 4, "deepstack_visual_indexes": []},
    },
}


def tiny(architecture="LlamaForCausalLM", **settings):
    """Return a model in which no trained tensor is all zeros or all ones."""
    model_class = getattr(transformers, architecture)
    torch.manual_seed(0)
    config = model_class.config_class(**copy.deepcopy(ARCHITECTURES[architecture] | settings))
    model = model_class(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def on_meta(model_class, folder):
    with torch.device("meta"):
        return model_class(transformers.AutoConfig.from_pretrained(folder)).eval()


def shard(model, world_size):
    """Apply FSDP2 to each layer and to the whole."""
    mesh = make_mesh((world_size,))
    for module in list(model.modules()):
        if isinstance(module, transformers.GradientCheckpointingLayer):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@torch.no_grad()
def logits(model):
    tokens = torch.arange(3, 12).view(1, -1)
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-1, 1, 192).view(1, 3, 8, 8)).logits
    if model.config.is_encoder_decoder:
        return model(input_ids=tokens, decoder_input_ids=tokens).logits
    return model(input_ids=tokens).logits


def opened(model_class, folder, **options):
    """Return what `from_pretrained` loads, which must be all of the model and all of the folder."""
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), logits(expected), rtol=0, atol=1e-6)
