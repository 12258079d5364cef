"""Lays tensors out in files, and writes a checkpoint through a bounded buffer."""

import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meshstore_core.digests import BLOCK, block_hashes, tensor_digest
from meshstore_core.disk import write_at
from meshstore_core.errors import CheckpointError
from meshstore_core.schema import entry_name
from meshstore_core.workers import in_thread, together

from .directory import Staging
from .dtypes import ITEMSIZES
from .files import MAX_JSON_BYTES, disk_errors
from .manifest import INDEX, MANIFEST, FileRecord, TensorRecord, encode_index, encode_manifest
from .model import Item, Tensor
from .safetensors_file import METADATA_NAME, encode_header, header_digest

LOT_BYTES = 4 * BLOCK
MAX_LOT_STRETCHES = 1024
MIN_FILE_BYTES = 64 << 20
MAX_FILE_BYTES = 5 * 10**9
MAX_FILE_TENSORS = 20_000  # keeps a header far below safetensors' limit

Progress = Callable[[int], object]  # told of each further number of bytes done


class Section(NamedTuple):
    """Whole digest blocks of one tensor, and where they go in its file."""

    tensor: Tensor
    start: int
    nbytes: int
    offset: int


@dataclass
class File:
    path: Path
    tensors: dict[str, Tensor]
    header: bytes
    hashes: dict[tuple[Tensor, int], list[bytes]] = field(default_factory=dict)  # by section

    def lots(self) -> Iterator[list[Section]]:
        """The file's data, in lots of at most `LOT_BYTES`."""
        lot: list[Section] = []
        room, offset = LOT_BYTES, len(self.header)
        for tensor in self.tensors.values():
            for start in range(0, tensor.nbytes, LOT_BYTES):
                size = min(LOT_BYTES, tensor.nbytes - start)
                if size > room or len(lot) == MAX_LOT_STRETCHES:
                    yield lot
                    lot, room = [], LOT_BYTES
                lot.append(Section(tensor, start, size, offset))
                room, offset = room - size, offset + size
        if lot:
            yield lot

    def record(self, lot: list[Section], hashes: list[list[bytes]]) -> None:
        for section, each in zip(lot, hashes, strict=True):
            self.hashes[section.tensor, section.start] = each

    def digest(self, tensor: Tensor) -> str:
        starts = range(0, tensor.nbytes, LOT_BYTES)
        return tensor_digest(each for start in starts for each in self.hashes[tensor, start])


Fill = Callable[[list[tuple[Section, memoryview]]], Awaitable[None]]


async def write_checkpoint(
    target: Path,
    items: list[Item],
    write_files: Callable[[list[File]], Awaitable[None]],
    writers: int = 1,
) -> None:
    """`write_files` fills and syncs files that exist, empty; there is one for each writer if
    the checkpoint is large enough."""
    names = _tensor_names(items)
    with disk_errors("write", target):
        stagings: list[Staging] = []
        try:
            await in_thread(lambda: stagings.append(Staging(target)))
            files = await in_thread(_lay_out, names, stagings[0].folder, writers)
            await write_files(files)
            await in_thread(_finish, stagings[0], items, names, files)
        finally:
            for staging in stagings:
                await in_thread(staging.close)


async def write_file(file: File, fill: Fill, progress: Progress) -> None:
    """Write one file from this process, filling one buffer while the other is written."""
    remaining = file.lots()

    def write(lot: list[tuple[Section, memoryview]]) -> list[list[bytes]]:
        for section, data in lot:
            write_at(fd, data, section.offset)
        return [block_hashes(data) for _, data in lot]

    async def lane() -> None:
        buffer = np.empty(LOT_BYTES, np.uint8).data
        for lot in remaining:
            windows = [buffer[each.offset - lot[0].offset :][: each.nbytes] for each in lot]
            filled = list(zip(lot, windows, strict=True))
            await fill(filled)
            file.record(lot, await in_thread(write, filled))
            progress(sum(map(len, windows)))

    fd = os.open(file.path, os.O_WRONLY)
    try:
        write_at(fd, memoryview(file.header), 0)
        await together(lane(), lane())
        await in_thread(os.fsync, fd)
    finally:
        os.close(fd)


def _tensor_names(items: list[Item]) -> dict[Tensor, str]:
    """Dotted names, made distinct where two paths spell the same. A tie goes by its first."""
    names: dict[Tensor, str] = {}
    taken = {METADATA_NAME}
    for path, kind, tensor in items:
        if kind is None and tensor not in names:
            if tensor.dtype not in ITEMSIZES:
                raise CheckpointError(f"{entry_name(path)!r}: no checkpoint holds a {tensor.dtype}")
            name = entry_name(path) if path else "tensor"
            while name in taken:
                name += "~"
            names[tensor] = name
            taken.add(name)
    return names


def _lay_out(names: dict[Tensor, str], folder: Path, writers: int) -> list[File]:
    total = sum(tensor.nbytes for tensor in names)
    goal = min(max(total // writers, MIN_FILE_BYTES), MAX_FILE_BYTES)
    groups: list[list[Tensor]] = [[]]
    size = 0
    for tensor in names:
        if (size and size + tensor.nbytes // 2 > goal) or len(groups[-1]) == MAX_FILE_TENSORS:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    files = []
    for number, group in enumerate(groups, 1):
        # Widest dtype first, so that every tensor is aligned.
        tensors = {names[each]: each for each in sorted(group, key=lambda each: -each.itemsize)}
        path = folder / f"model-{number:05}-of-{len(groups):05}.safetensors"
        path.touch(exist_ok=False)
        files.append(File(path, tensors, encode_header(tensors)))
    return files


def _finish(
    staging: Staging, items: list[Item], names: dict[Tensor, str], files: list[File]
) -> None:
    file_records, homes = {}, {tensor: file for file in files for tensor in file.tensors.values()}
    for file in files:
        size = len(file.header) + sum(tensor.nbytes for tensor in file.tensors.values())
        file_records[file.path.name] = FileRecord(size, header_digest(file.header))
    records = {
        name: TensorRecord(homes[t].path.name, t.dtype, list(t.shape), homes[t].digest(t))
        for t, name in names.items()
    }
    for tensor, name in names.items():
        tensor.check_digest(records[name].digest, name)
    manifest = encode_manifest(items, names, file_records, records)
    if len(manifest) > MAX_JSON_BYTES:
        raise CheckpointError(
            "the values that are no tensors take over 1 GiB; store tensors instead"
        )
    staging.write(INDEX, encode_index(records, sum(tensor.nbytes for tensor in names)))
    staging.write(MANIFEST, manifest)
    staging.commit()
