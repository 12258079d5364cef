"""The get path. Every get of the API comes through `get_values`, in four steps:

1. Unwrap each destination to this rank's plain tensors and their layouts.
2. Hold the keys' versions (`snapshot.py`).
3. Match each destination with what is stored (`matching.py` for a state dict), and collect the
   reads (`reads.py`). Whatever can be wrong with the call shows here, before any write.
4. Run the reads as one copy plan, and hand live objects their state (`stateful.py`).

A get that is just like an earlier one skips steps 1 and 3 (`get.py`).
"""

import weakref
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from meshstore_core.caches import BoundedCache
from meshstore_core.errors import InvalidTypeError, NotFoundError, StoreError
from meshstore_core.planner.contents import Contents
from meshstore_core.regions import Layout
from meshstore_core.schema import Kind, Path, label

from .._arguments import check_version
from .._client import bridge
from .._client.connection import RestartError
from .._dtensor.modes import plain_torch, profiler_range
from .._dtensor.tensors import Local, Unwrapper, gathered_parameters, plain_shares, simulated_ranks
from .._transports.staging import Streams
from .._values.naming import NamingErrors, warn_caller
from .._values.shares import with_box
from .matching import Destination, shares_to_fill
from .names import EntryName, find_entry, listed
from .reads import ReadCollector
from .snapshot import CACHED_BYTES, HeldVersion, OvertakenError, Prepared, Snapshot


class GetRequest(Struct, gc=False):
    """One key of a get, and where its value is to go: a tensor, a container, or neither."""

    key: str
    tensor: Any = None
    container: Destination | None = None
    box: Layout | None = None
    entry: EntryName | None = None
    is_state_dict: bool = False
    shares: list[Local] | None = None  # of the tensor, once it is unwrapped


async def get_values(
    store_name: str,
    wants: list[GetRequest],
    version: int | None,
    view: bool = False,
    snapshot: Snapshot | None = None,
) -> list[Any]:
    """A `snapshot` that is given stands in for the store, as a checkpoint's does."""
    keys = [want.key for want in wants]
    with NamingErrors(keys), profiler_range("meshstore::get"):
        get = _Get(store_name, keys, wants, check_version(version), view, snapshot)
        if all(want.shares and _is_outside_mesh(want.shares) for want in wants):
            return [want.tensor for want in wants]
        if get.has_containers:
            return await get.run()
        # Nothing here runs the caller's code, so the client's loop can do it all in one visit.
        values = await bridge.run(get.run())
        get.tell_troubles()
        return values


