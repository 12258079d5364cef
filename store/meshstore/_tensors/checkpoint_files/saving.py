"""Saves one version of a key from the store as a checkpoint.

The caller plans the files and writes the manifest, but tensor data normally does not pass through
it. Each data file is assigned to one volume, which gathers the shards from the other volumes,
hashes them and writes the file. The caller writes a file itself in only two cases: the volume
may not or cannot (see `delegating`), or the file needs torch for a `Rewrite` or a Partial tensor.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, filterfalse, zip_longest

import torch

from meshstore._tensors.client import bridge
from meshstore._tensors.client.volumes import volumes_of
from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.get.snapshot import Snapshot
from meshstore._tensors.get.source import HeldVersion, Source, TensorRead
from meshstore._tensors.values.dtypes import stored_dtype
from meshstore_core.errors import StoreError
from meshstore_core.messages.files import BeginFile, EndFile, Export, FileBatch, Gather
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.planner.contents import Found
from meshstore_core.planner.flat import flat_boxes
from meshstore_core.regions import Region, local_shape, numel, packed_strides
from meshstore_core.schema import Kind, label
from meshstore_core.storage import Location
from meshstore_core.workers import in_thread, together

from .delegating import describe_for, patience, report_takeover
from .model import CheckpointEntry, SavedTensor
from .plain_values import stored_to_json
from .rewriting import Rewrite
from .selecting import EntryName, subtree
from .writing import DataFile, Progress, Section, WriteOptions, write_checkpoint, write_file


async def save_version(
    snapshot: Source,
    held: HeldVersion,
    target: Location,
    progress: Progress,
    *,
    allow_pickle: bool,
    entry: EntryName | None = None,
    plan: Callable[[list[CheckpointEntry]], Rewrite] = Rewrite,
    is_claimed: bool = False,
) -> None:
    """Write a version that the snapshot holds.

    `plan` decides what to write for the entries. See `WriteOptions` for `is_claimed`.
    """
    tensors: dict[Found, SavedTensor] = {}  # tied entries share one
    items = []
    for path, stored in held.contents.entries.items():
        if stored.info.is_tensor:
            group = stored.info.group
            tensor = tensors.setdefault(stored, SavedTensor(group.dtype, group.layout.shape))
            items.append(CheckpointEntry(path, None, tensor))
        elif stored.info.kind == Kind.OBJECT:
            items.append(CheckpointEntry(path, Kind.OBJECT, path))  # until it has been read
        else:
            items.append(CheckpointEntry(path, Kind(stored.info.kind), None))
    if entry is not None:
        items = subtree(items, entry, label(held.manifest.key))
    # Objects are read after selecting, so that one outside the entry cannot make the save fail.
    await _read_objects(snapshot, held, items, allow_pickle)
    rewrite = await in_thread(plan, items)
    options = rewrite.options._replace(version=held.manifest.version, is_claimed=is_claimed)
    save = _Save(snapshot, held, {tensor: stored for stored, tensor in tensors.items()}, progress)
    await bridge.run(save.run(target, rewrite, options))


async def _read_objects(
    snapshot: Source, held: HeldVersion, items: list[CheckpointEntry], allow_pickle: bool
) -> None:
    """Replace the value of each object's item, which is its path in the store, with its JSON."""
    indices = [index for index, item in enumerate(items) if item.kind is Kind.OBJECT]
    wanted = [(held, held.contents.entries[items[index].value]) for index in indices]
    pickles = await snapshot.read_objects(wanted)
    with plain_torch():
        for index, pickled in zip(indices, pickles, strict=True):
            what = label(held.manifest.key, items[index].value)
            items[index] = items[index]._replace(value=stored_to_json(pickled, what, allow_pickle))


