"""From the store to a checkpoint. Volumes write the files; the caller writes what they cannot."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path

import torch
from msgspec.structs import replace

from meshstore_core.errors import StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Export, Gather
from meshstore_core.planner.contents import Found
from meshstore_core.planner.flat import flat_boxes
from meshstore_core.regions import Region, local_shape, numel, packed_strides
from meshstore_core.schema import Kind, label
from meshstore_core.workers import together

from .._client import bridge
from .._client.volumes import volumes_of
from .._dtensor.modes import plain_torch
from .._get.snapshot import Held, Read, Snapshot
from .._values import objects
from .._values.dtypes import stored_dtype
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
        entry: Tensor(entry.alike.group.dtype, entry.alike.group.layout.shape)
        for entry in entries.values()
        if entry.alike.kind >= 0
    }
    paths = [path for path, entry in entries.items() if entry.alike.kind == Kind.OBJECT]
    pickles = await snapshot.read_objects([(held, entries[path]) for path in paths])
    values = {}
    with plain_torch():
        for path, pickled in zip(paths, pickles, strict=True):
            what = label(held.manifest.key, path)
            values[path] = to_json(objects.loads(pickled, what), what, allow_pickle)
    items = [
        Item(path, None, tensors[entry])
        if entry in tensors
        else Item(path, Kind(entry.alike.kind), values.get(path))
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
        if any(self._entries[each].alike.group.layout.partial for each in file.tensors.values()):
            return False  # reducing takes torch
        connection, path = self._snapshot.connection, str(file.path)
        remaining, done = file.lots(), 0

        async def worker() -> None:
            nonlocal done
            for lot in remaining:
                size = sum(section.nbytes for section in lot)
                request = self._request(path, lot)
                file.record(lot, await link.call(request, patience=size / SLOWEST_DISK))
                done += size
                self._progress(size)

        try:
            link = (await volumes_of(connection).transport(volume)).link
            await link.call(Export(path, file.header))
            await together(worker(), worker())
            await link.call(Export(path, sync=True), patience=done / SLOWEST_DISK)
        except (StoreError, UnicodeError) as error:
            logger.info("writing %s here, as volume %d did not: %s", path, volume.rank, error)
            self._progress(-done)
            # A new file, so that a volume which wakes up late cannot touch it through a descriptor.
            file.path.unlink()
            file.path.touch()
            return False
        return True

    def _request(self, path: str, lot: list[Section]) -> Export:
        """The lot is planned like any get, with a buffer for each of its boxes."""
        wanted, windows = [], []
        for section in lot:
            for region, offset, size in _boxes(section):
                strides = packed_strides(local_shape(region))
                wanted.append((self._held, self._entries[section.tensor], region, strides))
                windows.append((section.offset - lot[0].offset + offset, size))
        order, plans = self._snapshot.plan_once(wanted)
        gathers = [
            Gather(
                replace(self._snapshot.connection.volumes[each.volume], actor=b""),
                extents,
                *(side.rows(0, side.nbytes) for side in each.plan),
            )
            for each, extents in plans
        ]
        sizes = [section.nbytes for section in lot]
        return Export(path, b"", lot[0].offset, sizes, [windows[at] for at in order], gathers)

    async def _fill(self, lot: list[tuple[Section, memoryview]]) -> None:
        reads = []
        for section, window in lot:
            entry = self._entries[section.tensor]
            dtype = stored_dtype(entry.alike.group)
            for region, offset, size in _boxes(section):
                flat = torch.frombuffer(window[offset:][:size], dtype=dtype)
                reads.append(Read(self._held, entry, region, flat.view(local_shape(region))))
        await self._snapshot.read(reads)


def _boxes(section: Section) -> Iterator[tuple[Region, int, int]]:
    """A section's elements as regions, each with its offset in the section and its size."""
    itemsize, offset = section.tensor.itemsize, 0
    first, count = section.start // itemsize, section.nbytes // itemsize
    for region in flat_boxes(section.tensor.shape, first, first + count):
        yield region, offset, numel(region) * itemsize
        offset += numel(region) * itemsize
