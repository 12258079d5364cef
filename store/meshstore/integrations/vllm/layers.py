"""Runs a vLLM model's own `load_weights`, at a cold start and for an update.

An update must go through vLLM's layerwise reload, which takes each layer back to the checkpoint's
format, fills it, and repacks or quantizes it again.

A head that the config ties to the embedding is filled here, as vLLM's loaders would skip it. If the
trainer's head differs from its embedding, the head gets a weight of its own, and keeps it.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import reload as reloading
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.platforms import current_platform

from meshstore.sync._weights import Weights
from meshstore_core.errors import InvalidValueError

from .names import checkpoint_pairs

HEAD = "lm_head.weight"

# The embedding of each head that has ever been tied to one.
_embedding_of = WeakKeyDictionary[Module, Any]()


def load(model: Module, model_config: Any, weights: Weights) -> None:
    """Load weights into a model that has just been built."""
    run_loader(model, model_config, weights)
    # A layer that quantizes as it loads may still hold lazy tensors, which can be read only
    # inside the `ts.weights` block.
    if any(layerwise.get_layerwise_info(layer).loaded_weights for layer in model.modules()):
        layerwise.finalize_layerwise_processing(model, model_config)
    _fill_heads(model, weights)


def check_can_reload(model: Module) -> None:
    """Raise if vLLM cannot correctly update this model while it is running."""
    for layer in model.modules():
        if hasattr(layer, "validate_weight_reload"):
            layer.validate_weight_reload()  # type: ignore[operator]
    if current_platform.is_cpu() and _expert_layers(model):
        raise InvalidValueError(
            "vLLM's CPU backend does not repack experts after a reload, and would give wrong "
            "tokens. Start a new engine from the store instead"
        )


def reload(model: Module, model_config: Any, weights: Weights, device: torch.device) -> None:
    """Load weights into a running model. After a failure they are mixed until a reload succeeds."""
    heads = tied_heads(model)
    tied = [layer for head in heads.values() for layer in (head, _embedding_of[head])]
    # Later releases of vLLM have a direct mode, chosen at the start, that refills tensors in place.
    if hasattr(reloading, "start_reload") and reloading.direct.reloads_directly(model):
        reloading.start_reload(model)
        run_loader(model, model_config, weights)
        reloading.finish_reload(model, model_config, device)
    else:
        with _zeroed_padding(model):
            _reload_layerwise(model, model_config, weights, tied, device)
    _fill_heads(model, weights)
    for layer in tied:
        layer.quant_method.process_weights_after_loading(layer)
    torch.accelerator.synchronize()


def _reload_layerwise(
    model: Module, model_config: Any, weights: Weights, tied: list[Module], device: torch.device
) -> None:
    layerwise.initialize_layerwise_reload(model)
    try:
        # The reload would untie these, and either read them twice or leave the head as it was.
        # They keep the checkpoint's format, so they can be filled where they are.
        for layer in tied:
            _put_back(layer, model_config)
        give_memory_to_input_scales(model, device)
        run_loader(model, model_config, weights)
        layerwise.finalize_layerwise_reload(model, model_config)
    except BaseException:
        _put_back(model, model_config)
        raise


def run_loader(model: Any, model_config: Any, weights: Weights) -> None:
    """Pass the model's loader all but the tied heads."""
    skipped = tuple(f".{name}" for name in tied_heads(model))
    has_head = any(isinstance(layer, ParallelLMHead) for layer in model.modules())
    if is_tied(model_config) and not has_head:
        skipped = (f".{HEAD}",)
    pairs = checkpoint_pairs(weights)
    with torch.no_grad():
        model.load_weights(pair for pair in pairs if not f".{pair[0]}".endswith(skipped))


def _put_back(module: Module, model_config: Any) -> None:
    """End the reload of a module's unfinished layers, and give them back their old tensors."""
    for layer in module.modules():
        info = layerwise.get_layerwise_info(layer)
        if info.can_load():
            info.load_numel = info.load_numel_total = 0
            info.loaded_weights.clear()
    layerwise.finalize_layerwise_processing(module, model_config)
    for parameter in module.parameters():
        unwrap_loader(parameter)