class _Get:
    def __init__(
        self,
        store_name: str,
        keys: list[str],
        wants: list[GetRequest],
        version: int | None,
        view: bool,
        snapshot: Snapshot | None,
    ) -> None:
        self._snapshot = snapshot
        self._arguments = store_name, keys, version
        self._wants = wants
        self._view = view
        self._warnings: list[Warning] = []
        self._has_warned = False
        self._filled = filled = [w for w in wants if w.tensor is not None or w.container]
        self.has_containers = any(want.container for want in filled)
        self._streams: Streams | None = None
        self._fingerprint = self._repeat = None
        container = wants[0].container if len(wants) == 1 and snapshot is None else None
        if container and (outline := container.outline()):
            self._fingerprint = fingerprint(outline, container.tensors)
            self._repeat = self._fingerprint and recall(self._fingerprint)
        if not self._repeat:
            self._unwrap()

    async def run(self) -> list[Any]:
        has_written = False
        while True:
            snapshot = self._snapshot or Snapshot(*self._arguments)
            try:
                if not (self._repeat and self._fingerprint):
                    return await self._attempt(snapshot)
                if await bridge.run(self._try_to_repeat(snapshot, self._repeat, self._fingerprint)):
                    return [want.container and want.container.value for want in self._wants]
                self._repeat = None
            except StoreError as error:
                has_written |= snapshot.has_written and bool(self._filled)
                # Not with `version=`: the same number may be other weights in a new store.
                if isinstance(error, OvertakenError | RestartError) and self._arguments[2] is None:
                    continue
                if has_written:
                    error.args = (
                        f"{error} (The copy had begun, so the destination is undefined.)",
                    )
                raise

    def tell_troubles(self) -> None:
        """On the caller's thread."""
        while self._warnings:
            self._has_warned = True
            warn_caller(self._warnings.pop(0))

    def _unwrap(self) -> Streams:
        filled = self._filled
        tensors = [t for w in filled for t in (w.container.tensors if w.container else [w.tensor])]
        unwrappers = [Unwrapper(rank) for rank in simulated_ranks(tensors)]
        with plain_torch():
            for want in filled:
                if want.container:
                    want.container.unwrap(unwrappers)
                else:
                    want.shares = shares_to_fill(unwrappers, want.key, (), want.tensor)
                    if want.box is not None:
                        want.shares = [with_box(s, want.box, label(want.key)) for s in want.shares]
        self._streams = Streams(chain.from_iterable(map(_on_devices, filled)))
        return self._streams

    async def _attempt(self, snapshot: Snapshot) -> list[Any]:
        async with snapshot:
            places = list(map(_locate, self._wants, snapshot.candidates))
            filling = ReadCollector(snapshot, self._streams or self._unwrap())
            if self._view:
                await filling.use_views(*places[0])
            for want, place in zip(self._wants, places, strict=True) if self.has_containers else ():
                if want.container:
                    await want.container.prepare(filling, *place)
            with plain_torch():
                values = [_bind(w, *at, filling) for w, at in zip(self._wants, places, strict=True)]
                filling.settle()
            self._note_troubles(filling)
            await filling.run()
        values = [value() if type(value) is _Later else value for value in values]
        self._note_troubles(filling)
        container, reads = self._wants[0].container, snapshot.last_direct
        is_repeatable = container and container.has_only_tensors and filling.has_one_pass
        if self._fingerprint and reads and is_repeatable and not self._has_warned:
            remember(self._fingerprint, places[0][0].contents, places[0][1], reads)
        return values

    async def _try_to_repeat(
        self, snapshot: Snapshot, repeat: "Repeat", now: "Fingerprint"
    ) -> bool:
        async with snapshot:
            held, root = _locate(self._wants[0], snapshot.candidates[0])
            if repeat.contents is not held.contents or repeat.root != root:
                return False
            torch.autograd.graph.increment_version(now.tensors)
            await snapshot.read_again(repeat.reads, held, now.tensors)
            return True

    def _note_troubles(self, filling: ReadCollector) -> None:
        for want in self._filled:
            if want.container:
                self._warnings += want.container.take_warnings()
        for trouble, names in filling.troubles.items():
            names = [name or "the value" for name in dict.fromkeys(names)]
            what = label(self._wants[0].key) if len(self._wants) == 1 else "a batch"
            self._warnings.append(UserWarning(f"{what}: {trouble}: {listed(names, 8)}."))
        filling.troubles.clear()
        if self.has_containers:
            self.tell_troubles()


class _Later(Struct, gc=False):
    """A value that is known once the filling has run."""

    result: Any

    def __call__(self) -> object:
        return self.result()


def _on_devices(want: GetRequest) -> Iterable[torch.Tensor]:
    return want.container.on_devices() if want.container else [s.tensor for s in want.shares or ()]


def _is_outside_mesh(shares: list[Local]) -> bool:
    return all(share.coordinate is None for share in shares)


