"""Moves bytes into and out of tensors that the copy kernel cannot address.

Those are tensors on a GPU, tensors of another dtype than the stored one, and conj or neg views.
They go through a small ring of host buffers, one batch at a time. In a get, the transport gathers a
batch's many pieces into a buffer, where each tensor lies packed, and torch then copies each tensor
whole. While torch copies one buffer, the transport fills the next. A put runs the same steps
backwards.

For a GPU the buffers are torch's own pinned memory, and the copies run on a side stream. That
stream first waits for the work that the caller had queued when it made the call. A buffer is reused
only once its copies have ended. Nothing here touches the GPU between calls, so it cannot disturb a
graph that is being captured then. "GPU" means whichever device `torch.accelerator` stands for.

This module needs only torch and the copy kernel, so that `benchmarks/gpu.py` runs on a GPU machine
without a store.
"""

import contextlib
import ctypes
import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, product
from math import prod
from typing import Any, NamedTuple

import torch

from meshstore_core.copying.engine import MAX_THREADS
from meshstore_core.copying.plan import Buffers
from meshstore_core.memory import scratch
from meshstore_core.workers import INLINE_BYTES, in_thread, together

GPU_BUFFER_BYTES = 32 << 20  # large, as each batch costs a round trip to its volumes
GPU_BUFFERS = 3
CPU_BUFFER_BYTES = 2 << 20  # one for each thread, and small enough to stay in the CPU's cache

_ALIGNMENT = 64
_CPU = torch.device("cpu")
_OMP_SET_NUM_THREADS = getattr(ctypes.CDLL(None), "omp_set_num_threads", None)
_SAME_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Shape = tuple[int, ...]


class Box(NamedTuple):
    """Consecutive elements of a staged tensor, and where they lie packed in a buffer."""

    tensor: int  # an index into the staged tensors
    corner: Shape
    shape: Shape
    offset: int
    nbytes: int


# Moves a batch between the store and its buffer. The n-th box lies in the n-th of the `Buffers`.
Move = Callable[[list[Box], Buffers], Awaitable[None]]


def is_direct(tensor: torch.Tensor, stored: torch.dtype) -> bool:
    """Whether the copy kernel can use the tensor's memory as it is, without staging."""
    is_plain = tensor.dtype is stored and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.is_cpu


class Streams:
    """Events that mark the work queued on the caller's streams when it made its call.

    Create it after the tensors are unwrapped, since unwrapping queues the waits for collectives
    that are still in flight. Create it before the first `await`, as other tasks may change the
    current stream.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._events: dict[torch.device, list[torch.Event]] = {}
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None:
            return
        for device in {tensor.device for tensor in tensors}:
            if device.type == accelerator.type:
                self._events[device] = [torch.accelerator.current_stream(device).record_event()]

    def include(self, later: "Streams") -> None:
        """Also wait for the events of `later`, which covers tensors created during the call."""
        for device, events in later._events.items():
            self._events.setdefault(device, []).extend(events)

    def wait(self) -> None:
        """Block until the marked work has ended, so that any thread and stream sees its results."""
        for event in chain.from_iterable(self._events.values()):
            event.synchronize()

    @contextlib.contextmanager
    def after_caller(self, device: torch.device) -> Iterator[None]:
        """Run the block's ops after the caller's queued work, and wait for them at its end.

        Use it on a worker thread, as it changes the thread's current device.
        """
        # Inference mode lets them write to parameters and to inference tensors alike.
        with torch.inference_mode():
            if device == _CPU:
                yield
                return
            torch.accelerator.set_device_index(device)  # or this thread would open GPU 0 as well
            stream, before = _side_stream(device), torch.accelerator.current_stream(device)
            for event in self._events[device]:
                stream.wait_event(event)
            # `with stream` would keep `before` in the stream object, which threads share.
            torch.accelerator.set_stream(stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(before)
                stream.record_event().synchronize()

    def fill(self, constants: list[tuple[torch.Tensor, int]]) -> None:
        """Fill each tensor with its constant."""
        for tensor, value in constants:
            with self.after_caller(tensor.device):
                tensor.detach().fill_(value)

    def assign(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """Do `tensor.copy_(source)` for a source on the CPU, a buffer's worth at a time."""
        with self.after_caller(tensor.device):
            for box in _cuts(tuple(source.shape), source.itemsize, GPU_BUFFER_BYTES):
                _queue_copy(_view(tensor, *box), _view(source, *box))


async def stage(
    tensors: Sequence[tuple[torch.Tensor, torch.dtype]],
    move: Move,
    streams: Streams,
    *,
    into_tensors: bool,
) -> None:
    """Fill some tensors (`into_tensors`) or read them, through the ring of buffers.

    Each tensor comes with its stored dtype. `move` is called for each batch, to transfer it between
    the buffer and the store. Once this has returned or raised, no copy is left running or queued.
    """
    by_device: dict[torch.device, list[int]] = {}
    for index, (tensor, _) in enumerate(tensors):
        by_device.setdefault(tensor.device, []).append(index)
    rings = (_Ring(tensors, device, streams, into_tensors) for device in by_device)
    await together(*(ring.run(by_device[ring.device], move) for ring in rings))


