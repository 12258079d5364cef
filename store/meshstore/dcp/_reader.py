"""`StoreReader`, with which `dcp.load` reads a key.

Each rank pins the key's newest version when DCP asks for the metadata. A put may land between two
ranks' pins, so the ranks exchange their numbers in DCP's planning step, and all read the highest.
"""

import logging
import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from meshstore._api.state_dicts import get_state_dict
from meshstore._arguments import DEFAULT_STORE, check_key, check_version
from meshstore._tensors.client import bridge
from meshstore._tensors.client.following import Pinned
from meshstore._tensors.dtensor.tensors import is_dtensor
from meshstore._tensors.get.reads import ReadCollector
from meshstore._tensors.get.snapshot import Snapshot
from meshstore._tensors.transports.staging import Streams
from meshstore._tensors.values.naming import NamingErrors
from meshstore._tensors.values.tree import walk
from meshstore_core.errors import InvalidTypeError, NotFoundError, StoreError
from meshstore_core.schema import Kind, Path, label

from ._common import CheckpointId, done, nested, plain_planner


class _Outline(NamedTuple):
    """The structure and plain values of a version, with meta tensors in place of its tensors."""

    version: int
    state: dict[Any, Any]
    unread: set[Path]  # the entries that are tensors, or may hold some
    leaves: dict[str, Any]  # by DCP's names
    mappings: dict[str, Path]