def _locate(want: GetRequest, candidates: list[HeldVersion]) -> tuple[HeldVersion, Path]:
    """The version and the entry that the key, and `entry=`, name."""
    first = candidates[0]
    if first.manifest.key == want.key:
        if want.entry is None and not want.is_state_dict:
            return first, ()
        found = (first, ()) if want.entry is None else find_entry([(first, want.entry)], want.key)
    elif want.entry is None:
        options = [(held, want.key[len(held.manifest.key) + 1 :]) for held in candidates]
        found = find_entry(options, want.key)
    else:
        raise NotFoundError(f"{label(want.key)} is not in the store; ts.keys() lists what is.")
    alike = found[0].contents.entries[found[1]].alike
    if want.is_state_dict and alike.kind not in (Kind.DICT, Kind.ORDERED_DICT):
        raise InvalidTypeError(
            f"{label(want.key)} holds {alike.description}, not a state dict; use ts.get"
        )
    return found


def _bind(want: GetRequest, held: HeldVersion, root: Path, filling: ReadCollector) -> object:
    if want.shares is not None:
        for share in want.shares:
            filling.into(held, root, share, (want.key,))
        return want.tensor
    if want.container:
        return _Later(want.container.bind(filling, held, root))
    if want.box is None and held.contents.entries[root].alike.kind < 0:
        return _Later(filling.new_value(held, root))
    return filling.new_tensor(held, root, want.box)


# Lets a get that repeats an earlier one go straight to its copy.
#
# A generator gets the same names into the same tensors at every step. Unwrapping and matching them
# takes Python some tens of microseconds each, which for tensors of under a megabyte is as long as
# the
# copy. So a get whose reads all went straight into the caller's memory leaves them here, under a
# fingerprint of everything that its checks looked at. A later get with an equal fingerprint, of a
# version with the same contents, would pass those checks and make those reads.
#
# Nothing here keeps a tensor alive. The addresses are safe to write to because they are part of the
# fingerprint, which was just taken from tensors that the caller holds.


_FACTS = (
    torch.Tensor.data_ptr,
    torch.Tensor.stride,
    torch.Tensor.is_conj,
    torch.Tensor.is_neg,
    attrgetter("shape", "dtype", "is_cpu"),
)


class _Key(Struct, frozen=True, cache_hash=True, gc=False):
    call: tuple[object, ...]
    addresses: tuple[object, ...]


class Fingerprint(NamedTuple):
    key: _Key
    facts: list[object]  # the rest, which is compared but need not be hashed
    tensors: list[torch.Tensor]  # this rank's plain ones
    specs: list[Any]  # objects whose ids are among the facts
    meshes: list[Any]


class Repeat(NamedTuple):
    contents: Contents
    root: Path
    reads: Prepared
    facts: list[object]
    specs: list[Any]  # kept, so that no other object can have their ids
    meshes: list["weakref.ref[Any]"]


_repeats = BoundedCache[_Key, Repeat](CACHED_BYTES)


def fingerprint(call: tuple[object, ...], values: list[torch.Tensor]) -> Fingerprint | None:
    """`call` is all about the get but its tensors. None if any tensor needs more than a look."""
    if (found := plain_shares(values)) is None or gathered_parameters():
        return None
    tensors, specs, meshes = found
    try:
        addresses, *facts = (tuple(map(fact, tensors)) for fact in _FACTS)
        held = [tensor.untyped_storage().nbytes() for tensor in tensors]
    except RuntimeError:  # sparse, say; the usual checks will name it
        return None
    ids = list(map(id, chain(specs, meshes)))
    kinds = list(map(type, values))
    return Fingerprint(_Key(call, addresses), [facts, held, ids, kinds], tensors, specs, meshes)


def recall(now: Fingerprint) -> Repeat | None:
    found = _repeats.get(now.key)
    is_same = (
        found and found.facts == now.facts and all(mesh() is not None for mesh in found.meshes)
    )
    return found if is_same else None


def remember(now: Fingerprint, contents: Contents, root: Path, reads: Prepared) -> None:
    meshes = list(map(weakref.ref, {id(mesh): mesh for mesh in now.meshes}.values()))
    repeat = Repeat(contents, root, reads, now.facts, now.specs, meshes)
    _repeats.put(now.key, repeat, contents.nbytes + 1000 * len(now.tensors))
