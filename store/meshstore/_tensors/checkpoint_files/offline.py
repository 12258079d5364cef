"""Verifies, converts and compares checkpoints without a store, for the command line."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from meshstore_core.digests import BLOCK, tensor_digest
from meshstore_core.schema import Kind, entry_name
from meshstore_core.storage import location_of
from meshstore_core.workers import in_thread

from .batching import Progress
from .model import Checkpoint, CheckpointEntry, Reader, SavedTensor
from .rewriting import Rewrite, Window
from .writing import new_checkpoint, write_file


def read_digests(
    checkpoint: Checkpoint, progress: Progress, *, check: bool = True
) -> dict[SavedTensor, str]:
    """Read every tensor and return its digest. With `check`, raise if the saved one differs."""
    reader = Reader()
    digests = {}
    with checkpoint.reading():
        for tensor in checkpoint.tensors:
            hashes = []
            for index, block_hash in enumerate(reader.hash_blocks(tensor)):
                hashes.append(block_hash)
                progress(min(BLOCK, tensor.nbytes - index * BLOCK))
            if check:
                tensor.check_hashes(hashes)
            digests[tensor] = tensor_digest(hashes)
    checkpoint.check_unchanged()
    return digests


async def convert(
    source: Checkpoint, target: object, progress: Progress, rewrite: Rewrite | None = None
) -> None:
    """Write an opened checkpoint in our own format. A `rewrite` changes what is written."""
    rewrite = rewrite or Rewrite(source.items)
    reader = Reader()
    one_at_a_time = asyncio.Lock()

    def read_now(windows: list[Window]) -> None:
        for window in windows:
            reader.read(*window)

    async def read(windows: list[Window]) -> None:
        async with one_at_a_time:
            await in_thread(read_now, windows)

    with source.reading():
        async with new_checkpoint(location_of(target), rewrite, source.version) as files:
            for file in files:
                await write_file(file, rewrite, read, progress)
            await in_thread(source.check_unchanged)


def differences(
    first: Checkpoint, second: Checkpoint, progress: Progress
) -> Iterator[tuple[str, str]]:
    """Yield the dotted name of each entry that differs, with a description of how.

    Sharding and nesting are ignored. A damaged tensor is a difference, and no reason to stop.
    """
    digests = read_digests(first, progress, check=False)
    digests |= read_digests(second, progress, check=False)
    in_a, in_b = _by_name(first), _by_name(second)
    for key in in_a | in_b:
        name, _ = key
        a, b = in_a.get(key), in_b.get(key)
        if a is None:
            yield name, "only in B"
        elif b is None:
            yield name, "only in A"
        elif _describe(a) != _describe(b):
            yield name, f"{_describe(a)} in A, {_describe(b)} in B"
        elif a.kind is Kind.OBJECT:
            if repr(a.value) != repr(b.value):
                yield name, f"{a.value!r:.60} in A, {b.value!r:.60} in B"
        elif digests[a.value] != digests[b.value]:
            how = "the values differ"
            for side, tensor in ("A", a.value), ("B", b.value):
                if tensor.digest not in (None, digests[tensor]):
                    how += f"; it is damaged in {side}"
            yield name, how


def _describe(item: CheckpointEntry) -> str:
    return "an object" if item.kind else f"{item.value.dtype} {list(item.value.shape)}"


def _by_name(checkpoint: Checkpoint) -> dict[tuple[str, int], CheckpointEntry]:
    """Index the leaves by dotted name, and by a counter for paths that have the same name."""
    leaves = {}
    repeats = Counter[str]()
    for item in checkpoint.leaves():
        name = entry_name(item.path)
        leaves[name, repeats[name]] = item
        repeats[name] += 1
    return leaves
