"""A volume's arena as GPUs reach it: pinned where it is used, until the volume gives pages back."""

import asyncio
import contextlib

import torch

from meshstore_core.memory import Mapping
from meshstore_core.messages.to_volume import Hold
from meshstore_core.net.link import Link
from meshstore_core.strides import reach
from meshstore_core.workers import in_thread

from . import cuda
from .copying import copy_on_gpus, use_one_thread
from .pieces import Piece, no_larger_than

CHECK_SECONDS = 2.0


class PinnedArena:
    def __init__(self, arena: Mapping, link: Link) -> None:
        self._arena = arena
        self._link = link
        self._pins = cuda.Pins()
        self._watcher: asyncio.Task[None] | None = None

    async def copy(self, pieces: list[Piece], offsets: dict[int, int], into_tensor: bool) -> None:
        # Asked while the extents are held, so the pages that are then pinned are theirs.
        epoch, device = await self._epoch(), pieces[0].tensor.device
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._unpin_when_freed(device))
        placed = [
            (piece, self._arena.address + offsets[piece.extent] + piece.offset, piece.strides)
            for piece in no_larger_than(pieces, cuda.MAX_COPY_BYTES)
        ]
        bounds: dict[int, tuple[int, int]] = {}  # by extent
        for piece, start, strides in placed:
            stop = start + reach(piece.shape, strides, piece.dtype.itemsize)
            low, high = bounds.get(piece.extent, (start, stop))
            bounds[piece.extent] = min(low, start), max(high, stop)

        def work(events: cuda.Order | None) -> None:
            use_one_thread()
            with self._pins.lock:
                cuda.use_device(device)
                self._pins.advance(epoch)
                self._pins.pin(bounds.values())
                copy_on_gpus(placed, into_tensor, events)

        await in_thread(work, cuda.order.get())

    async def _epoch(self) -> int:
        return (await self._link.call(Hold(0, []))).epoch

    async def _unpin_when_freed(self, device: torch.device) -> None:
        """Pinned pages stay in memory, whatever their volume does with them."""

        def advance(epoch: int | None) -> None:
            with self._pins.lock:
                cuda.use_device(device)
                self._pins.clear() if epoch is None else self._pins.advance(epoch)

        # CUDA is touched only when there is something to unpin: a call from here would spoil a
        # graph that the user is capturing. If it fails, the next round tries again.
        while self._pins.ranges or not self._link.closed:
            await asyncio.sleep(CHECK_SECONDS)
            with contextlib.suppress(RuntimeError):
                if self._link.closed:
                    await in_thread(advance, None)
                elif self._pins.is_stale(epoch := await self._epoch()):
                    await in_thread(advance, epoch)
