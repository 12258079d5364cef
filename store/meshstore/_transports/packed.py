"""Transports that send pieces end to end, in bounded batches with a few in flight."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable

import numpy as np
from numpy.typing import NDArray

from meshstore_core.messages.spans import Span
from meshstore_core.strides import packed_strides
from meshstore_core.workers import INLINE_BYTES, in_thread, together

from . import cuda
from .base import Transport
from .copying import copy_on_gpus, copy_piece, own_bytes, use_one_thread
from .pieces import Piece, batches


class Packed(Transport):
    batch_bytes = 4 << 20
    in_flight = 3

    @abstractmethod
    async def fetch(self, spans: list[Span], into: memoryview) -> None: ...

    @abstractmethod
    async def send(self, spans: list[Span], payload: memoryview) -> None: ...

    async def read(self, pieces: list[Piece], offsets: dict[int, int]) -> None:
        await self._pipeline(self._read_batch, pieces)

    async def write(self, pieces: list[Piece], offsets: dict[int, int]) -> None:
        await self._pipeline(self._write_batch, pieces)

    async def _pipeline(
        self, move: Callable[[list[Piece], "_Staging"], Awaitable[None]], pieces: list[Piece]
    ) -> None:
        total = sum([piece.nbytes for piece in pieces])
        # Widest dtype first, so that every piece is aligned in its batch.
        ordered = sorted(pieces, key=lambda piece: -piece.dtype.itemsize)
        remaining = batches(ordered, self.batch_bytes)

        async def lane() -> None:
            staging = _Staging(min(total, self.batch_bytes))
            for batch in remaining:
                await move(batch, staging)

        await together(*(lane() for _ in range(self.in_flight if total > self.batch_bytes else 1)))

    async def _read_batch(self, batch: list[Piece], staging: "_Staging") -> None:
        spans = [piece.span() for piece in batch]
        if len(batch) == 1 and (direct := own_bytes(batch[0])):
            return await self.fetch(spans, direct)
        await self.fetch(spans, staging.window(batch))
        await staging.copy(batch, into_tensor=True)

    async def _write_batch(self, batch: list[Piece], staging: "_Staging") -> None:
        spans = [piece.span() for piece in batch]
        if len(batch) == 1 and (direct := own_bytes(batch[0])):
            return await self.send(spans, direct)
        await staging.copy(batch, into_tensor=False)
        await self.send(spans, staging.window(batch))


class _Staging:
    """A buffer for pieces that do not lie in their tensors as they travel."""

    def __init__(self, size: int) -> None:
        self._buffer: NDArray[np.uint8] = np.empty(size, np.uint8)  # untouched, it takes no memory

    def window(self, batch: list[Piece]) -> memoryview:
        return self._buffer[: sum([piece.nbytes for piece in batch])].data

    async def copy(self, batch: list[Piece], into_tensor: bool) -> None:
        events = cuda.order.get()

        def copy_all(pieces: list[Piece]) -> None:
            use_one_thread()
            address, on_gpus = self._buffer.ctypes.data, []
            for piece in pieces:
                strides = packed_strides(piece.shape, piece.dtype.itemsize)
                if piece.tensor.is_cuda:
                    on_gpus.append((piece, address, strides))
                else:
                    copy_piece(piece, address, strides, into_tensor=into_tensor)
                address += piece.nbytes
            if on_gpus:
                copy_on_gpus(on_gpus, into_tensor, events)

        if len(self._buffer) <= INLINE_BYTES and all(piece.tensor.is_cpu for piece in batch):
            copy_all(batch)
        else:
            await in_thread(copy_all, batch)
