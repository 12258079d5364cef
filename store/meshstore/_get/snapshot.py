"""The get path: hold one moment of the store, plan each read, and copy from the nearest replica."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable

import torch
import xxhash
from msgspec import Struct, msgpack

from meshstore_core import host
from meshstore_core.errors import (
    DataLostError,
    NotFoundError,
    StoreError,
    UnknownSchemaError,
)
from meshstore_core.messages.records import Location, Manifest
from meshstore_core.messages.to_controller import Done, Lookup
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.planner.partial import source_reduction
from meshstore_core.regions import Region
from meshstore_core.schema import label
from meshstore_core.workers import in_thread, together

from .._client import bridge
from .._client.connection import RETRY_SECONDS, Connection, new_ticket
from .._client.stores import connection_to
from .._client.volumes import volumes_of
from .._transports import cuda
from .._transports.pieces import Piece
from .._values.reduction import divide, fold
from .contents import Contents, ContentsCache, Found, Holder

_decode_objects = msgpack.Decoder(list[bytes]).decode
_contents = ContentsCache()
# Hosts differ in their pick of replicas; the ranks of one agree, and so share their host's cache.
_SPREAD = xxhash.xxh32_intdigest(host.domain().encode())


class OvertakenError(NotFoundError):
    """The hold on a version was lost with a connection, and the version is gone."""


class Held(Struct, eq=False, gc=False):
    """One version of one key."""

    manifest: Manifest
    contents: Contents


class Read(Struct, gc=False):
    """Fill `tensor` with a region of a stored tensor."""

    held: Held
    entry: Found
    region: Region
    tensor: torch.Tensor


Pieces = dict[int, list[Piece]]  # by volume


class Snapshot:
    """`async with` holds the keys' versions. Its public methods may be awaited from any loop."""

    def __init__(self, store_name: str, keys: list[str], version: int | None) -> None:
        self.candidates: list[list[Held]] = []  # for each key, what it may name
        self.has_written = False
        self._started = time.monotonic()
        self._store_name = store_name
        self._lookup = Lookup(new_ticket(), keys, version)
        self._connection: Connection | None = None
        self._suspects: set[int] = set()

    async def __aenter__(self) -> "Snapshot":
        try:
            await bridge.run(self._open())
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._connection is not None:
            seconds = time.monotonic() - self._started if self.candidates else None
            bridge.post(self._connection.tell, Done(self._lookup.ticket, seconds))

    @property
    def connection(self) -> Connection:
        assert self._connection is not None
        return self._connection

    async def read(self, reads: list[Read]) -> None:
        if reads:
            await bridge.run(self._read(reads))

    async def read_objects(self, wanted: list[tuple[Held, Found]]) -> list[bytes]:
        """The pickles of object entries."""
        return await bridge.run(self._read_objects(wanted)) if wanted else []

    async def _open(self) -> None:
        self._connection = connection = await connection_to(self._store_name)
        await connection.freshen_volumes()
        manifests = await self._manifests()
        sources = {manifest.sources for each in manifests for manifest in each}
        contents = {each: found for each in sources if (found := _contents.get(each))}
        if unknown := sources - contents.keys():
            try:
                schemas = await connection.schemas({p.schema for each in unknown for p in each})
            except UnknownSchemaError:  # the controller restarted, and the version is gone
                return await self._open()
            contents.update({each: _contents.add(Contents(each, schemas)) for each in unknown})
        self.candidates = [[Held(one, contents[one.sources]) for one in each] for each in manifests]

    async def _manifests(self) -> list[list[Manifest]]:
        return await self.connection.call(self._lookup)

    async def _read(self, reads: list[Read]) -> None:
        partial = [read for read in reads if read.entry.cohort.group.layout.partial]
        if partial:
            reads = [read for read in reads if not read.entry.cohort.group.layout.partial]
        await self._fetch(lambda: self.pieces(reads, 0), is_destination=True)
        for read in partial:
            await self._reduce(read)

    async def _reduce(self, read: Read) -> None:
        """Fold the terms in their own dtype and order, so that every reader gets the same bits."""
        cohort, tensor = read.entry.cohort, read.tensor
        op, divisor = source_reduction(cohort.group.layout)
        total, term = (torch.empty(tensor.shape, dtype=cohort.dtype) for _ in range(2))
        for index in range(cohort.group.layout.terms):
            into = [Read(read.held, read.entry, read.region, term if index else total)]
            await self._fetch(lambda: self.pieces(into, index))  # noqa: B023
            if index:
                await in_thread(fold, op, total, term)
        self.has_written = True
        await in_thread(divide, total, divisor, tensor, cuda.order.get())

    async def _read_objects(self, wanted: list[tuple[Held, Found]]) -> list[bytes]:
        blobs: dict[tuple[Held, int], tuple[int, torch.Tensor]] = {}
        for held, (cohort, _) in wanted:
            if (held, cohort.first_part) not in blobs:
                size = held.manifest.stored[cohort.first_part].nbytes - cohort.objects_offset
                blob = torch.empty(size, dtype=torch.uint8)
                blobs[held, cohort.first_part] = cohort.objects_offset, blob

        def pieces() -> Pieces:
            found: Pieces = {}
            for (held, part), (offset, blob) in blobs.items():
                _, at = self.nearest(held, (Holder(part, 0, 0, 0),))
                piece = Piece(at.extent, offset, (1,), torch.uint8, (len(blob),), blob, (), offset)
                found.setdefault(at.volume, []).append(piece)
            return found

        await self._fetch(pieces)
        pickles = {key: _decode_objects(blob.numpy().data) for key, (_, blob) in blobs.items()}
        return [pickles[held, cohort.first_part][slots[0]] for held, (cohort, slots) in wanted]

    def pieces(self, reads: list[Read], term: int) -> Pieces:
        """Where the reads' bytes are, from the nearest replicas. On the client's loop only."""
        found: Pieces = defaultdict(list)
        # By id, for speed. A choice keeps its holders alive, or a later plan could reuse the id.
        chosen: dict[tuple[Held, int], tuple[Holder, Location, object]] = {}
        for read in reads:
            held, (cohort, slots), tensor = read.held, read.entry, read.tensor
            for holders, strides, boxes in cohort.plan(read.region)[term]:
                if len(holders) == 1:
                    holder, at = self.nearest(held, holders)
                elif choice := chosen.get((held, id(holders))):
                    holder, at, _ = choice
                else:
                    holder, at = self.nearest(held, holders)
                    chosen[held, id(holders)] = holder, at, holders
                base, dtype = holder.offset + slots[holder.member] * holder.pitch, cohort.dtype
                for offset, shape, corner in boxes:
                    piece = Piece(
                        at.extent, base + offset, strides, dtype, shape, tensor, corner, base
                    )
                    found[at.volume].append(piece)
        return found

    def nearest(self, held: Held, holders: tuple[Holder, ...]) -> tuple[Holder, Location]:
        stored, volumes = held.manifest.stored, self.connection.volumes
        locations = stored[holders[0].part].locations
        if len(holders) == len(locations) == 1 and locations[0].volume in volumes:
            return holders[0], locations[0]
        options = [(each, where) for each in holders for where in stored[each.part].locations]
        if not options:
            raise DataLostError(
                f"{label(held.manifest.key)}: version {held.manifest.version} was lost with its "
                "volume. Put it again; ts.initialize(replicas=2) keeps a second copy."
            )
        options = [each for each in options if each[1].volume in volumes]
        if self._suspects:
            options = [each for each in options if each[1].volume not in self._suspects] or options
        if len(options) == 1:
            return options[0]
        if not options:
            raise BrokenLinkError(
                f"{label(held.manifest.key)}: no volume that holds it can be reached"
            )
        here = volumes_of(self.connection).domain
        options = [o for o in options if volumes[o[1].volume].endpoint.domain == here] or options
        return options[_SPREAD % len(options)]

    async def _fetch(self, plan: Callable[[], Pieces], is_destination: bool = False) -> None:
        """Copy what `plan` lists. If a volume fails, plan again around it."""
        connection, deadline = self.connection, None
        while True:
            try:
                pieces = plan()
                self.has_written |= is_destination and bool(pieces)
                return await together(*(self._fetch_from(*each) for each in pieces.items()))
            except DataLostError:
                raise
            except (BrokenLinkError, NotFoundError):
                if deadline is not None:
                    if asyncio.get_running_loop().time() > deadline:
                        raise
                    await asyncio.sleep(RETRY_SECONDS)
                deadline = deadline or connection.deadline()
            await self._refresh()

    async def _fetch_from(self, volume: int, pieces: list[Piece]) -> None:
        connection = self.connection
        try:
            if volume not in connection.volumes:
                raise BrokenLinkError("a volume that holds it was lost")
            await volumes_of(connection).read(connection.volumes[volume], pieces)
        except StoreError:
            self._suspects.add(volume)
            raise

    async def _refresh(self) -> None:
        await self.connection.refresh_volumes()
        for before, now in zip(self.candidates, await self._manifests(), strict=True):
            current = {(each.key, each.life, each.version): each for each in now}
            for held in before:
                old = held.manifest
                if (old.key, old.life, old.version) not in current:
                    raise OvertakenError(
                        f"{label(old.key)}: version {old.version} was dropped while the connection "
                        "to the store was down. Hold it with ts.pin, or put with a larger keep=."
                    )
                held.manifest = current[old.key, old.life, old.version]
