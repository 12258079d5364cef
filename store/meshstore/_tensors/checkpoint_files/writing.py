"""Divides tensors among data files, and writes a checkpoint in our own format.

`ts.save` and `meshstore convert` share this code, and differ only in where the bytes come from. A
tensor is cut into *sections* of at most `BATCH_BYTES`, and consecutive sections of a file form a
*batch* of at most that size. A writer holds two batches at a time, so its memory does not grow with
the checkpoint.

The files go to a *staging* area, a `DiskSave` or a `BucketSave`, whose commit makes them the
checkpoint.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from meshstore_core.digests import BLOCK, block_hashes, tensor_digest
from meshstore_core.errors import CheckpointError
from meshstore_core.schema import entry_name, unwrapped_name
from meshstore_core.storage import Location
from meshstore_core.storage.cloud import CloudPath
from meshstore_core.storage.local import LocalPath
from meshstore_core.storage.writing import OrderedWriter
from meshstore_core.workers import in_thread, together

from . import bucket_save, disk_save
from .dtypes import ITEMSIZES
from .files import MAX_JSON_BYTES, disk_errors
from .manifest import FileRecord, Manifest, TensorRecord
from .model import CheckpointEntry, SavedTensor
from .safetensors_file import METADATA_NAME, encode_header, header_digest

BATCH_BYTES = 4 * BLOCK
MAX_BATCH_SECTIONS = 1024
MIN_FILE_BYTES = 64 << 20
MAX_FILE_BYTES = 5 * 10**9
MAX_FILE_TENSORS = 20_000  # keeps a header far below safetensors' limit

Progress = Callable[[int], object]  # called with the number of bytes done since the last call
_Staging = disk_save.DiskSave | bucket_save.BucketSave


class WriteOptions(NamedTuple):
    """The options of one write.

    Attributes:
        version: The version of the key, to record in the manifest.
        is_export: The files are meant for other tools, so tensor names lose what torch's wrappers
            add, such as `_orig_mod.`.
        is_claimed: The caller manages the target folder. See `file_names.check_replaceable`.
        only_file: A name for the one data file, for a reader that follows no index, as PEFT.
        side_files: Returns the files to commit with the data, such as `config.json`, by name. It
            is given each tensor's digest, which is known only once the data is written.
    """

    version: int | None = None
    is_export: bool = False
    is_claimed: bool = False
    only_file: str | None = None
    side_files: Callable[[Mapping[SavedTensor, str]], dict[str, bytes]] | None = None


class Section(NamedTuple):
    """Bytes `start:start + nbytes` of a tensor, which go to `offset` in its file.

    It starts at a digest block, so it can be hashed without the rest of the tensor.
    """

    tensor: SavedTensor
    start: int
    nbytes: int
    offset: int


@dataclass
class DataFile:
    """A data file that is being written, with the block hashes of its finished sections."""

    path: Location
    tensors: dict[str, SavedTensor]
    header: bytes
    renew: Callable[[], None]  # call it before writing the file a second time
    hashes: dict[tuple[SavedTensor, int], list[bytes]] = field(default_factory=dict)  # by section

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.tensors.values())

    def batches(self) -> Iterator[list[Section]]:
        """Yield the file's sections in order, in batches of at most `BATCH_BYTES`."""
        batch: list[Section] = []
        room, offset = BATCH_BYTES, len(self.header)
        for tensor in self.tensors.values():
            for start in range(0, tensor.nbytes, BATCH_BYTES):
                size = min(BATCH_BYTES, tensor.nbytes - start)
                if size > room or len(batch) == MAX_BATCH_SECTIONS:
                    yield batch
                    batch, room = [], BATCH_BYTES
                batch.append(Section(tensor, start, size, offset))
                room, offset = room - size, offset + size
        if batch:
            yield batch

    def record(self, batch: list[Section], hashes: list[list[bytes]]) -> None:
        """Keep the block hashes of each section of a batch, for the manifest."""
        for section, each in zip(batch, hashes, strict=True):
            self.hashes[section.tensor, section.start] = each

    def block_hashes(self, tensor: SavedTensor) -> list[bytes]:
        starts = range(0, tensor.nbytes, BATCH_BYTES)
        return [each for start in starts for each in self.hashes[tensor, start]]


# Copies the bytes of each section into the buffer that is paired with it.
Fill = Callable[[list[tuple[Section, memoryview]]], Awaitable[None]]