def unwrap_loader(tensor: Any) -> None:
    """Restore a tensor's own `weight_loader`. The reload's wrapper would discard later loads."""
    if hasattr(tensor, "weight_loader"):
        tensor.weight_loader = layerwise._get_original_loader(tensor)


def empty_like(parameter: torch.Tensor, device: torch.device | str) -> Any:
    """Return a parameter with the same shape, class and attributes."""
    with torch.device(device):
        return meta.materialize_meta_tensor(parameter)


# Tied heads


def is_tied(model_config: Any) -> bool:
    return bool(getattr(model_config.hf_config, "tie_word_embeddings", False))


def tied_heads(model: Module) -> dict[str, Any]:
    """Return the unquantized heads that the config ties, by how their stored names end."""
    layers = {}
    for name, layer in model.named_modules():
        is_plain = isinstance(getattr(layer, "quant_method", None), UnquantizedEmbeddingMethod)
        if isinstance(layer, VocabParallelEmbedding) and is_plain:
            layers[name.removesuffix(".base_layer")] = layer  # which LoRA adds
    embeddings = {}
    for layer in layers.values():
        if not isinstance(layer, ParallelLMHead):
            embeddings[id(layer.weight)] = layer
    heads = {}
    for name, layer in layers.items():
        if isinstance(layer, ParallelLMHead) and id(layer.weight) in embeddings:
            _embedding_of[layer] = embeddings[id(layer.weight)]
        if layer in _embedding_of:
            heads[f"{name.rpartition('.')[2]}.weight"] = layer
    return heads


def stored_head(weights: Weights, ending: str) -> str | None:
    """Return the name of the version's head, if it has one. A shorter name beats a draft's."""
    names = [name for name in weights._paths if f".{name}".endswith(f".{ending}")]
    return min(names, key=len, default=None)


@torch.no_grad()
def _fill_heads(model: Module, weights: Weights) -> None:
    """Fill the heads that the config ties, once their embeddings are filled."""
    for ending, head in tied_heads(model).items():
        embedding = _embedding_of[head].weight
        name = stored_head(weights, ending)
        if name is None or weights._is_tied(name):
            if head.weight is not embedding:
                head.weight.copy_(embedding)
        elif head.weight is not embedding:
            head.weight_loader(head.weight, weights._tensor(name))
        else:
            own = empty_like(embedding, embedding.device)
            head.weight_loader(own, weights._tensor(name))
            if not torch.equal(own, embedding):
                head.weight = own  # vLLM computes logits outside its CUDA graphs


# Experts


def _expert_layers(model: Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]


def unpadded_share(layer: Any) -> float:
    """Return the part of a layer's weights that is not padding. Only experts' kernels need any."""
    if not isinstance(layer, RoutedExperts):
        return 1.0
    config = layer.moe_config
    unpadded = config.hidden_dim_unpadded * config.intermediate_size_per_partition_unpadded
    return float(unpadded / (config.hidden_dim * config.intermediate_size_per_partition))


def give_memory_to_input_scales(model: Module, device: torch.device | str) -> None:
    """Take experts' input scales off the meta device, as their loader looks at their values."""
    for layer in _expert_layers(model):
        for name in ("w13_input_scale", "w2_input_scale"):
            scale = layer._parameters.get(name)
            if scale is not None and scale.is_meta:
                layer._parameters[name] = empty_like(scale, device)
                layer._parameters[name].data.fill_(1)  # which means "not loaded yet"


def _zeroed_padding(model: Module) -> AbstractContextManager[object]:
    """No loader writes padding, and vLLM 0.32 reloads into memory that it has not cleared."""
    if all(unpadded_share(layer) == 1 for layer in _expert_layers(model)):
        return nullcontext()
    materialize = meta.materialize_meta_tensor

    def zeroed(tensor: torch.Tensor) -> Any:
        result = materialize(tensor)
        result.data.zero_()
        return result

    return patch.object(meta, "materialize_meta_tensor", zeroed)
