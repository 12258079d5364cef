"""From the store to a checkpoint. Volumes write the files; the caller writes what they cannot."""

import logging
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import torch

from meshstore_core.errors import StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.spans import Scrap, Span, Stretch
from meshstore_core.messages.to_volume import Export
from meshstore_core.planner.flat import flat_boxes
from meshstore_core.regions import local_shape, numel
from meshstore_core.schema import Kind, label
from meshstore_core.strides import distance, rows
from meshstore_core.workers import together

from .._client import bridge
from .._client.volumes import volumes_of
from .._dtensor.modes import plain_torch
from .._get.contents import Found
from .._get.snapshot import Held, Read, Snapshot
from .._transports.pieces import Piece
from .._values import objects
from .model import Item, Tensor
from .plain_values import to_json
from .writing import File, Progress, Section, write_checkpoint, write_file

logger = logging.getLogger("meshstore")

SLOWEST_DISK = 5e6  # bytes a second: a volume's write or fsync is given this long, and the timeout


async def save_version(
    snapshot: Snapshot, held: Held, target: Path, allow_pickle: bool, progress: Progress
) -> None:
    entries = held.contents.entries
    tensors = {
        entry: Tensor(entry.cohort.group.dtype, entry.cohort.group.layout.shape)
        for entry in entries.values()
        if entry.cohort.kind >= 0
    }
    paths = [path for path, entry in entries.items() if entry.cohort.kind == Kind.OBJECT]
    pickles = await snapshot.read_objects([(held, entries[path]) for path in paths])
    values = {}
    with plain_torch():
        for path, pickled in zip(paths, pickles, strict=True):
            what = label(held.manifest.key, path)
            values[path] = to_json(objects.loads(pickled, what), what, allow_pickle)
    items = [
        Item(path, None, tensors[entry])
        if entry in tensors
        else Item(path, Kind(entry.cohort.kind), values.get(path))
        for path, entry in entries.items()
    ]
    save = _Save(snapshot, held, {tensor: entry for entry, tensor in tensors.items()}, progress)
    await bridge.run(save.run(target, items))


class _Save:
    def __init__(
        self, snapshot: Snapshot, held: Held, entries: dict[Tensor, Found], progress: Progress
    ) -> None:
        self._snapshot = snapshot
        self._held = held
        self._entries = entries
        self._progress = progress

    async def run(self, target: Path, items: list[Item]) -> None:
        writers = self._writers()

        async def write_files(files: list[File]) -> None:
            remaining, left_over = iter(files), []

            async def work(volume: VolumeInfo) -> None:
                for file in remaining:
                    if not await self._export(volume, file):
                        left_over.append(file)

            await together(*map(work, writers))
            for file in (*left_over, *remaining):
                await write_file(file, self._fill, self._progress)

        await write_checkpoint(target, items, write_files, max(len(writers), 1))

    def _writers(self) -> list[VolumeInfo]:
        """The volumes that hold the version, one of each host before a second of any."""
        holders = {at.volume for part in self._held.manifest.stored for at in part.locations}
        by_host = defaultdict(list)
        for volume in self._snapshot.connection.volumes.values():
            if volume.id in holders:
                by_host[volume.endpoint.domain].append(volume)
        return [volume for volume in chain(*zip_longest(*by_host.values())) if volume]

    async def _export(self, volume: VolumeInfo, file: File) -> bool:
        """Have a volume write a file. One host writes each, as NFS may tear a shared page."""
        if any(self._entries[each].cohort.group.layout.partial for each in file.tensors.values()):
            return False  # reducing takes torch
        connection, path = self._snapshot.connection, str(file.path)
        remaining, done = file.lots(), 0

        async def lane() -> None:
            nonlocal done
            for lot in remaining:
                stretches = [self._stretch(section) for section in lot]
                others = {s.volume for each in stretches for s in each.scraps} - {volume.id}
                peers = [connection.volumes[each] for each in others]
                size = sum(section.nbytes for section in lot)
                request = Export(path, b"", stretches, peers)
                file.record(lot, await link.call(request, patience=size / SLOWEST_DISK))
                done += size
                self._progress(size)

        try:
            link = (await volumes_of(connection).transport(volume)).link
            await link.call(Export(path, file.header, [], []))
            await together(lane(), lane())
            await link.call(Export(path, b"", [], [], sync=True), patience=done / SLOWEST_DISK)
        except (StoreError, UnicodeError) as error:
            logger.info("writing %s here, as volume %d did not: %s", path, volume.rank, error)
            self._progress(-done)
            # A new file, so that a volume which wakes up late cannot touch it through a descriptor.
            file.path.unlink()
            file.path.touch()
            return False
        return True

    def _stretch(self, section: Section) -> Stretch:
        # A meta tensor stands for the stretch, so that the get's own planner places each piece.
        dtype = self._entries[section.tensor].cohort.dtype
        flat = torch.empty(section.nbytes // dtype.itemsize, dtype=dtype, device="meta")
        found = self._snapshot.pieces(self._reads(section, flat), 0)
        scraps = [_scrap(volume, piece) for volume, pieces in found.items() for piece in pieces]
        return Stretch(section.offset, section.nbytes, scraps)

    async def _fill(self, lot: list[tuple[Section, memoryview]]) -> None:
        reads = []
        for section, window in lot:
            flat = torch.frombuffer(window, dtype=self._entries[section.tensor].cohort.dtype)
            reads += self._reads(section, flat)
        await self._snapshot.read(reads)

    def _reads(self, section: Section, flat: torch.Tensor) -> list[Read]:
        first, reads, at = section.start // flat.itemsize, [], 0
        for region in flat_boxes(section.tensor.shape, first, first + len(flat)):
            window = flat[at : at + numel(region)].view(local_shape(region))
            reads.append(Read(self._held, self._entries[section.tensor], region, window))
            at += numel(region)
        return reads


def _scrap(volume: int, piece: Piece) -> Scrap:
    itemsize = piece.dtype.itemsize
    strides = tuple(stride * itemsize for stride in piece.tensor.stride())
    offset = int(piece.tensor.storage_offset()) * itemsize + distance(piece.start, strides)
    width, shape, theirs, ours = rows(piece.shape, itemsize, piece.strides, strides)
    return Scrap(volume, Span(piece.extent, piece.offset, width, shape, theirs), offset, ours)
