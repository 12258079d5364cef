"""The store as a target of `torch.distributed.checkpoint` (DCP).

DCP describes a shard as one box, which is wrong for `_StridedShard`. So its planners only name
the entries here, and the tensors themselves go through the store's own put and get.
"""

import os
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from meshstore_actors.protocol.errors import (
    ConflictError,
    InvalidTypeError,
    InvalidValueError,
    NotFoundError,
)
from meshstore_actors.protocol.schema import Kind, Path, label

from ._api.keys import stat
from ._api.state_dicts import get_state_dict, put_state_dict
from ._arguments import DEFAULT_STORE, check_count, check_key, check_version
from ._client import bridge
from ._client.following import Pinned
from ._client.snapshot import Snapshot
from ._dtensor import is_dtensor
from ._values.filling import Filling
from ._values.naming import NamingErrors
from ._values.tree import Node, unflatten, walk

__all__ = ["StoreReader", "StoreWriter"]

_CheckpointId = str | os.PathLike[str]

# A planner that overrides one of these picks or changes data where the store would not see it.
_BYPASSED_HOOKS = (
    *("create_local_plan", "create_global_plan", "finish_plan"),
    *("resolve_data", "lookup_object", "transform_object"),
    *("load_bytes", "resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor"),
)


class StoreWriter(StorageWriter):
    """Makes each `dcp.save` or `dcp.async_save` one version of `key`.

    The nesting is DCP's: dict keys become strings, and empty dicts are dropped. The `Metadata`
    that DCP returns lists no entries; `ts.stat` does. A `checkpoint_id` replaces the key.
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

    def reset(self, checkpoint_id: _CheckpointId | None = None) -> None:
        if checkpoint_id is not None:
            self._key = check_key(os.fspath(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: _CheckpointId) -> bool:
        return False  # a key looks like a path, so DCP must never pick the store by itself

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidValueError(
                f"{label(self._key)}: with use_collectives=False the ranks cannot agree on a "
                "version; use ts.put_state_dict, which needs no collective"
            )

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
        source = _plain_planner(self._key, planner, DefaultSavePlanner)
        state = source.state_dict
        if source.flatten_state_dict:
            leaves = {source.mappings.get(name, (name,)): value for name, value in state.items()}
            state = {name: _with_lists(value) for name, value in _nested(leaves).items()}
        version, writers = plan.storage_data
        _finish_device_work(walk(state))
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
        return _done([WriteResult(MetadataIndex(self._key), 0, number)])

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


class _Outline(NamedTuple):
    """A version, with meta tensors in place of its tensors."""

    version: int
    state: dict[Any, Any]
    unread: set[Path]  # the entries that are tensors, or may hold some
    leaves: dict[str, Any]  # by DCP's names
    mappings: dict[str, Path]


class StoreReader(StorageReader):
    """Has all ranks of a `dcp.load` read one version of `key`: the newest, or `version`.

    A load that fails may keep its version pinned until the reader is dropped or used again.
    A `checkpoint_id` replaces the key.
    """

    def __init__(
        self, key: str, *, store_name: str = DEFAULT_STORE, version: int | None = None
    ) -> None:
        self._key = check_key(key)
        self._store_name = check_key(store_name, "store_name")
        self._version = check_version(version)
        self._pins: list[Pinned] = []
        weakref.finalize(self, _release, self._pins).atexit = False

    def reset(self, checkpoint_id: _CheckpointId | None = None) -> None:
        if checkpoint_id is not None:
            self._key = check_key(os.fspath(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: _CheckpointId) -> bool:
        return False

    # With a parameter named kwargs, DCP would try again after an error, and without collectives.
    def read_metadata(self, *args: Any, **options: Any) -> Metadata:
        self._outline = bridge.block(self._pin_and_outline())
        described = {name: _describe(value) for name, value in self._outline.leaves.items()}
        return Metadata(described, planner_data=self._outline.mappings)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, items=[], storage_data=self._outline.version)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        pinned = {plan.storage_data for plan in plans}
        return [replace(plan, storage_data=pinned) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        version = max(plan.storage_data)
        # If a put came between the ranks' pins, others rely on ours, and DCP never tells a reader
        # that all are done. That pin lasts until the reader is dropped or used again.
        is_relied_on = len(plan.storage_data) > 1 and version == self._outline.version
        try:
            target = _plain_planner(self._key, planner, DefaultLoadPlanner)
            _finish_device_work(target.state_dict.values())
            bridge.block(self._read(version, target))
        finally:
            if not is_relied_on:
                _release(self._pins)
        return _done(None)

    async def _pin_and_outline(self) -> _Outline:
        _release(self._pins)
        self._pins.append(Pinned(self._store_name, self._key, self._version))
        with NamingErrors([self._key]):
            return await self._read_outline(await bridge.run(self._pins[0].acquire()))

    async def _read_outline(self, version: int) -> _Outline:
        async with Snapshot(self._store_name, [self._key], version) as snapshot:
            [[held]] = snapshot.candidates
            root = held.contents.entries[()].cohort
            if root.kind not in (Kind.DICT, Kind.ORDERED_DICT):
                raise InvalidTypeError(
                    f"{label(self._key)} holds {root.description}, not a state dict; use ts.get"
                )
            filling, nodes = Filling(snapshot), []
            for path in held.contents.below(()):
                cohort = held.contents.entries[path].cohort
                if cohort.kind >= 0:
                    meta = torch.empty(cohort.group.layout.shape, dtype=cohort.dtype, device="meta")
                    nodes.append(Node(path, None, meta))
                else:  # DCP names the items of any mapping, also of one stored as an object
                    value = filling.new_object(held, path) if cohort.kind == Kind.OBJECT else None
                    nodes.append(Node(path, Kind(cohort.kind), value))
            await filling.run()
        state = unflatten(Node(path, kind, filling.resolve(value)) for path, kind, value in nodes)
        namer = DefaultSavePlanner(flatten_sharded_tensors=False)
        namer.set_up_planner(state)
        unread = {node.path for node in nodes if node.kind is not Kind.OBJECT}
        return _Outline(version, state, unread, namer.state_dict, namer.mappings)

    async def _read(self, version: int, planner: DefaultLoadPlanner) -> None:
        outline = self._outline
        if outline.version != version:
            outline = await self._read_outline(version)
        paths: dict[str, Path] = {}
        tensors: dict[Path, Any] = {}
        for name, value in planner.state_dict.items():
            if name in outline.leaves:
                paths[name] = path = _real_path(outline.state, outline.mappings[name])
                is_unread, stored = path in outline.unread, outline.leaves[name]
                _check_match(label(self._key, path), value, stored, is_unread)
                if is_unread:
                    tensors[path] = value if isinstance(value, torch.Tensor) else None
            elif not planner.allow_partial_load:
                raise NotFoundError(f"{label(self._key)} has no {name!r} in version {version}")
        read = _nested(tensors)
        if read:
            await get_state_dict(self._key, read, False, self._store_name, version=version)
        for name, path in paths.items():
            if not isinstance(planner.state_dict[name], torch.Tensor):
                source, at = _slot(read if path in tensors else outline.state, path)
                place = planner.mappings.get(name, (name,))
                container, last = _slot(planner.original_state_dict, place)
                container[last] = source[at]


def _plain_planner(key: str, planner: object, default: type) -> Any:
    if not isinstance(planner, default):
        problem = f"is no {default.__name__}"
    elif changed := [
        hook
        for hook in _BYPASSED_HOOKS
        if hasattr(default, hook) and getattr(type(planner), hook) is not getattr(default, hook)
    ]:
        problem = f"overrides {', '.join(changed)}"
    else:
        return planner
    raise InvalidTypeError(
        f"{label(key)}: {type(planner).__name__} {problem}, but the store moves whole entries; "
        f"subclass {default.__name__} and change the state dict in set_up_planner"
    )


def _check_match(what: str, wanted: object, stored: object, is_unread: bool) -> None:
    if isinstance(wanted, torch.Tensor):
        if not (is_unread and isinstance(stored, torch.Tensor)):
            raise InvalidTypeError(
                f"{what} is stored as an object, or inside one, but the destination is a tensor; "
                "use ts.get_state_dict"
            )
    elif any(map(is_dtensor, walk(wanted))):
        raise InvalidTypeError(
            f"{what}: DCP replaces a tuple whole, so its DTensors would be lost; use a list"
        )


def _describe(value: object) -> TensorStorageMetadata | BytesStorageMetadata:
    if not isinstance(value, torch.Tensor):
        return BytesStorageMetadata()
    whole = ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
    return TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [whole])


def _nested(leaves: Mapping[Path, object]) -> dict[Any, Any]:
    root: dict[Any, Any] = {}
    for (*parents, last), value in leaves.items():
        container = root
        for name in parents:
            container = container.setdefault(name, {})
        container[last] = value
    return root


def _with_lists(value: Any) -> Any:
    """In DCP's paths an int indexes a list, and no leaf is a dict."""
    if type(value) is not dict:
        return value
    if all(type(name) is int for name in value):
        return [_with_lists(value.get(index)) for index in range(max(value) + 1)]
    return {name: _with_lists(child) for name, child in value.items()}


def _real_path(container: Any, path: Path) -> Path:
    """DCP spells every dict key as a string."""
    names = []
    for name in path:
        if isinstance(container, Mapping) and name not in container:
            name = next(each for each in container if str(each) == name)
        names.append(name)
        container = container[name]
    return tuple(names)


def _slot(container: Any, path: Path) -> tuple[Any, Any]:
    """The container that holds the end of a path, and its key there."""
    *parents, last = _real_path(container, path)
    for name in parents:
        container = container[name]
    return container, last


def _finish_device_work(values: Iterable[object]) -> None:
    """The copies start on another thread, which does not know this one's streams."""
    for device in {v.device for v in values if isinstance(v, torch.Tensor) and v.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def _release(pins: list[Pinned]) -> None:
    while pins:
        pins.pop().release_later()


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
