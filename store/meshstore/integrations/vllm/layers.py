"""Runs a vLLM model's own `load_weights`: as a rehearsal, at a cold start, and for an update.

An update must go through vLLM's layerwise reload, which takes each layer back to the checkpoint's
format, fills it, and repacks or quantizes it again.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import reload as reloading
from vllm.model_executor.model_loader.reload import layerwise, meta, sanitize
from vllm.platforms import current_platform

from meshstore._tensors.dtensor.modes import WriteCounter
from meshstore._tensors.values.naming import listed
from meshstore.sync._weights import Weights
from meshstore_core.errors import InvalidValueError, StoreError
from meshstore_core.regions import Shape
from meshstore_core.schema import label

# The names and shapes that last passed each model's rehearsal.
_rehearsed: WeakKeyDictionary[Module, dict[str, Shape]] = WeakKeyDictionary()


def rehearse(model: Module, weights: Weights) -> None:
    """Raise unless these weights fill every parameter. The model is not changed.

    vLLM itself checks only names, and so misses a `k_proj` that is absent from a fused parameter. A
    reload would then put uninitialized memory in its place. So this runs the load on meta tensors
    that stand in for the parameters, and counts the elements that it writes to each.
    """
    shapes, before = weights._shapes(), _rehearsed.get(model, {})
    if shapes == before:
        return
    what = f"{label(weights._key)}: version {weights.version}"
    # A loader silently takes its shard from a tensor that is too large, so compare the shapes here.
    if changed := [name for name, shape in shapes.items() if before.get(name, shape) != shape]:
        raise InvalidValueError(f"{what} changes the shapes of {listed(changed, 8)}")
    with _stand_ins(model), WriteCounter() as writes:
        try:
            _load_weights(model, weights)
        except StoreError:
            raise
        except Exception as error:
            raise InvalidValueError(f"{what} does not fit the model: {error!r:.600}") from error
        unfilled = [name for name, each in _required(model) if writes.count(each) < _numel(each)]
    if unfilled:
        raise InvalidValueError(f"{what} leaves all or part of {listed(unfilled, 8)} unfilled")
    _rehearsed[model] = shapes


def load(model: Module, model_config: Any, weights: Weights) -> None:
    """Load weights into a model that has just been built."""
    _load_weights(model, weights)
    # A layer that quantizes as it loads may still hold lazy tensors, which can be read only
    # inside the `ts.weights` block.
    if any(layerwise.get_layerwise_info(layer).loaded_weights for layer in model.modules()):
        layerwise.finalize_layerwise_processing(model, model_config)


def check_can_reload(model: Module) -> None:
    """Raise if vLLM cannot correctly update this model while it is running."""
    for layer in model.modules():
        if hasattr(layer, "validate_weight_reload"):
            layer.validate_weight_reload()  # type: ignore[operator]
    if current_platform.is_cpu() and any(hasattr(each, "w13_weight") for each in model.modules()):
        raise InvalidValueError(
            "vLLM's CPU backend does not repack experts after a reload, and would give wrong "
            "tokens. Start a new engine from the store instead"
        )


def reload(model: Module, model_config: Any, weights: Weights, device: torch.device) -> None:
    """Load weights into a running model. After a failure they are mixed until a reload succeeds."""
    # Later releases of vLLM have a direct mode, chosen at the start, that refills tensors in place.
    if hasattr(reloading, "start_reload") and reloading.direct.reloads_directly(model):
        reloading.start_reload(model)
        _load_weights(model, weights)
        reloading.finish_reload(model, model_config, device)
    else:
        _reload_layerwise(model, model_config, weights)
    torch.accelerator.synchronize()


def _reload_layerwise(model: Module, model_config: Any, weights: Weights) -> None:
    tied = _tied_embeddings(model).values()
    layerwise.initialize_layerwise_reload(model)
    try:
        # The reload would untie these, and either read them twice or leave the head as it was.
        # They keep the checkpoint's format, so they can be filled where they are.
        for layer in tied:
            _put_back(layer, model_config)
        _load_weights(model, weights)
        for layer in tied:
            layer.quant_method.process_weights_after_loading(layer)
        layerwise.finalize_layerwise_reload(model, model_config)
    except BaseException:
        _put_back(model, model_config)
        raise


def _load_weights(model: Any, weights: Weights) -> None:
    # vLLM would skip a tied head itself, but with LoRA on it then thinks the embedding is missing.
    heads = tuple(
        f".{name.rpartition('.')[2]}.weight"
        for name, layer in _tied_embeddings(model).items()
        if isinstance(layer, ParallelLMHead)
    )
    with torch.no_grad():
        model.load_weights(pair for pair in weights if not f".{pair[0]}".endswith(heads))


def _tied_embeddings(model: Module) -> dict[str, Any]:
    """Return, by name, the unquantized embeddings and heads that share their weight."""
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, VocabParallelEmbedding)
        and isinstance(layer.quant_method, UnquantizedEmbeddingMethod)
    }
    users = Counter(id(layer.weight) for layer in layers.values())
    return {name: layer for name, layer in layers.items() if users[id(layer.weight)] > 1}


def _put_back(module: Module, model_config: Any) -> None:
    """End the reload of a module's unfinished layers, and give them back their old tensors."""
    for layer in module.modules():
        info = layerwise.get_layerwise_info(layer)
        if info.can_load():
            info.load_numel = info.load_numel_total = 0
            info.loaded_weights.clear()
    layerwise.finalize_layerwise_processing(module, model_config)
    for parameter in module.parameters():
        _unwrap_loader(parameter)


