"""What a save or a conversion writes, and how its tensors are made from those of its source.

A new tensor is only a `SavedTensor` with no chunks, and a note of where its bytes come from. A cast
or a copy is made a window at a time, so it needs no whole tensor in memory. A *computed* tensor,
such as one expert of a fused weight, needs the whole tensors that its function takes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meshstore_core.errors import CheckpointError
from meshstore_core.workers import in_thread

from .model import CheckpointEntry, SavedTensor


class Window(NamedTuple):
    """Memory for a tensor's row-major bytes from `start` on, in whole digest blocks."""

    tensor: SavedTensor
    start: int
    memory: memoryview


Fill = Callable[[list[Window]], Awaitable[None]]


@dataclass(eq=False)
class Computation:
    """A function from some whole torch tensors to others, both by name."""

    sources: dict[str, SavedTensor]
    function: Callable[[dict[str, Any]], dict[str, Any]]

    def new_windows(self) -> list[Window]:
        """Return memory for each source, to be filled and passed to `run`."""
        return [_new_window(tensor, 0, tensor.nbytes) for tensor in self.sources.values()]

    def run(self, windows: list[Window]) -> dict[str, Any]:
        arguments = {}
        for name, window in zip(self.sources, windows, strict=True):
            arguments[name] = _as_torch(window).view(window.tensor.shape)
        return self.function(arguments)


class Rewrite:
    """What one save or conversion writes. As it is made, it changes nothing.

    Attributes:
        items: The entries to write, with new tensors in place of their sources.
        is_export: The files are meant for other tools, so tensor names lose what torch's wrappers
            add, such as `_orig_mod.`.
        only_file: A name for the one data file, for a reader that follows no index, as PEFT.
        side_files: Returns the files to commit with the data, such as `config.json`, by name. It
            is given each tensor's digest, which is known only once the data is written.
    """

    def __init__(self, items: list[CheckpointEntry]) -> None:
        self.items = items
        self.is_export = False
        self.only_file: str | None = None
        self.side_files: Callable[[Mapping[SavedTensor, str]], dict[str, bytes]] = lambda _: {}
        self._sources: dict[SavedTensor, SavedTensor] = {}  # of each copy
        self._computed: dict[SavedTensor, tuple[Computation, str]] = {}
        self._results: dict[Computation, dict[str, Any]] = {}  # of the latest computation only
        self._computing = asyncio.Lock()

    @property
    def tensors(self) -> set[SavedTensor]:
        return {item.value for item in self.items if item.kind is None}

    def copy(self, source: SavedTensor, name: str, dtype: str) -> SavedTensor:
        """Return a new tensor with the source's values. A value that overflows fails the write."""
        tensor = SavedTensor(dtype, source.shape, name=name)
        self._sources[tensor] = source
        return tensor

    def compute(self, tensor: SavedTensor, computation: Computation, name: str) -> None:
        """Make a new tensor stand for the named result of a computation."""
        self._computed[tensor] = computation, name

    async def fill(self, read: Fill, windows: list[Window]) -> None:
        """Fill windows of the tensors in `items`. `read` fills those of the source's tensors."""
        sources = list(map(self._source_of, windows))
        await read([source for source in sources if source.tensor not in self._computed])
        casts = []
        for source, window in zip(sources, windows, strict=True):
            if source.tensor in self._computed:
                await self._fill_computed(read, source)
            if source.memory is not window.memory:
                casts.append((source, window))
        if casts:
            await in_thread(_cast, casts)

    def _source_of(self, window: Window) -> Window:
        """Return the window that one is copied from. They share memory unless it is a cast.

        A window starts at a multiple of four digest blocks, and item sizes differ by at most four
        times. So the source's window also has whole blocks, and can be checked.
        """
        tensor, start, memory = window
        source = self._sources.get(tensor, tensor)
        if source.dtype == tensor.dtype:
            return Window(source, start, memory)
        first = start // tensor.itemsize
        count = len(memory) // tensor.itemsize
        return _new_window(source, first * source.itemsize, count * source.itemsize)

    async def _fill_computed(self, read: Fill, window: Window) -> None:
        computation, name = self._computed[window.tensor]
        async with self._computing:
            if computation not in self._results:
                self._results.clear()
                sources = computation.new_windows()
                await read(sources)
                self._results[computation] = await in_thread(_result_bytes, computation, sources)
            result = self._results[computation][name]
            window.memory[:] = result[window.start : window.start + len(window.memory)].data


def _new_window(tensor: SavedTensor, start: int, nbytes: int) -> Window:
    return Window(tensor, start, np.empty(nbytes, np.uint8).data)


def _cast(pairs: list[tuple[Window, Window]]) -> None:
    for source, target in pairs:
        before = _as_torch(source)
        after = _as_torch(target).copy_(before)
        # This quick test nearly always passes, and then spares the full one below.
        is_finite = all(bound.isfinite() for bound in after.aminmax())
        if not is_finite and (after.isinf() & before.isfinite()).any():
            raise CheckpointError(
                f"{target.tensor.name!r} has values that are too large for "
                f"{target.tensor.dtype}, so nothing was written. Choose a dtype with a wider "
                "range, such as bfloat16 in place of float16."
            )


def _as_torch(window: Window) -> Any:
    """View a window as a flat torch tensor."""
    import torch  # imported here, so that a conversion without a cast does not need it

    return torch.frombuffer(window.memory, dtype=getattr(torch, window.tensor.dtype))


def _result_bytes(computation: Computation, sources: list[Window]) -> dict[str, Any]:
    """Return the row-major bytes of each result."""
    import torch

    results = {}
    for name, result in computation.run(sources).items():
        results[name] = result.contiguous().view(-1).view(torch.uint8).numpy()
    return results