class _Save:
    """Writes the data files of one save. `entries` gives each tensor's entry in the store."""

    def __init__(
        self,
        snapshot: Source,
        held: HeldVersion,
        entries: dict[SavedTensor, Found],
        progress: Progress,
    ) -> None:
        self._source = snapshot
        self._held = held
        self._entries = entries
        self._progress = progress

    async def run(self, target: Location, rewrite: Rewrite, options: WriteOptions) -> None:
        writers = self._writers()

        async def write_files(files: list[DataFile]) -> None:
            left_over = list(filter(self._needs_torch, files))
            remaining = filterfalse(self._needs_torch, files)

            async def work(volume: VolumeInfo) -> None:
                for file in remaining:
                    if not await self._export(volume, file):
                        return left_over.append(file)  # and leave the rest to other volumes

            await together(*map(work, writers))
            for file in (*left_over, *remaining):
                await write_file(file, rewrite.wrap_fill(self._fill), self._progress)

        await write_checkpoint(target, rewrite.items, write_files, options, max(len(writers), 1))

    @property
    def _snapshot(self) -> Snapshot:
        assert isinstance(self._source, Snapshot)  # only its versions lie in volumes
        return self._source

    def _writers(self) -> list[VolumeInfo]:
        """Return the volumes that hold the version, ordered to spread the files over hosts."""
        holders = {at.volume for part in self._held.manifest.stored for at in part.locations}
        by_host = defaultdict(list)
        for volume in self._snapshot.connection.volumes.values() if holders else ():
            if volume.id in holders:
                by_host[volume.endpoint.domain].append(volume)
        return [volume for volume in chain(*zip_longest(*by_host.values())) if volume]

    def _needs_torch(self, file: DataFile) -> bool:
        """Whether a file has a tensor that must be rewritten, or a Partial one to reduce."""
        entries = map(self._entries.get, file.tensors.values())
        return any(each is None or each.info.group.layout.partial for each in entries)

    async def _export(self, volume: VolumeInfo, file: DataFile) -> bool:
        """Have a volume write a file, and return whether it did.

        A file has only one writer, because NFS can corrupt a page that two hosts write to.
        """
        connection, path = self._snapshot.connection, file.path
        number, remaining, done = int.from_bytes(os.urandom(7)), file.batches(), 0

        async def worker() -> None:
            nonlocal done
            for batch in remaining:
                size = sum(section.nbytes for section in batch)
                request = Export(number, batch[0].offset, self._batch(batch))
                file.record(batch, await link.call(request, patience=patience(path, size)))
                done += size
                self._progress(size)

        try:
            with volumes_of(connection).while_up(volume):
                transport = await volumes_of(connection).transport(volume)
                link = transport.link
                name, settings = await describe_for(transport, path, connection.settings)
                try:
                    begin = BeginFile(number, name, settings, file.size, file.header)
                    await link.call(begin, patience=patience(path, len(file.header)))
                    await together(worker(), worker())
                    await link.call(EndFile(number, keep=True), patience=patience(path, done))
                finally:
                    link.tell(EndFile(number, keep=False))
            # An endpoint such as localhost may be another server on the volume's host.
            if path.is_remote and not await in_thread(path.exists):
                raise StoreError("its endpoint led to a different server")
        except StoreError as error:
            report_takeover(f"volume {volume.rank}", "write", path, error)
            self._progress(-done)
            await in_thread(file.renew)
            return False
        return True

    def _batch(self, batch: list[Section]) -> FileBatch:
        """Plan how a volume gathers a batch. It is planned as a get, with a buffer per box."""
        wanted, windows = [], []
        for section in batch:
            for region, offset, size in _boxes(section):
                strides = packed_strides(local_shape(region))
                wanted.append((self._held, self._entries[section.tensor], region, strides))
                windows.append((section.offset - batch[0].offset + offset, size))
        order, plans = self._snapshot.plan_once(wanted)
        gathers = []
        for read, extents in plans:
            volume = self._snapshot.connection.volumes[read.volume]
            source, target = (side.rows(0, side.nbytes) for side in read.plan)
            gathers.append(Gather(volume, extents, source, target))
        sizes = [section.nbytes for section in batch]
        return FileBatch(sizes, [windows[index] for index in order], gathers)

    async def _fill(self, batch: list[tuple[Section, memoryview]]) -> None:
        """Read a batch from the store into this process's buffers."""
        reads = []
        for section, window in batch:
            entry = self._entries[section.tensor]
            dtype = stored_dtype(entry.info.group)
            for region, offset, size in _boxes(section):
                flat = torch.frombuffer(window[offset:][:size], dtype=dtype)
                reads.append(TensorRead(self._held, entry, region, flat.view(local_shape(region))))
        await self._source.read(reads)


def _boxes(section: Section) -> Iterator[tuple[Region, int, int]]:
    """Split a section into boxes of its tensor, each with its byte offset and size."""
    itemsize, offset = section.tensor.itemsize, 0
    first, count = section.start // itemsize, section.nbytes // itemsize
    for region in flat_boxes(section.tensor.shape, first, first + count):
        yield region, offset, numel(region) * itemsize
        offset += numel(region) * itemsize