def _unwrap_loader(tensor: Any) -> None:
    """Restore a tensor's own `weight_loader`. The reload's wrapper would discard later loads."""
    if hasattr(tensor, "weight_loader"):
        tensor.weight_loader = layerwise._get_original_loader(tensor)


@contextmanager
def _stand_ins(model: Module) -> Iterator[None]:
    """Within the block, give the model meta tensors in the shapes that it was built with."""
    saved = [(layer, layer._parameters, layer._buffers) for layer in model.modules()]
    made: dict[int, torch.Tensor] = {}  # by the real tensor's id, so that tied ones stay tied

    def stand_ins(layer: Module, live: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
        found = {}
        for name, tensor in (live | built).items():
            own = id(tensor if live.get(name) is None else live[name])
            if tensor is not None and own not in made:
                made[own] = _stand_in(tensor, layer)
            found[name] = made.get(own)
        return found

    try:
        for layer, parameters, buffers in saved:
            built_parameters, built_buffers = layerwise.get_layerwise_info(layer).restore_metadata
            # Repacking may add parameters that no checkpoint has. But vLLM keeps no record of
            # biases, nor of the layers that it loads in place.
            is_in_place = type(layer).__name__ in meta.SKIP_MODULES or getattr(
                layer, "_skip_layerwise_reload", False
            )
            kept = {
                name: each
                for name, each in parameters.items()
                if is_in_place or each is None or name in (*built_parameters, *meta.SKIP_TENSORS)
            }
            vars(layer)["_parameters"] = stand_ins(layer, kept, built_parameters)
            vars(layer)["_buffers"] = stand_ins(layer, buffers, built_buffers)
        yield
    finally:
        for layer, parameters, buffers in saved:
            vars(layer).update(_parameters=parameters, _buffers=buffers)


def _stand_in(tensor: torch.Tensor, layer: Module) -> torch.Tensor:
    with torch.device("meta"):
        new: torch.Tensor = sanitize.restore_layer_refs(meta.materialize_meta_tensor(tensor), layer)
    _unwrap_loader(new)
    return new


def _required(model: Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters that must be filled. As in vLLM's check, some scales are optional."""
    for prefix, layer in model.named_modules():
        makes_own_scales = getattr(getattr(layer, "quant_method", None), "uses_meta_device", False)
        has_defaults = makes_own_scales or is_deferred_attention_layer(layer)
        for name, parameter in layer.named_parameters(prefix, recurse=False):
            last = name.rpartition(".")[2]
            if (
                not (has_defaults and ("scale" in last or "zero_point" in last))
                and last != "input_scale_ub"
            ):
                yield name, parameter


def _numel(parameter: torch.Tensor) -> int:
    """Return a parameter's number of elements, without the padding that its layer declares."""
    return getattr(parameter, "weight_loader_numel", parameter.numel())
