"""The get path. Every get of the API comes through `get_values`, in four steps:

1. Unwrap each destination to this rank's plain tensors and their layouts.
2. Hold the keys' versions (`snapshot.py`).
3. Match each destination with what is stored (`matching.py` for a state dict), and collect the
   reads (`filling.py`). Whatever can be wrong with the call shows here, before any write.
4. Run the reads as one copy plan, and hand live objects their state (`live.py`).

A get that is just like an earlier one skips steps 1 and 3 (`repeats.py`).
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from msgspec import Struct

from meshstore_core.errors import InvalidTypeError, NotFoundError, StoreError
from meshstore_core.regions import Layout
from meshstore_core.schema import Kind, Path, label

from .._arguments import check_version
from .._client import bridge
from .._client.connection import RestartError
from .._dtensor.modes import plain_torch, profiler_range
from .._dtensor.tensors import Local, Unwrapper, simulated_ranks
from .._transports.staging import Streams
from .._values.naming import NamingErrors, warn_caller
from .._values.shares import with_box
from . import repeats
from .filling import Filling
from .matching import Destination, shares_to_fill
from .mismatch import listed
from .names import EntryName, find_entry
from .repeats import Fingerprint, Repeat
from .snapshot import Held, OvertakenError, Snapshot


class Want(Struct, gc=False):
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
    wants: list[Want],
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
        wants: list[Want],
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
            self._fingerprint = repeats.fingerprint(outline, container.tensors)
            self._repeat = self._fingerprint and repeats.recall(self._fingerprint)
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
            filling = Filling(snapshot, self._streams or self._unwrap())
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
            repeats.remember(self._fingerprint, places[0][0].contents, places[0][1], reads)
        return values

    async def _try_to_repeat(self, snapshot: Snapshot, repeat: Repeat, now: Fingerprint) -> bool:
        async with snapshot:
            held, root = _locate(self._wants[0], snapshot.candidates[0])
            if repeat.contents is not held.contents or repeat.root != root:
                return False
            torch.autograd.graph.increment_version(now.tensors)
            await snapshot.read_again(repeat.reads, held, now.tensors)
            return True

    def _note_troubles(self, filling: Filling) -> None:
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


def _on_devices(want: Want) -> Iterable[torch.Tensor]:
    return want.container.on_devices() if want.container else [s.tensor for s in want.shares or ()]


def _is_outside_mesh(shares: list[Local]) -> bool:
    return all(share.coordinate is None for share in shares)


def _locate(want: Want, candidates: list[Held]) -> tuple[Held, Path]:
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


def _bind(want: Want, held: Held, root: Path, filling: Filling) -> object:
    if want.shares is not None:
        for share in want.shares:
            filling.into(held, root, share, (want.key,))
        return want.tensor
    if want.container:
        return _Later(want.container.bind(filling, held, root))
    if want.box is None and held.contents.entries[root].alike.kind < 0:
        return _Later(filling.new_value(held, root))
    return filling.new_tensor(held, root, want.box)
