"""The entry point of every get. `get`, `get_batch`, `get_state_dict` and `view` call `get_values`.

Each rank takes these steps by itself, with no collective. `_Get._attempt` runs steps 2 to 6.

1. Unwrap (`_Get._unwrap`). Each destination tensor becomes this rank's local tensor and its layout,
   which gives the region of the global tensor that the rank wants.
2. Look up (`Snapshot._open` in `snapshot.py`). The controller returns the version's parts: each
   one's schema, its writer's mesh coordinates, and its extents. It keeps that version until the get
   ends, even if newer ones are put.
3. Match (`_locate`, then `_bind`). Each destination tensor is paired with a stored entry, by
   `_state` for a state dict. `ReadCollector.into` in `reads.py` checks its shape and dtype,
   and records a read of its region. With no destination, `new_tensor` allocates a CPU tensor for
   the whole entry. Mismatched names, shapes and dtypes raise here, before anything is written.
4. Plan (`ReadCollector.run` calls `Source.read`, which leads to `Snapshot._plan`). The planner, in
   `meshstore_core/planner/reads.py`, intersects the wanted regions with those that the writers put,
   and makes one copy plan for each volume. All resharding happens here: the store keeps the shards
   as they were put, and never assembles the global tensor.
5. Copy (`Snapshot._fetch_from`, then `VolumeConnections.read` in `client/volumes.py`). The reader
   leases the extents, and a transport runs the plan: straight from the volume's memory on the same
   host, and through a socket otherwise (see `transports`). Tensors on a GPU, or that need a cast,
   pass through staging buffers.
6. Finish. The controller is told that the get is done, and the returned containers are built.
   Optimizers and the like have their `load_state_dict` called, and so do modules that override it
   or have load hooks (`_state`). Other modules have been filled in place.

A generator gets the same names into the same tensors at every step, so such a get is remembered,
and its repeats skip steps 1 and 3: see "Repeats" below. Plans are cached too.

Steps 2, 4 and 5 run on the client's own event loop (`client/bridge.py`), with large copies on
worker threads. Code that may call the user's hooks runs on the caller's thread. Only a container
can have hooks, so with no container steps 3 and 6 run on the client's loop too. Small values come
with the lookup, and if the calling thread can make that itself, the whole get stays there.
"""

import asyncio
import weakref
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from msgspec import Struct

from meshstore._arguments import check_version
from meshstore._tensors.client import bridge
from meshstore._tensors.client.connection import RestartError
from meshstore._tensors.dtensor.modes import has_modes, plain_torch, profiler_range
from meshstore._tensors.dtensor.tensors import (
    Local,
    Unwrapper,
    gathered_parameters,
    plain_shares,
    shares_to_fill,
    simulated_ranks,
    with_box,
)
from meshstore._tensors.transports.staging import Streams
from meshstore._tensors.values.naming import NamingErrors, listed, warn_caller
from meshstore_core.caches import BoundedCache
from meshstore_core.errors import InvalidTypeError, NotFoundError, StoreError
from meshstore_core.planner.contents import Contents
from meshstore_core.regions import Layout
from meshstore_core.schema import Kind, Path, label

from .names import EntryName, find_entry
from .reads import ReadCollector, Result
from .snapshot import CACHED_BYTES, OvertakenError, Prepared, Snapshot
from .source import HeldVersion, Source


class Container(Protocol):
    """A destination of many entries. `_state/destination.py` has it, and explains each method."""

    tensors: list[torch.Tensor]
    has_only_tensors: bool

    @property
    def value(self) -> object: ...

    def repeat_key(self) -> tuple[object, ...] | None: ...

    def unwrap(self, unwrappers: list[Unwrapper]) -> None: ...

    def on_devices(self) -> Iterable[torch.Tensor]: ...

    async def prepare(self, collector: ReadCollector, version: HeldVersion, root: Path) -> None: ...

    def bind(self, collector: ReadCollector, version: HeldVersion, root: Path) -> Result: ...

    def take_warnings(self) -> list[Warning]: ...