async def write_checkpoint(
    target: Location,
    items: list[CheckpointEntry],
    write_files: Callable[[list[DataFile]], Awaitable[None]],
    options: WriteOptions,
    writers: int = 1,
) -> None:
    """Write a checkpoint atomically.

    Args:
        target: The checkpoint's folder.
        items: The entries to write.
        write_files: Fills the data files, records their hashes, and makes them durable.
        options: See `WriteOptions`.
        writers: How many files can be written at once. A large enough checkpoint gets about that
            many files, or more if they would exceed `MAX_FILE_BYTES`.
    """
    names = _tensor_names(items, options.is_export)
    with disk_errors("write", target):
        # The thread appends to a list, so that the staging is closed even if this is cancelled.
        stagings: list[_Staging] = []
        try:
            await in_thread(lambda: stagings.append(_staging(target, options.is_claimed)))
            files = await in_thread(_lay_out, names, stagings[0], writers, options.only_file)
            await write_files(files)
            await in_thread(_finish, stagings[0], items, names, files, options)
        finally:
            for staging in stagings:
                await in_thread(staging.close)


async def write_file(file: DataFile, fill: Fill, progress: Progress) -> None:
    """Write one file from this process, filling one buffer while the other is written."""
    remaining, writer = file.batches(), OrderedWriter(file.path, file.size)

    async def worker() -> None:
        buffer = np.empty(BATCH_BYTES, np.uint8).data
        for batch in remaining:
            windows = [buffer[each.offset - batch[0].offset :][: each.nbytes] for each in batch]
            size = sum(map(len, windows))
            await fill(list(zip(batch, windows, strict=True)))
            file.record(batch, await in_thread(list, map(block_hashes, windows)))
            await writer.write(batch[0].offset, buffer[:size])
            progress(size)

    try:
        await writer.write(0, memoryview(file.header))
        await together(worker(), worker())
        await writer.finish()
    finally:
        await writer.close()


def _staging(target: Location, is_claimed: bool) -> _Staging:
    if isinstance(target, CloudPath):
        return bucket_save.BucketSave(target, is_claimed)
    assert isinstance(target, LocalPath)
    return disk_save.DiskSave(target.path, is_claimed)


def _tensor_names(items: list[CheckpointEntry], is_export: bool) -> dict[SavedTensor, str]:
    """Give each tensor a unique dotted name. A tied tensor is named after its first entry."""
    names: dict[SavedTensor, str] = {}
    taken = {METADATA_NAME}
    for path, kind, tensor in items:
        if kind is None and tensor not in names:
            if tensor.dtype not in ITEMSIZES:
                raise CheckpointError(
                    f"entry {entry_name(path)!r} has dtype {tensor.dtype}, which cannot be saved"
                )
            name = entry_name(path) if path else "tensor"
            name = unwrapped_name(name) if is_export else name
            while name in taken:
                name += "~"
            names[tensor] = name
            taken.add(name)
    return names


def _lay_out(
    names: dict[SavedTensor, str], staging: _Staging, writers: int, only_file: str | None
) -> list[DataFile]:
    """Divide the tensors among files of similar size. No tensor is split between files."""
    total = sum(tensor.nbytes for tensor in names)
    goal = min(max(total // writers, MIN_FILE_BYTES), MAX_FILE_BYTES)
    groups: list[list[SavedTensor]] = [[]]
    size = 0
    for tensor in names:
        is_full = (size and size + tensor.nbytes // 2 > goal) or len(groups[-1]) == MAX_FILE_TENSORS
        if is_full and only_file is None:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    files = []
    for number, group in enumerate(groups, 1):
        # Widest dtype first, so that every tensor is aligned.
        tensors = {names[each]: each for each in sorted(group, key=lambda each: -each.itemsize)}
        path = staging.new_file(number, len(groups), only_file)
        files.append(DataFile(path, tensors, encode_header(tensors), partial(staging.renew, path)))
    return files


def _finish(
    staging: _Staging,
    items: list[CheckpointEntry],
    names: dict[SavedTensor, str],
    files: list[DataFile],
    options: WriteOptions,
) -> None:
    """Build the manifest and commit. A converted tensor must match its source's digest."""
    homes = {tensor: file for file in files for tensor in file.tensors.values()}
    records = {}
    for tensor, name in names.items():
        hashes = homes[tensor].block_hashes(tensor)
        tensor.check_hashes(hashes, name)
        blocks = b"".join(hashes) if len(hashes) > 1 else b""
        home, shape = homes[tensor].path.name, list(tensor.shape)
        records[name] = TensorRecord(home, tensor.dtype, shape, tensor_digest(hashes), blocks)
    listed = {file.path.name: FileRecord(file.size, header_digest(file.header)) for file in files}
    manifest = Manifest.of(items, names, listed, records)
    manifest.version, manifest.save_id = options.version, staging.save_id
    if len(encoded := manifest.encode()) > MAX_JSON_BYTES:
        raise CheckpointError(
            "the values other than tensors take over 1 GiB as JSON, which is the limit for a "
            "checkpoint. Convert large arrays or bytes to tensors."
        )
    digests = {tensor: records[name].digest for tensor, name in names.items()}
    staging.commit(manifest, encoded, options.side_files(digests) if options.side_files else {})
