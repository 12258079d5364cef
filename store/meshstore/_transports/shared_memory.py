"""On the volume's host: map its arena once, and copy straight between it and the tensors."""

import asyncio
import os
import socket
import weakref

import torch

from meshstore_core.memory import Mapping
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.net import sockets
from meshstore_core.net.link import BrokenLinkError, Link
from meshstore_core.workers import INLINE_BYTES, run_in_threads

from .base import Transport
from .copying import copy_piece, use_one_thread
from .pieces import Piece, batches
from .pinned import PinnedArena

MAX_TASK_BYTES = 16 << 20  # small enough to share out evenly, and to cancel between
MAX_THREADS = 8  # enough to fill the memory bus


class SharedMemory(Transport):
    def __init__(self, volume: VolumeInfo, link: Link, fd: int) -> None:
        super().__init__(volume, link)
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        self._arena = Mapping(fd, 0, volume.arena_bytes)
        self._pinned: PinnedArena | None = None

    @classmethod
    async def open(cls, volume: VolumeInfo, link: Link) -> "SharedMemory":
        return cls(volume, link, await asyncio.to_thread(_receive_memory, volume, link.timeout))

    async def read(self, pieces: list[Piece], offsets: dict[int, int]) -> None:
        await self._copy(pieces, offsets, into_tensor=True)
        if self.link.closed:  # the hold went with it, so the bytes may have changed under the copy
            raise BrokenLinkError(f"the connection to {self.link.peer} broke")

    async def write(self, pieces: list[Piece], offsets: dict[int, int]) -> None:
        await self._copy(pieces, offsets, into_tensor=False)

    async def _copy(self, pieces: list[Piece], offsets: dict[int, int], into_tensor: bool) -> None:
        def copy(batch: list[Piece]) -> None:
            use_one_thread()
            base = self._arena.address
            for piece in batch:
                address = base + offsets[piece.extent] + piece.offset
                copy_piece(piece, address, piece.strides, into_tensor=into_tensor)

        if torch.cuda.is_initialized() and any(piece.tensor.is_cuda for piece in pieces):
            self._pinned = self._pinned or PinnedArena(self._arena, self.link)
            await self._pinned.copy([p for p in pieces if p.tensor.is_cuda], offsets, into_tensor)
            pieces = [piece for piece in pieces if not piece.tensor.is_cuda]
        total = sum([piece.nbytes for piece in pieces])
        if total <= INLINE_BYTES and all(piece.tensor.is_cpu for piece in pieces):
            return copy(pieces)
        # Small pieces are bound by the interpreter, where more threads only contend.
        is_bulk = total > len(pieces) * (64 << 10)
        threads = min(torch.get_num_threads(), MAX_THREADS, total // (4 * INLINE_BYTES))
        threads = max(threads, 1) if is_bulk else 1
        tasks = batches(pieces, max(INLINE_BYTES, min(MAX_TASK_BYTES, total // threads + 4096)))
        await run_in_threads(copy, tasks, threads)


def _receive_memory(volume: VolumeInfo, timeout: float) -> int:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(sockets.memory_socket(volume.endpoint.unix))
            _, fds, _, _ = socket.recv_fds(connection, 1, 1)
            if not fds:
                raise OSError("it sent no file; is this process at its limit of open files?")
    except OSError as error:
        raise BrokenLinkError(f"cannot map the memory of volume {volume.rank}: {error}") from None
    os.set_inheritable(fds[0], False)
    return fds[0]