class GetRequest(Struct, gc=False):
    """One key of a get, and its destination: a tensor, a container, or neither."""

    key: str
    tensor: Any = None
    container: Container | None = None
    box: Layout | None = None  # from `tensor_slice_spec`
    entry: EntryName | None = None
    is_state_dict: bool = False
    shares: list[Local] | None = None  # this rank's data of `tensor`, once it is unwrapped

    @property
    def has_destination(self) -> bool:
        return self.tensor is not None or self.container is not None


async def get_values(
    store_name: str,
    requests: list[GetRequest],
    version: int | None,
    view: bool = False,
    source: Source | None = None,
) -> list[Any]:
    """Read each request's key, and return the filled destinations or the new values.

    With `view`, new tensors lie in the volumes' memory where possible. A `source`, such as a
    checkpoint's files, is read in place of the store.
    """
    keys = [request.key for request in requests]
    with NamingErrors(keys), profiler_range("meshstore::get"):
        get = _Get(store_name, keys, requests, check_version(version), view, source)
        if all(request.shares and _is_outside_mesh(request.shares) for request in requests):
            return [request.tensor for request in requests]
        if get.try_shortcut():
            await asyncio.sleep(0)  # or a loop of gets would starve the caller's other tasks
            values = await get.run()
            get.emit_warnings()
            return values
        if get.has_containers:
            return await get.run()
        # Without containers no hook of the caller's can run, so the whole get moves to the client's
        # loop. That saves a change of thread for each step.
        values = await bridge.run(get.run())
        get.emit_warnings()
        return values