class _Ring:
    """The buffers for one device. Each has a task, which takes the next batch when it is free."""

    def __init__(
        self,
        tensors: Sequence[tuple[torch.Tensor, torch.dtype]],
        device: torch.device,
        streams: Streams,
        into_tensors: bool,
    ) -> None:
        self.device = device
        self._tensors = tensors
        self._streams = streams
        self._into_tensors = into_tensors
        self._is_gpu = device != _CPU

    async def run(self, indices: list[int], move: Move) -> None:
        threads = torch.get_num_threads()
        cpu_buffers = min(max(threads, 2), MAX_THREADS)
        remaining = self._batches(indices, GPU_BUFFER_BYTES if self._is_gpu else CPU_BUFFER_BYTES)
        firsts = list(islice(remaining, GPU_BUFFERS if self._is_gpu else cpu_buffers))
        size = firsts[0][-1].offset + firsts[0][-1].nbytes
        if len(firsts) > 1:
            size = GPU_BUFFER_BYTES if self._is_gpu else CPU_BUFFER_BYTES

        async def call(work: Callable[..., Any], *args: object) -> Any:
            if size > INLINE_BYTES or self._is_gpu:
                return await in_thread(work, *args)
            try:
                return work(*args)
            finally:
                _limit_threads(threads)  # the loop's later copies go by this count

        async def use_buffer(first: list[Box]) -> None:
            buffer = await call(self._allocate, size)
            for batch in chain([first], remaining):
                windows = Buffers.within(buffer.numpy().data, [box[-2:] for box in batch])
                if self._into_tensors:
                    await move(batch, windows)
                await call(self._exchange, batch, buffer)
                if not self._into_tensors:
                    await move(batch, windows)

        await together(*map(use_buffer, firsts))

    def _batches(self, indices: list[int], limit: int) -> Iterator[list[Box]]:
        """Pack the tensors into batches of at most `limit` bytes, cutting those that are larger."""
        batch: list[Box] = []
        used = 0
        for index in indices:
            tensor, dtype = self._tensors[index]
            for corner, shape in _cuts(tuple(tensor.shape), dtype.itemsize, limit):
                nbytes = prod(shape) * dtype.itemsize
                if used + nbytes > limit:
                    yield batch
                    batch, used = [], 0
                batch.append(Box(index, corner, shape, used, nbytes))
                used += nbytes + -nbytes % _ALIGNMENT
        yield batch

    def _allocate(self, size: int) -> torch.Tensor:
        if not self._is_gpu:
            return torch.frombuffer(scratch(size), dtype=torch.uint8)
        torch.accelerator.set_device_index(self.device)
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _exchange(self, batch: list[Box], buffer: torch.Tensor) -> None:
        """Copy a batch between the buffer and the tensors, casting if needed."""
        _limit_threads(1)  # or each of the ring's threads would start OpenMP threads
        with self._streams.after_caller(self.device):
            for index, corner, shape, offset, nbytes in batch:
                tensor, dtype = self._tensors[index]
                own, staged = _view(tensor, corner, shape), buffer[offset : offset + nbytes]
                staged = staged.view(dtype).view(shape)
                _queue_copy(*((own, staged) if self._into_tensors else (staged, own)))


def _cuts(shape: Shape, itemsize: int, limit: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a tensor into boxes of at most `limit` bytes. Yield each one's corner and shape."""
    if prod(shape) * itemsize <= limit:
        yield (0,) * len(shape), shape
        return
    dim = next(dim for dim in range(len(shape)) if prod(shape[dim + 1 :]) * itemsize <= limit)
    inner = shape[dim + 1 :]
    step = limit // (prod(inner) * itemsize)
    for outer in product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], step):
            yield (
                (*outer, start, *[0] * len(inner)),
                (*[1] * dim, min(step, shape[dim] - start), *inner),
            )


def _view(tensor: torch.Tensor, corner: Shape, shape: Shape) -> torch.Tensor:
    view = tensor.detach()
    for dim, (start, size) in enumerate(zip(corner, shape, strict=True)):
        view = view if size == view.shape[dim] else view.narrow(dim, start, size)
    return view


def _queue_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    is_lazy = target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg()
    if target.dtype is source.dtype and not is_lazy:
        bits = _SAME_BITS.get(target.itemsize, target.dtype)  # torch cannot copy every dtype
        target, source = target.view(bits), source.view(bits)
    elif target.device != source.device:
        # Casts happen on the GPU, so that the bus carries the stored dtype.
        host, gpu = (source, target) if source.is_cpu else (target, source)
        between = torch.empty(source.shape, dtype=host.dtype, device=gpu.device)
        source = between.copy_(source, non_blocking=True)
    target.copy_(source, non_blocking=True)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _limit_threads(count: int) -> None:
    """As `torch.set_num_threads`, for this thread alone. It does nothing without OpenMP."""
    torch.get_num_threads()  # torch sets a thread's count on first use, which must come first
    if _OMP_SET_NUM_THREADS is not None:
        _OMP_SET_NUM_THREADS(count)
