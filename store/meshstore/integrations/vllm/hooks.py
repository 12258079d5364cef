"""The two classes that vLLM calls: `StoreLoader` at a cold start, and `StoreTransfer` for updates.

Both pass `ts.weights` to the model's own `load_weights`. Before that, the engine's ranks agree on a
version and rehearse the load on meta tensors. A missing key or a wrong name therefore fails on all
ranks before any weight has changed.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group, get_world_group
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from meshstore import sync as ts
from meshstore._arguments import DEFAULT_STORE
from meshstore._jobs.ranks import Ranks
from meshstore._tensors.client import stores
from meshstore._tensors.client.following import Mark
from meshstore._tensors.client.joined import Joined
from meshstore.sync._weights import Weights
from meshstore_core import addresses
from meshstore_core.errors import InvalidValueError, NotFoundError, StoreError
from meshstore_core.schema import label

from . import UNCHANGED, layers

logger = init_logger("vllm.meshstore")  # vLLM shows only the loggers below its own

Value = TypeVar("Value")

# The plug-in connects under a name of its own, since a trainer in the same process may be using
# the default name.
STORE = "vLLM"
# vLLM's own option for turning off its check that every parameter is loaded.
CHECK = "enable_weights_track"


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    """The `init_info` of `init_weight_transfer_engine`.

    Attributes:
        address: The store's address file, or its text. By default `MESHSTORE_ADDRESS`, or else this
            user's store on this host. vLLM logs its options, so prefer a file.
    """

    address: str | None = None


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    """The `update_info` of `update_weights`, which says what to load.

    Attributes:
        key: The key of the state dict.
        version: The version to load. By default, the newest.
        entry: A subtree to load in place of the whole state dict.
    """

    key: str
    version: int | None = None
    entry: str | None = None


class StoreLoader(BaseModelLoader):  # type: ignore[misc]
    """The loader for `load_format="meshstore"`.

    Its `model_loader_extra_config` takes the fields of `InitInfo` and `UpdateInfo`. There,
    `enable_weights_track=False` turns off the rehearsal, for later updates too.
    """

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        options = dict(load_config.model_loader_extra_config)
        self._address = options.pop("address", None)
        self._checks = options.pop(CHECK, None) is not False
        if "key" not in options or options.keys() - {"key", "version", "entry"}:
            raise InvalidValueError(
                'load_format="meshstore" needs a "key" in model_loader_extra_config, which may '
                f'also have "address", "version", "entry" and "{CHECK}"; got {sorted(options)}'
            )
        self._wanted = UpdateInfo(**options)

    def download_model(self, model_config: Any) -> None:
        """There is nothing to fetch ahead of time."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        _on_all_ranks(lambda: _connect(self._address))
        with _agreed(self._wanted) as weights:
            if self._checks:
                _on_all_ranks(lambda: layers.rehearse(model, weights))
            _on_all_ranks(lambda: layers.load(model, model_config, weights))
            _report(self._wanted.key, weights)


