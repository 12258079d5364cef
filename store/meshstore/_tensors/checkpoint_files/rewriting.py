"""Makes the tensors of an export from those of its source, while the files are written.

A new tensor is only a `SavedTensor` with no chunks, and a note of where its bytes come from. A cast
or a copy is made a section at a time, so it needs no whole tensor in memory. A *computed* tensor,
such as one expert of a fused weight, needs the whole tensors that its function takes.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshstore_core.digests import BLOCK, block_hashes
from meshstore_core.errors import CheckpointError
from meshstore_core.workers import in_thread

from .model import CheckpointEntry, SavedTensor
from .writing import Fill, Section, WriteOptions

_Batch = list[tuple[Section, memoryview]]


@dataclass(eq=False)
class Computation:
    """A function from some whole torch tensors to others, both by name."""

    sources: dict[str, SavedTensor]
    function: Callable[[dict[str, Any]], dict[str, Any]]

    def run(self, data: list[memoryview]) -> dict[str, Any]:
        """Check the bytes of each source against its digest, and return the function's results."""
        arguments = {}
        for (name, tensor), buffer in zip(self.sources.items(), data, strict=True):
            if tensor.digest is not None:
                tensor.check_hashes(block_hashes(buffer), name)
            arguments[name] = _as_torch(buffer, tensor).view(tensor.shape)
        return self.function(arguments)


class Rewrite:
    """What one save or conversion writes. As it is made, it changes nothing.

    Attributes:
        items: The entries to write, with new tensors in place of their sources.
        options: How to write them.
    """

    def __init__(self, items: list[CheckpointEntry]) -> None:
        self.items = items
        self.options = WriteOptions()
        self._copies: dict[SavedTensor, tuple[SavedTensor, str]] = {}  # the source, and its name
        self._computed: dict[SavedTensor, tuple[Computation, str]] = {}
        self._results: dict[Computation, dict[str, Any]] = {}  # of the latest computation only
        self._computing = asyncio.Lock()
        # The block hashes of each section of a source, by the source and the section's first block.
        self._hashes: dict[tuple[SavedTensor, int], list[bytes]] = {}

    @property
    def tensors(self) -> set[SavedTensor]:
        return {item.value for item in self.items if item.kind is None}

    def copy(self, source: SavedTensor, name: str, dtype: str) -> SavedTensor:
        """Return a new tensor with the source's values. A value that overflows fails the write."""
        tensor = SavedTensor(dtype, source.shape)
        self._copies[tensor] = source, name
        return tensor

    def compute(self, tensor: SavedTensor, computation: Computation, name: str) -> None:
        """Make a new tensor stand for the named result of a computation."""
        self._computed[tensor] = computation, name

    def wrap_fill(self, fill: Fill) -> Fill:
        """Given a `Fill` for the source's tensors, return one for the tensors in `items`."""

        async def fill_rewritten(batch: _Batch) -> None:
            uncast = [self._before_cast(section, window) for section, window in batch]
            stored = [pair for pair in uncast if pair[0].tensor not in self._computed]
            if stored:
                await fill(stored)
            for section, window in uncast:
                if section.tensor in self._computed:
                    await self._fill_computed(section, window, fill)
            await in_thread(self._cast, uncast, batch)

        return fill_rewritten if self._copies or self._computed else fill

    def check_sources(self) -> None:
        """Raise `DamagedError` unless the sources matched their digests. Call it last."""
        hashes: dict[SavedTensor, list[bytes]] = {}
        for source, block in sorted(self._hashes, key=lambda place: place[1]):
            hashes.setdefault(source, []).extend(self._hashes[source, block])
        for source, name in self._copies.values():
            source.check_hashes(hashes.get(source, []), name)

    def _before_cast(self, section: Section, window: memoryview) -> tuple[Section, memoryview]:
        """Return the section of the source that a section is copied from, and a buffer for it.

        A section starts at a multiple of four digest blocks, and item sizes differ by at most four
        times. So the source's section also starts at a block, and can be hashed.
        """
        if section.tensor not in self._copies:
            return section, window
        source, itemsize = self._copies[section.tensor][0], section.tensor.itemsize
        start, size = (n // itemsize * source.itemsize for n in (section.start, section.nbytes))
        if source.dtype != section.tensor.dtype:
            window = np.empty(size, np.uint8).data
        return Section(source, start, size, 0), window

    def _cast(self, sources: _Batch, batch: _Batch) -> None:
        for (source, data), (section, window) in zip(sources, batch, strict=True):
            if source is not section and source.tensor.digest is not None:
                self._hashes[source.tensor, source.start // BLOCK] = block_hashes(data)
            if data is window:
                continue
            before, after = _as_torch(data, source.tensor), _as_torch(window, section.tensor)
            after.copy_(before)
            # This quick test nearly always passes, and then spares the full one below.
            is_finite = all(bound.isfinite() for bound in after.aminmax())
            if not is_finite and (after.isinf() & before.isfinite()).any():
                raise CheckpointError(
                    f"{self._copies[section.tensor][1]!r} has values that are too large for "
                    f"{section.tensor.dtype}, so nothing was written. Choose a dtype with a wider "
                    "range, such as bfloat16 in place of float16."
                )

    async def _fill_computed(self, section: Section, window: memoryview, fill: Fill) -> None:
        computation, name = self._computed[section.tensor]
        async with self._computing:
            if computation not in self._results:
                self._results.clear()
                whole = []
                for source in computation.sources.values():
                    buffer = np.empty(source.nbytes, np.uint8).data
                    whole.append((Section(source, 0, source.nbytes, 0), buffer))
                await fill(whole)
                self._results[computation] = await in_thread(_result_bytes, computation, whole)
            window[:] = self._results[computation][name][section.start :][: section.nbytes].data


def _as_torch(data: memoryview, tensor: SavedTensor) -> Any:
    """View bytes as a flat torch tensor of this tensor's dtype."""
    import torch  # imported here, so that a conversion without a cast does not need it

    return torch.frombuffer(data, dtype=getattr(torch, tensor.dtype))


def _result_bytes(computation: Computation, whole: _Batch) -> dict[str, Any]:
    """Return the row-major bytes of each result."""
    import torch

    results = {}
    for name, result in computation.run([buffer for _, buffer in whole]).items():
        results[name] = result.contiguous().view(-1).view(torch.uint8).numpy()
    return results