class StoreReader(StorageReader):
    """A `storage_reader` with which `dcp.load` reads one version of a key.

    **Every rank passes one to `dcp.load`**, and all of them read the same version, even while a
    writer is putting. The key may hold any state dict, whether a `StoreWriter`, `put_state_dict` or
    `load` put it there. A `checkpoint_id` that is passed to DCP replaces the key. The methods are
    for DCP to call.

    A load that fails may keep its version pinned until the reader is freed or used again.

    Args:
        key: The key to read.
        store_name: The store that holds it.
        version: The version to read; by default the newest complete one.

    Raises:
        NotFoundError: During the load: the key, the version or an entry is missing. DCP wraps this
            and other errors in its `CheckpointException`.
        InvalidTypeError: During the load: the key does not hold a state dict, or the planner
            changes the data.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> from meshstore.dcp import StoreReader
        >>> await ts.put_state_dict({"weight": torch.ones(2), "step": 100}, "training")
        1
        >>> state = {"weight": torch.zeros(2), "step": 0}
        >>> dcp.load(state, storage_reader=StoreReader("training"))
        >>> state
        {'weight': tensor([1., 1.]), 'step': 100}
    """

    def __init__(
        self, key: str, *, store_name: str = DEFAULT_STORE, version: int | None = None
    ) -> None:
        self._key = check_key(key)
        self._store_name = check_key(store_name, "store_name")
        self._version = check_version(version)
        self._pins: list[Pinned] = []
        weakref.finalize(self, _release, self._pins).atexit = False

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        """Begin a load. A `checkpoint_id` replaces the key."""
        if checkpoint_id is not None:
            self._key = check_key(os.fspath(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: CheckpointId) -> bool:
        """Return False, so that DCP never mistakes a path for a key and picks this reader."""
        return False

    # Not `**kwargs`: if DCP finds that name, it retries a failed call without collectives.
    def read_metadata(self, *args: Any, **options: Any) -> Metadata:
        """Pin the version, and describe its entries to DCP."""
        try:
            self._outline = bridge.block(self._pin_and_outline())
        except StoreError as error:
            # Torch 2.11's `dcp.load` drops the error, and says only that "metadata is None".
            logging.getLogger("meshstore").error("dcp.load cannot begin: %s", error)
            raise
        described = {name: _describe(value) for name, value in self._outline.leaves.items()}
        return Metadata(described, planner_data=self._outline.mappings)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Do nothing, since `read_metadata` has prepared the load."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Replace DCP's list of reads with the number of the version that this rank has pinned."""
        return replace(plan, items=[], storage_data=self._outline.version)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Tell every rank which versions the ranks have pinned."""
        pinned = {plan.storage_data for plan in plans}
        return [replace(plan, storage_data=pinned) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Fill this rank's state dict from the newest version that any rank has pinned."""
        version = max(plan.storage_data)
        # If a put came between the ranks' pins, the ranks with the older pin rely on ours. DCP
        # never says when all are done, so we keep it until this reader is freed or used again.
        is_relied_on = len(plan.storage_data) > 1 and version == self._outline.version
        try:
            target = plain_planner(self._key, planner, DefaultLoadPlanner)
            bridge.block(self._read(version, target))
        finally:
            if not is_relied_on:
                _release(self._pins)
        return done(None)

    async def _pin_and_outline(self) -> _Outline:
        _release(self._pins)
        self._pins.append(Pinned(self._store_name, self._key, self._version))
        with NamingErrors([self._key]):
            return await self._read_outline(await bridge.run(self._pins[0].acquire()))

    async def _read_outline(self, number: int) -> _Outline:
        async with Snapshot(self._store_name, [self._key], number) as snapshot:
            [[version]] = snapshot.candidates
            entries = version.contents.entries
            root = entries[()].info
            if root.kind not in (Kind.DICT, Kind.ORDERED_DICT):
                raise InvalidTypeError(
                    f"{label(self._key)} holds {root.description}, not a state dict; use ts.get"
                )
            reads = ReadCollector(snapshot, Streams(()))
            result = reads.new_value(version, (), as_meta=True)
            await reads.run()
        state = result()
        namer = DefaultSavePlanner(flatten_sharded_tensors=False)
        namer.set_up_planner(state)
        unread = {path for path, entry in entries.items() if entry.info.kind != Kind.OBJECT}
        return _Outline(number, state, unread, namer.state_dict, namer.mappings)

    async def _read(self, version: int, planner: DefaultLoadPlanner) -> None:
        """Fill the planner's tensors in place with one get, and then assign its other values."""
        outline = self._outline
        if outline.version != version:
            outline = await self._read_outline(version)
        paths: dict[str, Path] = {}
        tensors: dict[Path, Any] = {}
        for name, value in planner.state_dict.items():
            if name in outline.leaves:
                path = paths[name] = _real_path(outline.state, outline.mappings[name])
                is_unread = path in outline.unread
                _check_match(label(self._key, path), value, outline.leaves[name], is_unread)
                if is_unread:
                    tensors[path] = value if isinstance(value, torch.Tensor) else None
            elif not planner.allow_partial_load:
                raise NotFoundError(
                    f"{label(self._key)} has no entry {name!r} in version {version}; ts.stat lists "
                    "its entries"
                )
        read = nested(tensors)
        if read:
            await get_state_dict(self._key, read, False, self._store_name, version=version)
        for name, path in paths.items():
            if not isinstance(planner.state_dict[name], torch.Tensor):
                source, source_key = _slot(read if path in tensors else outline.state, path)
                place = planner.mappings.get(name, (name,))
                container, own_key = _slot(planner.original_state_dict, place)
                container[own_key] = source[source_key]


def _check_match(what: str, wanted: object, stored: object, is_unread: bool) -> None:
    if isinstance(wanted, torch.Tensor):
        if not (is_unread and isinstance(stored, torch.Tensor)):
            raise InvalidTypeError(
                f"{what} is stored as an object, or inside one, but the destination is a tensor; "
                "use ts.get_state_dict"
            )
    elif any(map(is_dtensor, walk(wanted))):
        raise InvalidTypeError(
            f"{what}: the destination has DTensors inside a tuple, which DCP would replace "
            "instead of reads; put them in a list"
        )


def _describe(value: object) -> TensorStorageMetadata | BytesStorageMetadata:
    if not isinstance(value, torch.Tensor):
        return BytesStorageMetadata()
    whole = ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
    return TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [whole])


def _real_path(container: Any, path: Path) -> Path:
    """Translate a DCP path, where every dict key is a string, to the container's own keys."""
    names = []
    for name in path:
        if isinstance(container, Mapping) and name not in container:
            name = next(key for key in container if str(key) == name)
        names.append(name)
        container = container[name]
    return tuple(names)


def _slot(container: Any, path: Path) -> tuple[Any, Any]:
    """The container that holds the value at `path`, and the value's key in it."""
    *parents, last = _real_path(container, path)
    for name in parents:
        container = container[name]
    return container, last


def _release(pins: list[Pinned]) -> None:
    while pins:
        pins.pop().release_later()
