"""One rank of a vLLM engine, as it loads versions in step with the engine's other ranks.

The invariant: before any rank changes a weight, all have opened the same version and rehearsed it.
So a missing key or a wrong name fails on all ranks, and the engine goes on as it was.

vLLM tells a plug-in neither which worker it serves nor when that sleeps. So `Engine` finds the
worker on the stack, and wraps three of its methods. All use of a worker's private state is here.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from torch.nn import Module
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group, get_world_group
from vllm.logger import init_logger

from meshstore import sync as ts
from meshstore._arguments import DEFAULT_STORE
from meshstore._jobs.ranks import Ranks
from meshstore._tensors.client import stores
from meshstore._tensors.client.following import Mark
from meshstore._tensors.client.joined import Joined
from meshstore.sync._weights import Weights
from meshstore_core import addresses
from meshstore_core.errors import InvalidValueError, NotFoundError, StoreError, UnavailableError
from meshstore_core.schema import label

from . import layers, rehearsal

logger = init_logger("vllm.meshstore")  # vLLM shows only the loggers below its own

Value = TypeVar("Value")

# The plug-in connects under a name of its own, since a trainer in the same process may be using
# the default name.
STORE = "vLLM"
# vLLM's own option for turning off its check that every parameter is loaded.
CHECK = "enable_weights_track"

_WHERE = "Start vLLM with MESHSTORE_ADDRESS set to the path of the store's address file."


@dataclass
class Wanted:
    """What to load.

    Attributes:
        key: The key of the state dict.
        version: The version to load. By default, the newest.
        entry: A subtree to load in place of the whole state dict.
        mark: The version's `Mark` as the caller saw it, to show that both mean the same weights.
    """

    key: str
    version: int | None = None
    entry: str | None = None
    mark: str | None = None


class Engine:
    """What the plug-in knows of the worker that it runs in."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._is_asleep = False
        self._mixed: set[Module] = set()  # the models whose last update failed halfway
        self._loaded: Wanted | None = None  # what the target model was last given
        for name in ("sleep", "wake_up", "reload_weights"):
            setattr(worker, name, partial(getattr(self, f"_{name}"), getattr(worker, name)))

    @classmethod
    def of_caller(cls) -> "Engine":
        """Return the engine of the worker that is loading its model."""
        from vllm.v1.worker.worker_base import WorkerBase

        frame = inspect.currentframe()
        while frame is not None:
            worker = frame.f_locals.get("self")
            if issubclass(type(worker), WorkerBase):
                if "meshstore_engine" not in vars(worker):
                    vars(worker)["meshstore_engine"] = cls(worker)
                engine: Engine = vars(worker)["meshstore_engine"]
                return engine
            frame = frame.f_back
        raise InvalidValueError("meshstore's plug-in works only inside a vLLM worker")

    def load(self, model: Module, model_config: Any, wanted: Wanted) -> None:
        """Fill a model that has just been built."""
        with _agreed(wanted) as weights:
            self._rehearse(model, model_config, weights)
            on_all_ranks(lambda: layers.load(model, model_config, weights))
            _report(wanted, weights)
        self._loaded = self._loaded or _as_opened(wanted, weights)  # a draft model comes second

    def check(self, model: Module, model_config: Any, wanted: Wanted) -> None:
        """Raise if `update` would be refused."""
        with self._checked(model, model_config, wanted):
            pass

    def update(self, model: Module, model_config: Any, wanted: Wanted) -> None:
        """Refill a running model."""
        with self._checked(model, model_config, wanted) as weights:
            self._mixed.add(model)
            on_all_ranks(lambda: layers.reload(model, model_config, weights, self._worker.device))
            self._mixed.remove(model)
            _report(wanted, weights)
        if not self._is_draft(model):
            self._loaded = _as_opened(wanted, weights)

    @contextmanager
    def answering(self, model: Module) -> Iterator[None]:
        """Wrap a call from the executor, whose error must say what state the model is in.

        When all ranks have an error, only the last rank's reaches vLLM's multiprocess executor.
        That stops reading replies at the first failure, and would then mistake each unread reply
        for the answer to a later call.
        """
        try:
            yield
        except Exception as error:
            self.end_update()
            outcome = "No weight was changed."
            if model in self._mixed:
                outcome = "The weights are a mix of two versions: update again before use."
            message = f"{str(error).rstrip('.')}. {outcome}"
            config = self._worker.parallel_config
            is_last = (get_world_group().rank_in_group + 1) % config.world_size == 0
            if is_last or config.distributed_executor_backend != "mp":
                kind = type(error) if isinstance(error, StoreError) else StoreError
                raise kind(message) from error
            logger.error("%s", message)

    def end_update(self) -> None:
        """End the update that the worker has started, if any, and tell it whether it is ready."""
        worker = self._worker
        if worker._weight_update_active and hasattr(worker, "_end_weight_update"):
            worker._end_weight_update(refresh=False)
        elif worker._weight_update_active:
            worker._weight_update_active = False
            worker.weight_transfer_engine.reset_weight_update_target()
        # Later releases take every update that did not finish to have left mixed weights.
        if hasattr(worker, "_incomplete_weight_updates"):
            worker._incomplete_weight_updates = set(map(self._is_draft, self._mixed))

    @contextmanager
    def _checked(self, model: Module, model_config: Any, wanted: Wanted) -> Iterator[Weights]:
        if self._is_asleep:
            raise InvalidValueError(
                'the engine is asleep, so its weights have no memory. Wake the tag "weights" first'
            )
        if self._worker.parallel_config.enable_eplb:
            raise InvalidValueError(
                "expert load balancing moves experts, and vLLM's loaders would put each in the "
                "slot where it began. Turn it off, or start a new engine from the store"
            )
        on_all_ranks(lambda: layers.check_can_reload(model))
        with _agreed(wanted) as weights:
            self._rehearse(model, model_config, weights)
            yield weights

    def _rehearse(self, model: Module, model_config: Any, weights: Weights) -> None:
        options = self._worker.load_config.model_loader_extra_config
        if not isinstance(options, dict) or options.get(CHECK) is not False:
            shares_experts = self._worker.parallel_config.data_parallel_size > 1
            try:
                rehearsal.rehearse(model, model_config, weights, on_all_ranks, shares_experts)
            finally:
                weights.read_bytes = 0  # what a rehearsal reads is no part of the load

    def _is_draft(self, model: Module) -> bool:
        return model is not self._worker.get_model()

    # The worker's methods, each of which is given the original

    def _sleep(self, sleep: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._is_asleep = True
        sleep(*args, **kwargs)

    def _wake_up(self, wake_up: Callable[..., None], tags: list[str] | None = None) -> None:
        wake_up(tags)
        if tags is None or "weights" in tags:
            self._is_asleep = False

    def _reload_weights(
        self,
        reload_weights: Callable[..., None],
        weights_iterator: Any = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """Repeat the last load from the store. vLLM would go back to the folder it started from."""
        from vllm.config import set_current_vllm_config

        if self._loaded is None or weights_iterator is not None or weights_path is not None:
            reload_weights(weights_iterator, weights_path, is_checkpoint_format)
            if weights_path is not None:
                self._loaded = None
            return
        worker, model = self._worker, self._worker.get_model()
        with self.answering(model), set_current_vllm_config(worker.vllm_config):
            connect()
            try:
                self.update(model, worker.model_config, self._loaded)
            except NotFoundError:
                # The trainer went on while the engine slept. Data-parallel engines cannot agree on
                # another version from here.
                if worker.parallel_config.data_parallel_size > 1:
                    raise
                logger.warning("Version %s is gone, so loading the newest", self._loaded.version)
                self.update(
                    model, worker.model_config, replace(self._loaded, version=None, mark=None)
                )
            self.end_update()
            # What vLLM's own reload does last. Each release has one of the first two.
            resets = "reset_lora_state", "on_target_weights_replaced"
            for name in (*resets, "reset_encoder_cache", "reset_mm_cache"):
                if hasattr(worker.model_runner, name):
                    getattr(worker.model_runner, name)()


def connect(address_file: str | None = None) -> None:
    """Join a store on all ranks.

    With no file, the engine keeps the store that it has. If it has none, it takes the one in
    `MESHSTORE_ADDRESS`, or else this user's store on this host.
    """

    def join() -> None:
        if address_file is not None and addresses.SCHEME in address_file:
            raise InvalidValueError(
                "address must be the path of an address file. Its text holds the store's secret, "
                "which vLLM would log"
            )
        if address_file is None and stores.joined_as(STORE) is not None:
            return
        try:
            address = address_file or os.environ.get("MESHSTORE_ADDRESS")
            address = address or str(addresses.file_of(Joined.by_name(DEFAULT_STORE).address))
        except UnavailableError:
            raise UnavailableError(f"vLLM finds no store on its host. {_WHERE}") from None
        addresses.parse(address)  # a wrong path must not cost the store that the engine has
        ts.shutdown(STORE)
        ts.connect(address, store_name=STORE)

    on_all_ranks(join)


def on_all_ranks(work: Callable[[], Value]) -> list[Value]:
    """Call `work` on each rank of this engine, and gather the results. If any raises, all do."""

    def across(ranks: Ranks, inner: Callable[[], list[Value]]) -> list[Value]:
        return [value for values in ranks.each(inner) for value in values]

    gather: Callable[[], list[Value]] = lambda: [work()]  # noqa: E731
    for group in _groups():
        gather = partial(across, Ranks(group.cpu_group), gather)
    return gather()


def same_on_all_ranks(work: Callable[[], Value]) -> Value:
    asked = on_all_ranks(lambda: repr(work()))
    if len(set(asked)) > 1:
        raise InvalidValueError(f"the engine's ranks were asked for different weights: {asked}")
    return work()


def _groups() -> tuple[Any, ...]:
    # Not the world group: it has other data-parallel engines, which may be updated at other times.
    return get_tp_group(), get_pcp_group(), get_pp_group()


@contextmanager
def _agreed(wanted: Wanted) -> Iterator[Weights]:
    """Open the same version on all ranks. The first rank chooses it, and pins it for the others."""
    is_first = not any(group.rank_in_group for group in _groups())
    opened: list[Weights] = []

    def open_version(version: int | None) -> Mark:
        if not opened:
            manager = ts.weights(wanted.key, version, wanted.entry, store_name=STORE)
            opened.append(stack.enter_context(manager))
        return opened[0]._mark

    with ExitStack() as stack:
        try:
            [first] = on_all_ranks(lambda: [open_version(wanted.version)] if is_first else [])[0]
            marks = {mark.to_text() for mark in on_all_ranks(lambda: open_version(first.version))}
            if marks != {wanted.mark or first.to_text()}:
                raise NotFoundError(
                    f"{label(wanted.key)}: version {first.version} is not the one that was asked "
                    "for, as the key has been deleted or the store has restarted. Try again"
                )
        except NotFoundError as error:
            if wanted.mark is None:
                raise
            hint = f"The engine may be using another store than its caller. {_WHERE}"
            raise NotFoundError(f"{str(error).rstrip('.')}. {hint}") from None
        yield opened[0]


def _as_opened(wanted: Wanted, weights: Weights) -> Wanted:
    """Name the very version that was opened, as "the newest" will soon mean another."""
    return replace(wanted, version=weights.version, mark=weights._mark.to_text())


def _report(wanted: Wanted, weights: Weights) -> None:
    text = "Loaded version %d of %r: read %d bytes"
    logger.info(text, weights.version, wanted.key, weights.read_bytes)