class StoreTransfer(WeightTransferEngine):  # type: ignore[misc]
    """The weight-transfer backend "meshstore".

    One `update_weights` does all the work. vLLM's layerwise reload takes the parameters off the
    model, so beginning it in `start_weight_update` would leave a refused update with no model.
    """

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        with self._one_reply():
            _on_all_ranks(lambda: _connect(init_info.address))

    def start_weight_update(self) -> None:
        """There is nothing to prepare."""

    def finish_weight_update(self) -> None:
        """There is nothing left to do."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        with self._one_reply():
            outcome = UNCHANGED
            try:
                wanted = _on_all_ranks(lambda: self.parse_update_info(update_info))
                if any(each != wanted[0] for each in wanted):
                    raise InvalidValueError(
                        f"the engine's ranks were given different update_info: {wanted}"
                    )
                with _agreed(wanted[0]) as weights:
                    _on_all_ranks(lambda: self._check(weights))
                    outcome = "The weights are now a mix of two versions: update again before use."
                    _on_all_ranks(
                        lambda: layers.reload(self.model, self.model_config, weights, self.device)
                    )
                    _report(wanted[0].key, weights)
            except Exception as error:
                kind = type(error) if isinstance(error, StoreError) else StoreError
                raise kind(f"{str(error).rstrip('.')}. {outcome}") from error

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self.update_weights(asdict(update_info))

    def shutdown(self) -> None:
        ts.shutdown(STORE)

    def _check(self, weights: Weights) -> None:
        layers.check_can_reload(self.model)
        options = self.vllm_config.load_config.model_loader_extra_config
        if not isinstance(options, dict) or options.get(CHECK) is not False:
            layers.rehearse(self.model, weights)

    @contextmanager
    def _one_reply(self) -> Iterator[None]:
        """When all ranks have an error, let only the last rank's reach the executor.

        vLLM's multiprocess executor stops reading its workers' replies at the first failure. It
        would then mistake each unread reply for the answer to a later call.
        """
        try:
            yield
        except Exception as error:
            worker, config = self._worker(), self.parallel_config
            is_last = (get_world_group().rank_in_group + 1) % config.world_size == 0
            if is_last or worker is None or config.distributed_executor_backend != "mp":
                raise
            logger.error("%s", error)
            # What the worker would do on seeing the error. Later releases have a method for it.
            if hasattr(worker, "_end_weight_update"):
                worker._end_weight_update(refresh=False)
            else:
                worker._weight_update_active = False
                self.reset_weight_update_target()

    def _worker(self) -> Any:
        """Find the calling worker on the stack, as vLLM gives a backend no reference to it."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            found = frame.f_locals.get("self")
            if getattr(found, "weight_transfer_engine", None) is self:
                return found if hasattr(found, "_weight_update_active") else None
        return None


def _connect(address: str | None) -> None:
    given = address or os.environ.get("MESHSTORE_ADDRESS")
    found = given or addresses.file_of(Joined.by_name(DEFAULT_STORE).address)
    ts.shutdown(STORE)  # disconnects, as the address may be that of a different store
    ts.connect(found, store_name=STORE)


def _on_all_ranks(work: Callable[[], Value]) -> list[Value]:
    """Call `work` on each rank of this engine, and gather the results. If any raises, all do."""

    def across(ranks: Ranks, inner: Callable[[], list[Value]]) -> list[Value]:
        return [value for values in ranks.each(inner) for value in values]

    # Not the world group: it has other data-parallel engines, which may be updated at other times.
    gather: Callable[[], list[Value]] = lambda: [work()]  # noqa: E731
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        gather = partial(across, Ranks(group.cpu_group), gather)
    return gather()


@contextmanager
def _agreed(wanted: UpdateInfo) -> Iterator[Weights]:
    """Open the same version on all ranks. The first rank chooses it, and pins it for the others."""
    is_first = not any(g.rank_in_group for g in (get_tp_group(), get_pcp_group(), get_pp_group()))
    opened: list[Weights] = []

    def open_version(version: int | None) -> Mark:
        if not stores.was_found(STORE):
            raise InvalidValueError(
                "call init_weight_transfer_engine with the store's address first"
            )
        if not opened:
            manager = ts.weights(wanted.key, version, wanted.entry, store_name=STORE)
            opened.append(stack.enter_context(manager))
        return opened[0]._mark

    with ExitStack() as stack:
        [first] = _on_all_ranks(lambda: [open_version(wanted.version)] if is_first else [])[0]
        if set(_on_all_ranks(lambda: open_version(first.version))) != {first}:
            raise NotFoundError(
                f"{label(wanted.key)}: version {first.version} is not the same on all ranks, as "
                "the key was deleted or the store restarted during the update. Try again"
            )
        yield opened[0]


def _report(key: str, weights: Weights) -> None:
    logger.info("Loaded version %d of %r: read %d bytes", weights.version, key, weights.read_bytes)
