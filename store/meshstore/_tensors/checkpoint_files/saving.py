"""Saves one version of a key from the store as a checkpoint.

The caller plans the files and writes the manifest, but tensor data normally does not pass through
it. Each data file is assigned to one volume, which gathers the shards from the other volumes,
hashes them and writes the file. The caller writes a file itself in only two cases: the volume
may not or cannot (see `delegating`), or the file needs torch for a `Rewrite` or a Partial tensor.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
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
from meshstore_core.regions import local_shape, packed_strides
from meshstore_core.schema import METADATA, Kind, label
from meshstore_core.storage import Location
from meshstore_core.workers import in_thread, run_concurrently, together

from .batching import Progress, Tally
from .delegating import describe_for, patience, report_takeover
from .model import CheckpointEntry, SavedTensor
from .plain_values import stored_to_json
from .rewriting import Rewrite, Window
from .selecting import EntryName, subtree
from .writing import DataFile, Section, new_checkpoint, write_file


async def save_version(
    source: Source,
    target: Location,
    progress: Progress | None,
    *,
    allow_pickle: bool,
    entry: EntryName | None = None,
    plan: Callable[[list[CheckpointEntry]], Rewrite] = Rewrite,
    is_claimed: bool = False,
) -> int:
    """Write the one version that the source holds, and return its number.

    `plan` decides what to write for the entries. See `new_checkpoint` for `is_claimed`.
    """
    [[version]] = source.candidates
    key = version.manifest.key
    stored = version.contents.entries
    tensors: dict[Found, SavedTensor] = {}
    items = []
    for path, stored_entry in stored.items():
        info = stored_entry.info
        if info.is_tensor:
            if stored_entry not in tensors:
                tensors[stored_entry] = SavedTensor(info.group.dtype, info.group.layout.shape)
            items.append(CheckpointEntry(path, None, tensors[stored_entry]))
        elif info.kind == Kind.OBJECT:  # until it is read, its path in the store stands for it
            items.append(CheckpointEntry(path, Kind.OBJECT, path))
        elif (*path, METADATA) in stored:  # the lowest rank may have put a plain dict there
            items.append(CheckpointEntry(path, Kind.ORDERED_DICT, None))
        else:
            items.append(CheckpointEntry(path, Kind(info.kind), None))
    if entry is not None:
        items = subtree(items, entry, label(key))

    # Objects are read after selecting, so that one outside the entry cannot make the save fail.
    objects = {index: item.value for index, item in enumerate(items) if item.kind is Kind.OBJECT}
    pickles = await source.read_objects([(version, stored[path]) for path in objects.values()])
    with plain_torch():
        for (index, path), pickled in zip(objects.items(), pickles, strict=True):
            value = stored_to_json(pickled, label(key, path), allow_pickle)
            items[index] = items[index]._replace(value=value)

    rewrite = await in_thread(plan, items)
    entries = {tensor: stored_entry for stored_entry, tensor in tensors.items()}
    save = _Save(source, version, entries, Tally(progress))
    await bridge.run(save.run(target, rewrite, is_claimed))
    return version.manifest.version


@dataclass
class _Save:
    """Writes the data files of one save. `entries` gives each tensor's entry in the store."""

    source: Source
    version: HeldVersion
    entries: dict[SavedTensor, Found]
    progress: Progress

    async def run(self, target: Location, rewrite: Rewrite, is_claimed: bool) -> None:
        volumes = self._writers()
        number = self.version.manifest.version
        writers = max(len(volumes), 1)
        async with new_checkpoint(target, rewrite, number, writers, is_claimed) as files:
            for file in await self._export_all(volumes, files):
                await write_file(file, rewrite, self._read, self.progress)

    async def _export_all(self, volumes: list[VolumeInfo], files: list[DataFile]) -> list[DataFile]:
        """Have the volumes write the files, and return those that are left for the caller."""
        left_over = list(filter(self._needs_torch, files))
        remaining = filterfalse(self._needs_torch, files)

        async def work(volume: VolumeInfo) -> None:
            for file in remaining:
                if not await self._export(volume, file):
                    left_over.append(file)
                    return  # and leave the rest to other volumes

        await together(*map(work, volumes))
        return [*left_over, *remaining]

    @property
    def _snapshot(self) -> Snapshot:
        assert isinstance(self.source, Snapshot)  # only its versions lie in volumes
        return self.source

    def _writers(self) -> list[VolumeInfo]:
        """Return the volumes that hold the version, ordered to spread the files over hosts."""
        holders: set[int] = set()
        for part in self.version.manifest.stored:
            holders.update(location.volume for location in part.locations)
        if not holders:
            return []
        by_host = defaultdict(list)
        for volume in self._snapshot.connection.volumes.values():
            if volume.id in holders:
                by_host[volume.endpoint.domain].append(volume)
        return [volume for volume in chain(*zip_longest(*by_host.values())) if volume]

    def _needs_torch(self, file: DataFile) -> bool:
        """Whether a file has a tensor that must be rewritten, or a Partial one to reduce."""
        entries = map(self.entries.get, file.tensors.values())
        return any(entry is None or entry.info.group.layout.partial for entry in entries)

    async def _export(self, volume: VolumeInfo, file: DataFile) -> bool:
        """Have a volume write a file, and return whether it did.

        A file has only one writer, because NFS can corrupt a page that two hosts write to.
        """
        connection = self._snapshot.connection
        path = file.path
        number = int.from_bytes(os.urandom(7))
        tally = Tally(self.progress)

        async def export(batch: list[Section]) -> None:
            size = sum(section.nbytes for section in batch)
            request = Export(number, batch[0].offset, self._batch(batch))
            file.record(batch, await link.call(request, patience=patience(path, size)))
            tally(size)

        try:
            with volumes_of(connection).while_up(volume):
                transport = await volumes_of(connection).transport(volume)
                link = transport.link
                name, settings = await describe_for(transport, path, connection.settings)
                try:
                    begin = BeginFile(number, name, settings, file.size, file.header)
                    await link.call(begin, patience=patience(path, len(file.header)))
                    await run_concurrently(export, file.batches(), 2)
                    await link.call(EndFile(number, keep=True), patience=patience(path, file.size))
                finally:
                    link.tell(EndFile(number, keep=False))
            # An endpoint such as localhost may be another server on the volume's host.
            if path.is_remote and not await in_thread(path.exists):
                raise StoreError("its endpoint led to a different server")
        except StoreError as error:
            report_takeover(f"volume {volume.rank}", "write", path, error)
            tally.undo()
            await in_thread(file.renew)
            return False
        return True

    def _batch(self, batch: list[Section]) -> FileBatch:
        """Plan how a volume gathers a batch. It is planned as a get, with a buffer per box."""
        wanted = []
        windows = []
        for section in batch:
            entry = self.entries[section.tensor]
            for box, offset, size in section.tensor.boxes(section.start, section.nbytes):
                wanted.append((self.version, entry, box, packed_strides(local_shape(box))))
                windows.append((section.offset - batch[0].offset + offset, size))
        order, plans = self._snapshot.plan_once(wanted)
        gathers = []
        for from_volume, extents in plans:
            volume = self._snapshot.connection.volumes[from_volume.volume]
            source, target = (side.rows(0, side.nbytes) for side in from_volume.plan)
            gathers.append(Gather(volume, extents, source, target))
        sizes = [section.nbytes for section in batch]
        return FileBatch(sizes, [windows[index] for index in order], gathers)

    async def _read(self, windows: list[Window]) -> None:
        """Read from the store into this process's buffers."""
        reads = []
        for tensor, start, memory in windows:
            entry = self.entries[tensor]
            dtype = stored_dtype(entry.info.group)
            for box, offset, size in tensor.boxes(start, len(memory)):
                flat = torch.frombuffer(memory[offset : offset + size], dtype=dtype)
                reads.append(TensorRead(self.version, entry, box, flat.view(local_shape(box))))
        await self.source.read(reads)
