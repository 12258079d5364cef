"""Verifies, converts and compares checkpoints without a store, for the command line."""

import asyncio
from collections.abc import Iterator

import numpy as np

from meshstore_core.digests import block_hashes, tensor_digest
from meshstore_core.schema import METADATA, Kind, entry_name
from meshstore_core.storage import location_of
from meshstore_core.workers import in_thread

from .model import Checkpoint, CheckpointEntry, Reader, SavedTensor
from .rewriting import Rewrite
from .writing import (
    BATCH_BYTES,
    DataFile,
    Progress,
    Section,
    write_checkpoint,
    write_file,
)


def read_digests(checkpoint: Checkpoint, progress: Progress) -> dict[SavedTensor, str]:
    """Read every tensor and return its digest. Raise if one differs from the saved digest."""
    buffer = np.empty(BATCH_BYTES, np.uint8).data
    digests: dict[SavedTensor, str] = {}
    with checkpoint.reading():
        for path, kind, tensor in checkpoint.items:
            if kind is not None or tensor in digests:
                continue
            read, hashes = tensor.reader(), []
            for start in range(0, tensor.nbytes, BATCH_BYTES):
                window = buffer[: tensor.nbytes - start]
                read(start, window)
                hashes += block_hashes(window)
                progress(len(window))
            tensor.check_hashes(hashes, entry_name(path))
            digests[tensor] = tensor_digest(hashes)
    checkpoint.check_unchanged()
    return digests


async def convert(
    source: Checkpoint,
    target: object,
    progress: Progress,
    rewrite: Rewrite | None = None,
) -> None:
    """Write an opened checkpoint in our own format. A `rewrite` changes what is written."""
    rewrite = rewrite or Rewrite(source.items)
    current: dict[SavedTensor, Reader] = {}
    one_at_a_time = asyncio.Lock()

    def read(batch: list[tuple[Section, memoryview]]) -> None:
        for section, window in batch:
            if section.tensor not in current:
                current.clear()
                current[section.tensor] = section.tensor.reader()
            current[section.tensor](section.start, window)

    async def fill(batch: list[tuple[Section, memoryview]]) -> None:
        async with one_at_a_time:
            await in_thread(read, batch)

    async def write_files(files: list[DataFile]) -> None:
        for file in files:
            await write_file(file, rewrite.wrap_fill(fill), progress)
        rewrite.check_sources()
        source.check_unchanged()

    options = rewrite.options._replace(version=source.version)
    with source.reading():
        await write_checkpoint(location_of(target), rewrite.items, write_files, options)


def differences(
    first: Checkpoint, second: Checkpoint, progress: Progress
) -> Iterator[tuple[str, str]]:
    """Yield the dotted name of each entry that differs, with a description of how.

    Sharding and nesting are ignored. This clears the digests of both checkpoints' tensors.
    """
    # A damaged tensor is a difference to report, not a reason to stop.
    saved = {tensor: tensor.digest for tensor in first.tensors + second.tensors}
    for tensor in saved:
        tensor.digest = None
    digests = read_digests(first, progress) | read_digests(second, progress)
    ours, theirs = _by_name(first), _by_name(second)
    for name in ours | theirs:
        a, b = ours.get(name), theirs.get(name)
        if a is None or b is None:
            yield name[0], f"only in {'B' if a is None else 'A'}"
        elif describe(a) != describe(b):
            yield name[0], f"{describe(a)} in A, {describe(b)} in B"
        elif a.kind is Kind.OBJECT:
            if repr(a.value) != repr(b.value):
                yield name[0], f"{a.value!r:.60} in A, {b.value!r:.60} in B"
        elif digests[a.value] != digests[b.value]:
            sides = zip("AB", (a.value, b.value), strict=True)
            broken = [side for side, each in sides if saved[each] not in (None, digests[each])]
            yield name[0], "the values differ" + "".join(f"; it is damaged in {s}" for s in broken)


def describe(item: CheckpointEntry) -> str:
    return "an object" if item.kind else f"{item.value.dtype} {list(item.value.shape)}"


def _by_name(checkpoint: Checkpoint) -> dict[tuple[str, int], CheckpointEntry]:
    """Index the leaves by dotted name, and by a counter for paths that have the same name."""
    found: dict[tuple[str, int], CheckpointEntry] = {}
    for item in checkpoint.leaves():
        if item.path[-1:] != (METADATA,):
            name, repeat = entry_name(item.path), 0
            while (name, repeat) in found:
                repeat += 1
            found[name, repeat] = item
    return found