class _Get:
    """The state of one call of `get_values`."""

    def __init__(
        self,
        store_name: str,
        keys: list[str],
        requests: list[GetRequest],
        version: int | None,
        view: bool,
        source: Source | None,
    ) -> None:
        self._store_name, self._keys, self._version = store_name, keys, version
        self._requests, self._view, self._source = requests, view, source
        self._filled = [request for request in requests if request.has_destination]
        self.has_containers = any(request.container for request in self._filled)
        self._warnings: list[Warning] = []
        self._has_warned = False
        self._streams: Streams | None = None
        self._opened: Snapshot | None = None  # for the first attempt
        self._fingerprint = None
        if len(requests) == 1 and requests[0].container and source is None:
            container = requests[0].container
            self._fingerprint = fingerprint(container.repeat_key(), container.tensors)
        self._repeat = recall(self._fingerprint)
        if self._repeat is None:
            self._unwrap()

    def try_shortcut(self) -> bool:
        """Return whether the values are small, and this thread now has their bytes."""
        # New tensors must not be made under the caller's modes.
        if self._source is not None or has_modes() or torch.is_inference_mode_enabled():
            return False
        self._opened = Snapshot(self._store_name, self._keys, self._version)
        return self._opened.try_shortcut()

    async def run(self) -> list[Any]:
        """Run the get, and start again if its version vanishes or its store restarts."""
        has_written = False
        while True:
            source = self._source or self._opened
            if source is None:
                source = Snapshot(self._store_name, self._keys, self._version)
            self._opened = None
            try:
                if self._repeat is None:
                    return await self._attempt(source)
                if await bridge.run(self._try_to_repeat(source, self._repeat)):
                    return [
                        request.container.value for request in self._filled if request.container
                    ]
                self._repeat = None
            except StoreError as error:
                has_written |= source.has_written and bool(self._filled)
                # A get with `version=` is not retried, as that number may mean other weights in a
                # new store.
                can_start_over = self._version is None and self._source is None
                if isinstance(error, OvertakenError | RestartError) and can_start_over:
                    continue
                error.has_written = has_written
                if has_written:
                    error.args = (
                        f"{error} (The copy had begun, so the destination is undefined. Do not use "
                        "it until a get succeeds.)",
                    )
                raise

    def emit_warnings(self) -> None:
        """Emit the collected warnings. Call it on the caller's thread, to name the right line."""
        while self._warnings:
            self._has_warned = True
            warn_caller(self._warnings.pop(0))

    def _unwrap(self) -> Streams:
        """Find this rank's local tensors in the destinations, and record their GPU streams."""
        tensors = []
        for request in self._filled:
            if request.container:
                tensors += request.container.tensors
            else:
                tensors.append(request.tensor)
        unwrappers = [Unwrapper(rank) for rank in simulated_ranks(tensors)]
        local_tensors: list[torch.Tensor] = []
        with plain_torch():
            for request in self._filled:
                if request.container:
                    request.container.unwrap(unwrappers)
                    local_tensors += request.container.on_devices()
                    continue
                shares = shares_to_fill(unwrappers, request.key, (), request.tensor)
                if request.box is not None:
                    shares = [with_box(share, request.box, label(request.key)) for share in shares]
                request.shares = shares
                local_tensors += [share.tensor for share in shares]
        self._streams = Streams(local_tensors)
        return self._streams

    async def _attempt(self, source: Source) -> list[Any]:
        """Look the versions up, match the destinations with them, and copy."""
        async with source:
            places = list(map(_locate, self._requests, source.candidates))
            collector = ReadCollector(source, self._streams or self._unwrap())
            if self._view:
                await collector.use_views(*places[0])
            for request, place in zip(self._requests, places, strict=True):
                if request.container:
                    await request.container.prepare(collector, *place)
            values = []
            with plain_torch():
                for request, (version, root) in zip(self._requests, places, strict=True):
                    values.append(_bind(request, version, root, collector))
                collector.settle()
            self._collect_warnings(collector)
            await collector.run()
        values = [value.result() if type(value) is _Later else value for value in values]
        self._collect_warnings(collector)
        if places:
            self._remember(collector, *places[0])
        return values

    def _remember(self, collector: ReadCollector, version: HeldVersion, root: Path) -> None:
        """Keep this get for a repeat, if all that it did was to copy into the caller's tensors."""
        container, source = self._requests[0].container, collector.source
        now = self._fingerprint
        if now is None or container is None or self._has_warned:
            return
        if container.has_only_tensors and collector.is_one_copy:
            assert isinstance(source, Snapshot) and source.last_copy is not None
            distinct = {id(mesh): mesh for mesh in now.meshes}
            meshes = list(map(weakref.ref, distinct.values()))
            repeat = Repeat(version.contents, root, source.last_copy, now.facts, now.specs, meshes)
            _repeats.put(now.key, repeat, version.contents.nbytes + 1000 * len(now.tensors))

    async def _try_to_repeat(self, source: Source, repeat: "Repeat") -> bool:
        """Run an earlier get's reads again. Return False if the version is laid out otherwise."""
        assert isinstance(source, Snapshot) and self._fingerprint is not None
        async with source:
            version, root = _locate(self._requests[0], source.candidates[0])
            if repeat.contents is not version.contents or repeat.root != root:
                return False
            torch.autograd.graph.increment_version(self._fingerprint.tensors)
            await source.fetch(repeat.reads, [version], self._fingerprint.tensors)
            return True

    def _collect_warnings(self, collector: ReadCollector) -> None:
        for request in self._filled:
            if request.container:
                self._warnings += request.container.take_warnings()
        if collector.reencoded:
            self._warnings.append(
                UserWarning(
                    f"{listed(list(dict.fromkeys(collector.reencoded)), 8)}: the stored codes do "
                    "not fit the destination's tensor subclass or its shards, so the values are "
                    "encoded anew, which may round differently."
                )
            )
            collector.reencoded.clear()
        if self.has_containers:
            self.emit_warnings()


class _Later(Struct, gc=False):
    """A value that can be built only after the reads have run."""

    result: Result


def _is_outside_mesh(shares: list[Local]) -> bool:
    return all(share.coordinate is None for share in shares)


