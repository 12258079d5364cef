"""`dcp.save` to a key."""

import contextlib
import os
from dataclasses import replace
from typing import Any

import xxhash
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from meshstore_core.errors import ConflictError, InvalidValueError, NotFoundError, UnavailableError
from meshstore_core.schema import label

from .._api.keys import stat
from .._api.lifecycle import address, connect
from .._api.state_dicts import put_state_dict
from .._arguments import DEFAULT_STORE, check_count, check_key, check_version
from .._client import bridge
from .._values.tree import walk
from ._common import CheckpointId, done, finish_device_work, nested, plain_planner


class StoreWriter(StorageWriter):
    """Makes each `dcp.save` or `dcp.async_save` one version of `key`.

    The nesting is DCP's: dict keys become strings, and empty dicts are dropped. The `Metadata`
    that DCP returns lists no entries; `ts.stat` does. A `checkpoint_id` replaces the key.

    A pickled writer carries its store's address, with the secret in it. That is how the process
    which `AsyncCheckpointerType.PROCESS` starts reaches the store.
    """

    def __init__(
        self,
        key: str,
        *,
        store_name: str = DEFAULT_STORE,
        version: int | None = None,
        keep: int = 1,
    ) -> None:
        self._key = check_key(key)
        self._store_name = check_key(store_name, "store_name")
        self._version = check_version(version)
        self._keep = check_count("keep", keep)
        self._address: str | None = None  # set in a copy that was pickled

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        with contextlib.suppress(UnavailableError):  # the store may start later
            state["_address"] = bridge.block(address(store_name=self._store_name))
        return state

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        if checkpoint_id is not None:
            self._key = check_key(os.fspath(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: CheckpointId) -> bool:
        return False  # a key looks like a path, so DCP must never pick the store by itself

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidValueError(
                f"{label(self._key)}: with use_collectives=False the ranks cannot agree on a "
                "version; use ts.put_state_dict, which needs no collective"
            )
        if self._address is not None:
            self._store_name = bridge.block(_reachable_name(self._store_name, self._address))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if not plan.usable:
            raise InvalidValueError(
                f"{label(self._key)}: DCP cached this plan for another writer; "
                "drop enable_plan_caching"
            )
        # DCP would refuse interleaved shards as overlapping boxes. In place, so that its plan
        # cache does not take the emptied plan for the full one.
        plan.items.clear()
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        newest, pending = self._versions()
        version, writers = self._version, len(plans) if len(plans) > 1 else None
        if version is not None and newest is not None and version <= newest:
            raise ConflictError(
                f"{label(self._key)} is at version {newest}; pass a higher version= than {version}"
            )
        if version is None and writers:  # numbered, so that no part of a failed save joins it
            version = max([newest or 0, *pending]) + 1
        return [replace(plan, usable=True, storage_data=(version, writers)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        source = plain_planner(self._key, planner, DefaultSavePlanner)
        state = source.state_dict
        if source.flatten_state_dict:
            leaves = {source.mappings.get(name, (name,)): value for name, value in state.items()}
            state = {name: _with_lists(value) for name, value in nested(leaves).items()}
        version, writers = plan.storage_data
        finish_device_work(walk(state))
        number = bridge.block(
            put_state_dict(
                state,
                self._key,
                self._store_name,
                version=version,
                keep=self._keep,
                writers=writers,
            )
        )
        return done([WriteResult(MetadataIndex(self._key), 0, number)])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        number = results[0][0].storage_data
        if number in self._versions()[1]:
            raise InvalidValueError(
                f"{label(self._key)}: the ranks that saved do not cover version {number}; "
                "save on a process group that holds every shard"
            )

    def _versions(self) -> tuple[int | None, list[int]]:
        """The newest complete version, if any, and the pending ones."""
        try:
            found = bridge.block(stat(self._key, store_name=self._store_name))
        except NotFoundError:
            return None, []
        return found.version, [each.version for each in found.pending]


async def _reachable_name(store_name: str, known_address: str) -> str:
    """A name for the store in this process, which may belong to no job and know no store."""
    try:
        await address(store_name=store_name)
    except UnavailableError:
        # DCP's process outlives a store, so each store gets a name of its own there.
        store_name = f"{store_name}-{xxhash.xxh32_hexdigest(known_address.encode())}"
        await connect(known_address, store_name=store_name)
    return store_name


def _with_lists(value: Any) -> Any:
    """In DCP's paths an int indexes a list, and no leaf is a dict."""
    if type(value) is not dict:
        return value
    if all(type(name) is int for name in value):
        return [_with_lists(value.get(index)) for index in range(max(value) + 1)]
    return {name: _with_lists(child) for name, child in value.items()}
