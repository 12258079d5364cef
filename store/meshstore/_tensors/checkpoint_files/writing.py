"""Divides tensors among data files, and writes a checkpoint in our own format.

`ts.save` and `meshstore convert` share this code, and differ only in where the bytes come from. A
tensor is cut into *sections* of at most `BATCH_BYTES`, and consecutive sections of a file form a
*batch* of at most that size. A writer holds two batches at a time, so its memory does not grow with
the checkpoint.

The files go to a *staging* area, a `DiskSave` or a `BucketSave`, whose commit makes them the
checkpoint.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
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
from .batching import Progress, batches
from .files import MAX_JSON_BYTES, disk_errors
from .manifest import FileRecord, Manifest, TensorRecord
from .model import ITEMSIZES, SavedTensor, check_limits
from .rewriting import Fill, Rewrite, Window
from .safetensors_file import METADATA_NAME, encode_header, header_digest

BATCH_BYTES = 4 * BLOCK
MIN_FILE_BYTES = 64 << 20
MAX_FILE_BYTES = 5 * 10**9
MAX_FILE_TENSORS = 20_000  # keeps a header far below safetensors' limit

_Staging = disk_save.DiskSave | bucket_save.BucketSave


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
        return batches(self._sections(), lambda section: section.nbytes, BATCH_BYTES)

    def record(self, batch: list[Section], hashes: list[list[bytes]]) -> None:
        """Keep the block hashes of each section of a batch, for the manifest."""
        for section, of_section in zip(batch, hashes, strict=True):
            self.hashes[section.tensor, section.start] = of_section

    def block_hashes(self, tensor: SavedTensor) -> list[bytes]:
        hashes = []
        for start in range(0, tensor.nbytes, BATCH_BYTES):
            hashes += self.hashes[tensor, start]
        return hashes

    def _sections(self) -> Iterator[Section]:
        offset = len(self.header)
        for tensor in self.tensors.values():
            for start in range(0, tensor.nbytes, BATCH_BYTES):
                size = min(BATCH_BYTES, tensor.nbytes - start)
                yield Section(tensor, start, size, offset)
                offset += size


@asynccontextmanager
async def new_checkpoint(
    target: Location,
    rewrite: Rewrite,
    version: int | None,
    writers: int = 1,
    is_claimed: bool = False,
) -> AsyncIterator[list[DataFile]]:
    """Yield a new checkpoint's data files, and commit it atomically if the block does not raise.

    The block must fill the files, record their hashes, and make them durable, as `write_file` does.

    Args:
        target: The checkpoint's folder.
        rewrite: What to write.
        version: The version of the key, to record in the manifest.
        writers: How many files can be written at once. A large enough checkpoint gets about that
            many files, or more if they would exceed `MAX_FILE_BYTES`.
        is_claimed: The caller manages the target folder. See `file_names.check_replaceable`.
    """
    check_limits(rewrite.items, target)  # a load would, and a put has checked only one rank's part
    names = _tensor_names(rewrite)
    with disk_errors("write", target):
        # The thread appends to a list, so that the staging is closed even if this is cancelled.
        stagings: list[_Staging] = []
        try:
            await in_thread(lambda: stagings.append(_staging(target, is_claimed)))
            files = await in_thread(_lay_out, names, stagings[0], writers, rewrite.only_file)
            yield files
            await in_thread(_commit, stagings[0], rewrite, names, files, version)
        finally:
            for staging in stagings:
                await in_thread(staging.close)


async def write_file(file: DataFile, rewrite: Rewrite, read: Fill, progress: Progress) -> None:
    """Write one file from this process, filling one buffer while the other is written."""
    remaining = file.batches()
    writer = OrderedWriter(file.path, file.size)

    async def worker() -> None:
        buffer = np.empty(BATCH_BYTES, np.uint8).data
        for batch in remaining:
            windows = []
            size = 0
            for section in batch:
                memory = buffer[size : size + section.nbytes]
                windows.append(Window(section.tensor, section.start, memory))
                size += section.nbytes
            await rewrite.fill(read, windows)
            file.record(batch, await in_thread(_hash_windows, windows))
            await writer.write(batch[0].offset, buffer[:size])
            progress(size)

    try:
        await writer.write(0, memoryview(file.header))
        await together(worker(), worker())
        await writer.finish()
    finally:
        await writer.close()


def _hash_windows(windows: list[Window]) -> list[list[bytes]]:
    return [block_hashes(window.memory) for window in windows]


def _staging(target: Location, is_claimed: bool) -> _Staging:
    if isinstance(target, CloudPath):
        return bucket_save.BucketSave(target, is_claimed)
    assert isinstance(target, LocalPath)
    return disk_save.DiskSave(target.path, is_claimed)


def _tensor_names(rewrite: Rewrite) -> dict[SavedTensor, str]:
    """Give each tensor a unique dotted name. A tied tensor is named after its first entry."""
    names: dict[SavedTensor, str] = {}
    taken = {METADATA_NAME}
    for path, kind, tensor in rewrite.items:
        if kind is None and tensor not in names:
            if tensor.dtype not in ITEMSIZES:
                raise CheckpointError(
                    f"entry {entry_name(path)!r} has dtype {tensor.dtype}, which cannot be saved"
                )
            name = entry_name(path) if path else "tensor"
            if rewrite.is_export:
                name = unwrapped_name(name)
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
        group.sort(key=lambda tensor: -tensor.itemsize)  # so that every tensor is aligned
        tensors = {names[tensor]: tensor for tensor in group}
        path = staging.new_file(number, len(groups), only_file)
        files.append(DataFile(path, tensors, encode_header(tensors), partial(staging.renew, path)))
    return files


def _commit(
    staging: _Staging,
    rewrite: Rewrite,
    names: dict[SavedTensor, str],
    files: list[DataFile],
    version: int | None,
) -> None:
    """Build the manifest of the finished files, and make them the checkpoint."""
    homes = {}
    file_records = {}
    for file in files:
        homes.update(dict.fromkeys(file.tensors.values(), file))
        file_records[file.path.name] = FileRecord(file.size, header_digest(file.header))
    digests = {}
    records = {}
    for tensor, name in names.items():
        file = homes[tensor]
        hashes = file.block_hashes(tensor)
        digests[tensor] = tensor_digest(hashes)
        record = TensorRecord(file.path.name, tensor.dtype, list(tensor.shape), digests[tensor])
        if len(hashes) > 1:
            record.blocks = b"".join(hashes)
        records[name] = record
    manifest = Manifest.of(rewrite.items, names, file_records, records)
    manifest.version = version
    manifest.save_id = staging.save_id
    encoded = manifest.encode()
    if len(encoded) > MAX_JSON_BYTES:
        raise CheckpointError(
            "the values other than tensors take over 1 GiB as JSON, which is the limit for a "
            "checkpoint. Convert large arrays or bytes to tensors."
        )
    staging.commit(manifest, encoded, rewrite.side_files(digests))
