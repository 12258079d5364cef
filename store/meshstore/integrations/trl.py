"""Sends a TRL trainer's weights to its vLLM server through the store.

TRL has no plug-in point for this. Its `VLLMGeneration` makes a `VLLMClient`, which joins an NCCL
group with the server, and its `sync_weights` gathers each parameter and broadcasts it. Here the
client joins nothing, and `sync_weights` publishes. Tested with trl 1.20.0.
"""

import logging
import os
import socket
import time
import urllib.parse
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from trl.generation import vllm_generation
from trl.generation.vllm_client import VLLMClient

from meshstore import sync as ts
from meshstore._arguments import DEFAULT_STORE
from meshstore._jobs.ranks import Ranks
from meshstore._state.peft_models import has_adapter
from meshstore._tensors.client import bridge, following, stores
from meshstore_core.errors import InvalidValueError

from ._overrides import check_overrides
from .vllm import NAME
from .vllm.server import RETRY_SECONDS, SETUP_ADVICE, NoAnswerError, Server

__all__ = ["WeightSyncMixin"]

logger = logging.getLogger("meshstore")

TESTED = "1.20.0"


class WeightSyncMixin:
    """Mixed into a TRL trainer, it sends the weights to a vLLM server through the store.

    Write `class MyTrainer(WeightSyncMixin, GRPOTrainer)`, and pass `use_vllm=True` and
    `vllm_mode="server"` in its config. It uses the store that the program has started or joined,
    or else the one in `MESHSTORE_ADDRESS`, or else this user's store on this host.

    Attributes:
        weights_key: The key to publish under. By default it is named for the server's URL,
            so that runs which share a store do not share a key.
    """

    weights_key: str | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _check_trl(type(self))
        if not stores.was_found(DEFAULT_STORE):
            ts.connect(os.environ.get("MESHSTORE_ADDRESS") or None)
        with patch.object(vllm_generation, "VLLMClient", _Client):
            super().__init__(*args, **kwargs)
        trainer: Any = self
        generation = getattr(trainer, "vllm_generation", None)
        if generation is None or generation.mode != "server":
            raise InvalidValueError(
                "WeightSyncMixin sends weights to a vLLM server, so pass use_vllm=True and "
                'vllm_mode="server" in the trainer\'s config'
            )
        zero = trainer.accelerator.state.deepspeed_plugin
        if zero is not None and zero.zero_stage == 3:
            raise InvalidValueError("WeightSyncMixin cannot read ZeRO-3's shards. Use FSDP2.")
        generation.sync_weights = _WeightSync(trainer, self.weights_key)

    # TRL syncs when the step's number has changed. Outside a run the weights may change without
    # that, as when the best model is loaded at the end.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._last_loaded_step = -1
        return super().train(*args, **kwargs)  # type: ignore[misc]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_train:  # type: ignore[attr-defined]
            self._last_loaded_step = -1
        return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]


class _WeightSync:
    """What replaces `sync_weights`. Every rank calls it, and the first has the client."""

    def __init__(self, trainer: Any, key: str | None) -> None:
        self._trainer = trainer
        self._ranks = Ranks()
        self._client: Any = getattr(trainer.vllm_generation, "vllm_client", None)
        url, served = self._ranks.first(lambda: (self._client.base_url, self._client.served_dtype))
        self._key = key or self._ranks.first(lambda: _key_for(url))
        model = trainer.model
        # Master weights are cast as they are copied, to what the server would round them to.
        dtype = served if model.dtype == torch.float32 else None
        self._publisher = ts.Publisher(
            self._key, dtype=dtype, peft="merged" if has_adapter(model) else None
        )

    def __call__(self) -> None:
        step = self._trainer.state.global_step
        self._publisher.publish(self._trainer.model, step)
        self._ranks.first(lambda: self._client.serve(self._key, step))


class _Client(VLLMClient):
    """TRL's client, which returns only what was generated from the last weights that it served.

    A server that restarts is back on the weights in its folder, and TRL's retries would not notice.
    So a request counts only if the server has our version both before it and after it.
    """

    def __init__(self, base_url: str, group_port: int, connection_timeout: float) -> None:
        super().__init__(base_url, group_port=group_port, connection_timeout=connection_timeout)
        self._server = Server(self.base_url, connection_timeout)
        self._served: tuple[str, following.Mark] | None = None

    def init_communicator(self, device: object = 0) -> None:
        config = self.get_server_info()
        if (config["weight_transfer_config"] or {}).get("backend") != NAME:
            raise InvalidValueError(f"{self.base_url} cannot read from a store. {SETUP_ADVICE}")
        dtype = str(config["model_config"]["dtype"]).removeprefix("torch.")
        self.served_dtype = getattr(torch, dtype) if dtype in ("float16", "bfloat16") else None

    def serve(self, key: str, version: int) -> None:
        """Return once the server generates from this version."""
        pinned = bridge.call(following.pin(DEFAULT_STORE, key, version))
        pinned.release_now()  # only its mark is needed, as no one else publishes the key
        self._served = key, pinned.mark
        self._update()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_served_weights(partial(super().generate, *args, **kwargs))

    def chat(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_served_weights(partial(super().chat, *args, **kwargs))

    def _on_served_weights(self, request: Callable[[], Any]) -> Any:
        while True:
            if not self._is_current():
                self._update()
            try:
                reply = request()
            except Exception:
                if self._is_current():
                    raise
            else:
                if self._is_current():
                    return reply

    def _is_current(self) -> bool:
        try:
            return self._served is None or self._server.has(self._served[1])
        except NoAnswerError:
            return False

    def _update(self) -> None:
        assert self._served is not None
        has_said = False
        while True:
            try:
                if self._server.update(*self._served):
                    return
                if not has_said:
                    logger.warning("%s is paused or asleep, so waiting for it", self.base_url)
                has_said = True
                time.sleep(RETRY_SECONDS)
            except NoAnswerError as error:
                if self._server.tolerate_outage(error):
                    logger.warning("%s; waiting for it to restart", error)


def _check_trl(trainer_class: type) -> None:
    generation = vllm_generation.VLLMGeneration
    callers = [kind for kind in trainer_class.__mro__ if kind.__module__.startswith("trl.")]
    check_overrides("trl", TESTED, generation, {"sync_weights": "self"}, callers)
    methods = {
        "init_communicator": "self, device",
        "generate": (
            "self, prompts, features, n, repetition_penalty, temperature, top_p, top_k, min_p, "
            "max_tokens, logprobs, structured_outputs_regex, generation_kwargs, "
            "return_sampling_mask"
        ),
    }
    check_overrides("trl", TESTED, VLLMClient, methods, [generation])


def _key_for(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    is_local = parts.hostname in ("localhost", "127.0.0.1", "0.0.0.0", "::1")
    host = socket.gethostname() if is_local else parts.hostname
    return f"trl-{host}-{parts.port}{parts.path.rstrip('/').replace('/', '-')}"