def _locate(request: GetRequest, candidates: list[HeldVersion]) -> tuple[HeldVersion, Path]:
    """Return the version that a request reads, and the path of the wanted entry in it.

    `candidates` has the key's own version if the key exists. Otherwise a key such as "model/w" may
    mean the entry "w" of the key "model", and it has the versions of all such shorter keys.
    """
    version = candidates[0]
    path: Path = ()
    if version.is_of(request.key):
        if request.entry is not None:
            version, path = find_entry([(version, request.entry)], request.key)
    elif request.entry is None:
        options = [(other, request.key[len(other.manifest.key) + 1 :]) for other in candidates]
        version, path = find_entry(options, request.key)
    else:
        raise NotFoundError(
            f"{label(request.key)} is not in the store; ts.keys() lists the keys that are."
        )
    if request.is_state_dict:
        info = version.contents.entries[path].info
        if info.kind not in (Kind.DICT, Kind.ORDERED_DICT):
            raise InvalidTypeError(
                f"{label(request.key)} holds {info.description}, not a state dict; use ts.get"
            )
    return version, path


def _bind(
    request: GetRequest, version: HeldVersion, root: Path, collector: ReadCollector
) -> object:
    """Add a request's reads to the collector, and return its value or a `_Later` for it."""
    if request.shares is not None:
        for share in request.shares:
            collector.into(version, root, share, (request.key,))
        return request.tensor
    if request.container:
        return _Later(request.container.bind(collector, version, root))
    if request.box is None and not version.contents.entries[root].info.is_tensor:
        return _Later(collector.new_value(version, root))
    return collector.new_tensor(version, root, request.box)


# Repeats
#
# Unwrapping and matching take some tens of microseconds for each tensor, which is as long as the
# copy for tensors under a megabyte. So a get whose reads all went straight into the caller's memory
# is remembered under its `Fingerprint`. A later get with an equal fingerprint, of a version with
# the same `Contents`, would pass the same checks and make the same reads.
#
# The remembered reads hold raw addresses, and keep no tensor alive. Writing to them is safe because
# the addresses are part of the fingerprint, just taken from tensors that the caller holds.

# What the checks of a get look at in each local tensor. The address must come first.
_FACTS = (
    torch.Tensor.data_ptr,
    torch.Tensor.stride,
    torch.Tensor.is_conj,
    torch.Tensor.is_neg,
    attrgetter("shape", "dtype", "is_cpu"),
)


class _RepeatKey(Struct, frozen=True, cache_hash=True, gc=False):
    call: tuple[object, ...]
    addresses: tuple[object, ...]


class Fingerprint(NamedTuple):
    """Everything about a destination that the checks of a get depend on."""

    key: _RepeatKey
    facts: list[object]  # what is compared but need not be hashed
    tensors: list[torch.Tensor]  # this rank's local tensors
    specs: list[Any]  # objects whose ids are among the facts
    meshes: list[Any]


class Repeat(NamedTuple):
    """A remembered get: the reads that it made, and the conditions under which they apply."""

    contents: Contents
    root: Path
    reads: Prepared
    facts: list[object]
    specs: list[Any]  # kept, so that no other object can have their ids
    meshes: list["weakref.ref[Any]"]


_repeats = BoundedCache[_RepeatKey, Repeat](CACHED_BYTES)


def fingerprint(call: tuple[object, ...] | None, values: list[torch.Tensor]) -> Fingerprint | None:
    """Fingerprint a destination, or return None if its tensors need the full checks every time.

    `call` has the get's other arguments, from `Destination.repeat_key`.
    """
    if not call or gathered_parameters():
        return None
    shares = plain_shares(values)
    if shares is None:
        return None
    tensors, specs, meshes = shares
    try:
        addresses, *facts = (tuple(map(fact, tensors)) for fact in _FACTS)
        storage_sizes = [tensor.untyped_storage().nbytes() for tensor in tensors]
    except RuntimeError:  # as for a sparse tensor, which the full checks then report
        return None
    ids = list(map(id, chain(specs, meshes)))
    kinds = list(map(type, values))
    key = _RepeatKey(call, addresses)
    return Fingerprint(key, [facts, storage_sizes, ids, kinds], tensors, specs, meshes)


def recall(now: Fingerprint | None) -> Repeat | None:
    """Return the remembered get that has this fingerprint, if there is one."""
    if now is None:
        return None
    repeat = _repeats.get(now.key)
    if repeat is None or repeat.facts != now.facts:
        return None
    if any(mesh() is None for mesh in repeat.meshes):  # another mesh may have its id by now
        return None
    return repeat
