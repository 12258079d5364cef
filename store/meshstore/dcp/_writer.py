"""`StoreWriter`, with which `dcp.save` puts a key."""

import contextlib
import os
from dataclasses import replace
from typing import Any

import torch.distributed as dist
import xxhash
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from meshstore._api.keys import stat
from meshstore._api.lifecycle import address, connect
from meshstore._arguments import DEFAULT_STORE, check_count, check_key, check_version
from meshstore._state.entries import flat_entries
from meshstore._tensors.client import bridge
from meshstore._tensors.client.queries import unused_version
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore_core.errors import ConflictError, InvalidValueError, NotFoundError, UnavailableError
from meshstore_core.messages.records import Writer
from meshstore_core.schema import label

from ._common import CheckpointId, done, nested, plain_planner


class StoreWriter(StorageWriter):
    """A `storage_writer` with which each `dcp.save` or `dcp.async_save` makes one version of a key.

    **Every rank passes one to `dcp.save`.** The version waits for all of them, so pipeline stages
    need no `writers`. The state dict is nested as DCP nests it: dict keys become strings, and empty
    dicts are dropped. The `Metadata` that DCP returns lists no entries; use `stat` for those. A
    `checkpoint_id` that is passed to DCP replaces the key. The methods are for DCP to call.

    A pickled writer holds its store's address and secret, so do not publish one. That is how the
    process that `AsyncCheckpointerType.PROCESS` starts reaches the store.

    Args:
        key: The key to put the state dict under.
        store_name: The store to put it in.
        version: The version's number, such as the training step; by default the key's next.
        keep: How many of the key's newest versions to keep.

    Raises:
        ConflictError: During the save: `version` is not above the key's newest, or ranks have
            different values under one name, of which DCP's own writer would keep one. DCP wraps
            this and most other errors in its `CheckpointException`.
        InvalidValueError: During the save: it was called with `use_collectives=False`, or its ranks
            do not hold every shard.
        InvalidTypeError: During the save: the planner changes the data.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> from meshstore.dcp import StoreWriter
        >>> state = {"weight": torch.ones(2), "step": 100}
        >>> _ = dcp.save(state, storage_writer=StoreWriter("training", version=100))
        >>> await ts.get_state_dict("training", version=100)
        {'weight': tensor([1., 1.]), 'step': 100}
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
        self._address: str | None = None  # set only in a copy that was unpickled

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        with contextlib.suppress(UnavailableError):  # the store may start later
            state["_address"] = bridge.block(address(store_name=self._store_name))
        return state

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        """Begin a save. A `checkpoint_id` replaces the key."""
        if checkpoint_id is not None:
            self._key = check_key(os.fspath(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: CheckpointId) -> bool:
        """Return False, so that DCP never mistakes a path for a key and picks this writer."""
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Check the save's options, and connect to the store if this is a process of DCP's own."""
        if not kwargs.get("use_collectives", True):
            raise InvalidValueError(
                f"{label(self._key)}: with use_collectives=False the ranks cannot agree on a "
                "version; leave that option out, or use ts.put_state_dict, which needs no "
                "collective"
            )
        if self._address is not None:
            self._store_name = bridge.block(_reachable_name(self._store_name, self._address))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Drop DCP's list of writes, since the store describes the shards itself."""
        if not plan.usable:
            raise InvalidValueError(
                f"{label(self._key)}: DCP is reusing a plan that it cached for another storage "
                "writer; make the planner without enable_plan_caching"
            )
        # DCP would refuse interleaved shards as overlapping blocks. The list is cleared in place,
        # so that DCP's plan cache does not mistake the emptied plan for the full one.
        plan.items.clear()
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Choose the version's number, and tell every rank how many ranks are saving."""
        newest, pending = self._versions()
        version = self._version
        writers = len(plans)
        if version is not None and newest is not None and version <= newest:
            raise ConflictError(
                f"{label(self._key)} is at version {newest}, so version={version} is too low; "
                "pass a higher one, or leave it out"
            )
        job = None
        if version in pending and writers > 1:
            # A failed save left parts of this version. Only parts of one job are ever combined.
            job = f"dcp-{os.urandom(8).hex()}"
        if version is None and writers > 1:
            # An explicit, unused number keeps the parts of a failed save out of this version.
            version = bridge.call(unused_version(self._store_name, self._key))
        return [replace(plan, usable=True, storage_data=(version, writers, job)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Put this rank's state dict."""
        source = plain_planner(self._key, planner, DefaultSavePlanner)
        state = source.state_dict
        if source.flatten_state_dict:
            leaves = {source.mappings.get(name, (name,)): value for name, value in state.items()}
            state = {name: _with_lists(value) for name, value in nested(leaves).items()}
        version, writers, job = plan.storage_data
        writer = None if job is None else Writer(job, dist.get_rank())
        options = PutOptions(
            version, self._keep, writers, is_state_dict=True, flatten=flat_entries, writer=writer
        )
        [number] = bridge.block(put_values(self._store_name, {self._key: state}, options))
        return done([WriteResult(MetadataIndex(self._key), 0, number)])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Raise if the version is still incomplete although every rank has put."""
        number = results[0][0].storage_data
        if number in self._versions()[1]:
            raise InvalidValueError(
                f"{label(self._key)}: version {number} is incomplete, because the ranks that saved "
                "do not hold every shard; save on a process group that includes all that do"
            )

    def _versions(self) -> tuple[int | None, list[int]]:
        """The newest complete version, if any, and the pending ones."""
        try:
            status = bridge.block(stat(self._key, store_name=self._store_name))
        except NotFoundError:
            return None, []
        return status.version, [pending.version for pending in status.pending]


async def _reachable_name(store_name: str, known_address: str) -> str:
    """A name under which this process can use the store, connecting to it first if necessary."""
    try:
        await address(store_name=store_name)
    except UnavailableError:
        # DCP's process may outlive a store and serve its successor, so the names must differ.
        store_name = f"{store_name}-{xxhash.xxh32_hexdigest(known_address.encode())}"
        await connect(known_address, store_name=store_name)
    return store_name


def _with_lists(value: Any) -> Any:
    """Turn dicts with int keys back into lists. In DCP's paths, an int always indexes a list."""
    if type(value) is not dict:
        return value
    if all(type(name) is int for name in value):
        return [_with_lists(value.get(index)) for index in range(max(value) + 1)]
    return {name: _with_lists(child) for name, child in value.items()}
