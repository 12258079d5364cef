"""Gives a published model's tensors the names and layout that its checkpoints have.

vLLM's loaders are written for checkpoints, but transformers 5 holds some models otherwise: it fuses
Mixtral's experts, for one. Its own code undoes that here, on lazy tensors. So the trainer copies
nothing twice, and a rank still reads only what it keeps. This file needs no vLLM.
"""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

from meshstore._state.blueprints import build_model
from meshstore.sync._weights import Weights
from meshstore_core.errors import InvalidValueError


def checkpoint_pairs(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a version's names and lazy tensors as `save_pretrained` would write them."""
    facts = weights._facts()
    if not facts.get("conversion") or facts.get("names") == "disk":
        yield from weights
        return
    model = _blueprint(json.dumps(facts["config"]))
    if model is None and facts["conversion"] == "required":
        raise InvalidValueError(
            f"a {facts['config']['architectures'][0]} has another layout in checkpoints, which "
            "only transformers knows. Install the trainer's release of transformers beside vLLM"
        )
    if model is None:
        yield from weights
        return
    from transformers.core_model_loading import revert_weight_conversion

    tensors = revert_weight_conversion(model, dict(weights))
    for name in list(tensors):
        yield name, tensors.pop(name)  # one that the loader reads whole must not be kept


@lru_cache(2)  # a target model and its draft
def _blueprint(config_text: str) -> Any:
    config = json.loads(config_text)
    return build_model(config, config["architectures"][0])
