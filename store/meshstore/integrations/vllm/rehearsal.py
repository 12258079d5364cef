"""Tries a version on a vLLM model without changing the model.

vLLM itself checks only names. It misses a `k_proj` that is absent from a fused parameter, where a
reload would put uninitialized memory. And its loaders cut their share from a tensor that is too
large, and leave the rest. So the model's loader is run on meta tensors that stand in for the
parameters. Every element of a parameter must be written, and some rank must reach the end of every
tensor that is used.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload import layerwise, meta, sanitize

from meshstore._tensors.dtensor.modes import WriteCounter
from meshstore._tensors.values.naming import listed
from meshstore.sync._weights import Weights
from meshstore_core.errors import InvalidValueError, StoreError
from meshstore_core.regions import Shape
from meshstore_core.schema import label

from . import layers
from .layers import HEAD

Shapes = dict[str, Shape]


class _Passed(NamedTuple):
    shapes: Shapes
    unused: set[str]


_last_passed = WeakKeyDictionary[Module, _Passed]()


def rehearse(
    model: Module,
    model_config: Any,
    weights: Weights,
    on_all_ranks: Callable[[Callable[[], Any]], list[Any]],
    shares_experts: bool,
) -> None:
    """Raise on all ranks unless these weights fit. Names and shapes that passed are not rerun.

    `shares_experts` says that other data-parallel engines hold the rest of the experts.
    """
    what = f"{label(weights._key)}: version {weights.version}"
    shapes, passed = weights._shapes(), _last_passed.get(model)
    if passed is None or passed.shapes != shapes:
        before = passed.shapes if passed else {}
        changed = [name for name, shape in shapes.items() if before.get(name, shape) != shape]
        if changed:
            raise InvalidValueError(f"{what} changes the shapes of {listed(changed, 8)}")
        reach: Shapes = {}
        for of_rank in on_all_ranks(lambda: _dry_run(model, model_config, weights, what)):
            for name, ends in of_rank.items():
                reach[name] = tuple(map(max, ends, reach.get(name, ends)))
        cut = [name for name in reach if reach[name] != shapes[name]]
        if shares_experts:
            cut = [name for name in cut if ".experts." not in name]
        if cut:
            raise InvalidValueError(
                f"{what} is of a larger model than the config describes. Only {reach[cut[0]]} of "
                f"{shapes[cut[0]]} would be used of {listed(cut, 8)}"
            )
        passed = _last_passed[model] = _Passed(shapes, shapes.keys() - reach.keys())
    if layers.is_tied(model_config) and HEAD in passed.unused and hasattr(model, "compute_logits"):
        on_all_ranks(lambda: _check_head_is_a_copy(weights, what))


def _dry_run(model: Module, model_config: Any, weights: Weights, what: str) -> Shapes:
    """Raise unless this rank's parameters are filled. Return how far each tensor was used."""
    heads = layers.tied_heads(model)
    with _stand_ins(model), WriteCounter() as writes, weights._measuring_reach() as reach:
        try:
            layers.run_loader(model, model_config, weights)
            for ending, head in heads.items():
                if name := layers.stored_head(weights, ending):
                    own = layers.empty_like(head.weight, "meta")
                    head.weight_loader(own, weights._tensor(name))
        except StoreError:
            raise
        except Exception as error:
            message = f"{what} does not fit the model: {error!r:.600}."
            if not weights._facts():
                message += (
                    " If transformers names it otherwise than its checkpoints do, pass the model "
                    "itself to a ts.Publisher."
                )
            raise InvalidValueError(message) from error
        unfilled = []
        for prefix, layer in model.named_modules():
            for name, parameter in layer.named_parameters(prefix, recurse=False):
                is_required = layer not in heads.values() and not _is_optional(layer, name)
                if is_required and not _is_filled(layer, parameter, writes):
                    unfilled.append(name)
    if unfilled:
        raise InvalidValueError(f"{what} leaves all or part of {listed(unfilled, 8)} unfilled")
    return reach


def _is_optional(layer: Module, name: str) -> bool:
    """As in vLLM's check, some scales need not be loaded."""
    leaf = name.rpartition(".")[2]
    makes_own_scales = getattr(getattr(layer, "quant_method", None), "uses_meta_device", False)
    has_defaults = makes_own_scales or is_deferred_attention_layer(layer)
    return leaf == "input_scale_ub" or (has_defaults and ("scale" in leaf or "zero_point" in leaf))


def _is_filled(layer: Any, parameter: torch.Tensor, writes: WriteCounter) -> bool:
    share = layers.unpadded_share(layer)
    if share == 1 or hasattr(parameter, "weight_loader_numel") or parameter.dim() < 2:
        numel: int = getattr(parameter, "weight_loader_numel", parameter.numel())
        return writes.count(parameter) >= numel
    # Quantized experts do not declare their padding. They are split in whole blocks, so the last
    # ranks may get less than their share, but the first never does, and all see the same names.
    least = int(share * parameter[0].numel())
    return bool(layer.moe_config.tp_rank) or min(writes.count_by_row(parameter)) >= least


def _check_head_is_a_copy(weights: Weights, what: str) -> None:
    """Some models, such as Gemma 2, have no head that could be given a weight of its own."""
    if weights._is_tied(HEAD):
        return
    shapes, head = weights._shapes(), weights._tensor(HEAD)
    alike = [name for name in shapes if name != HEAD and shapes[name] == shapes[HEAD]]
    if not any(torch.equal(head, weights._tensor(name)) for name in alike):
        raise InvalidValueError(
            f"{what} has an {HEAD} that differs from its embedding, and vLLM holds one tensor for "
            "both in this model. Tie them in the trainer"
        )


@contextmanager
def _stand_ins(model: Module) -> Iterator[None]:
    """Within the block, give the model meta tensors in the shapes that it was built with."""
    saved = [(layer, layer._parameters, layer._buffers) for layer in model.modules()]
    made: dict[int, torch.Tensor] = {}  # by the real tensor's id, so that tied ones stay tied

    def stand_ins(layer: Module, live: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
        tensors = live | built
        for name, tensor in tensors.items():
            # A loader looks up where an expert belongs in tensors that are never loaded.
            if tensor is None or (name in meta.SKIP_LOAD_TENSORS and "expert" in name):
                continue
            identity = id(tensor if live.get(name) is None else live[name])
            if identity not in made:
                stand_in = layers.empty_like(tensor, "meta")
                made[identity] = sanitize.restore_layer_refs(stand_in, layer)
                layers.unwrap_loader(stand_in)
            tensors[name] = made[identity]
        return tensors

    try:
        for layer, parameters, buffers in saved:
            built_parameters, built_buffers = layerwise.get_layerwise_info(layer).restore_metadata
            # Repacking may add parameters that no checkpoint has. But vLLM keeps no record of
            # biases, nor of the layers that it loads in place.
            is_in_place = type(layer).__name__ in meta.SKIP_MODULES
            is_in_place |= getattr(layer, "_skip_layerwise_reload", False)
            loadable = {*built_parameters, *meta.SKIP_TENSORS}
            kept = {}
            for name, parameter in parameters.items():
                if is_in_place or parameter is None or name in loadable:
                    kept[name] = parameter
            vars(layer)["_parameters"] = stand_ins(layer, kept, built_parameters)
            vars(layer)["_buffers"] = stand_ins(layer, buffers, built_buffers)
        layers.give_memory_to_input_scales(model, "cpu")
        yield
    finally:
        for layer, parameters, buffers in saved:
            vars(layer).update(_parameters=parameters, _buffers=buffers)
