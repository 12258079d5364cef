"""Copies between GPUs and host memory. Needs torch alone: no Monarch, and no store.

A call notes where its caller's streams stand. Its copies queue behind that on a stream of their
own, all at once, and are waited for once.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

MAX_COPY_BYTES = 16 << 20  # bounds the device buffer for a cast or a strided tensor
PIN_GRANULE = 2 << 20

_PORTABLE = 1  # pinned for every device
_SAME_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Order = dict[torch.device, Any]  # an event on the caller's stream of each device

order: ContextVar[Order | None] = ContextVar("meshstore_cuda_order", default=None)


@contextmanager
def after_current_streams(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Order this task's copies after the work that it has queued.

    Enter before the first `await`: other tasks may change the thread's current stream.
    """
    events: Order = {}
    if torch.cuda.is_initialized():
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            events[device] = torch.cuda.current_stream(device).record_event()
    token = order.set(events)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # closed by the collector, from another context
            order.reset(token)


def copy_all(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], events: Order | None) -> None:
    """On a worker thread: copy each `(target, source)`, of which one is on a GPU, and wait."""
    streams: dict[torch.device, Any] = {}
    try:
        with torch.inference_mode():
            for target, source in pairs:
                device = target.device if target.is_cuda else source.device
                if device not in streams:
                    streams[device] = _stream_after(device, events)
                with torch.cuda.stream(streams[device]):
                    queue_copy(target, source, device)
    finally:
        for stream in streams.values():
            stream.synchronize()


def fill(tensor: torch.Tensor, value: int, events: Order | None) -> None:
    stream = _stream_after(tensor.device, events)
    with torch.cuda.stream(stream):
        tensor.fill_(value)
    stream.synchronize()


def _stream_after(device: torch.device, events: Order | None) -> Any:
    use_device(device)
    if events and device in events:
        _stream(device).wait_event(events[device])
    return _stream(device)


def queue_copy(target: torch.Tensor, source: torch.Tensor, device: torch.device) -> None:
    """Casts happen on the device, so that the bus carries the stored dtype."""
    is_lazy = target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg()
    if target.dtype is source.dtype and not is_lazy:
        bits = _SAME_BITS.get(target.itemsize, target.dtype)  # torch cannot copy every dtype
        target.view(bits).copy_(source.view(bits), non_blocking=True)
        return
    stored = source.dtype if target.device == device else target.dtype
    staged = torch.empty(source.shape, dtype=stored, device=device)
    staged.copy_(source, non_blocking=True)
    target.copy_(staged, non_blocking=True)


class Pins:
    """The ranges of one mapping that are registered with CUDA. Hold `lock` while copying.

    `epoch` rises whenever the mapping's owner gives pages back. A registration would go on
    pointing at the old pages, so all are then dropped.
    """

    def __init__(
        self,
        register: Callable[[int, int], bool] | None = None,
        unregister: Callable[[int], object] | None = None,
    ) -> None:
        self.lock = threading.Lock()
        self.ranges: dict[int, int] = {}  # start to stop
        self._register = register or _register
        self._unregister = unregister or _unregister
        self._epoch = 0
        self._has_failed = False  # in this epoch; pageable copies work, more slowly

    def is_stale(self, epoch: int) -> bool:
        return epoch > self._epoch and bool(self.ranges)

    def advance(self, epoch: int) -> None:
        if epoch > self._epoch:
            self._epoch = epoch
            self.clear()

    def pin(self, spans: Iterable[tuple[int, int]]) -> None:
        """Pin each `[start, stop)`. Neighbours are merged first, so each is registered once."""
        merged: list[list[int]] = []
        for start, stop in sorted(span for span in spans if span[0] < span[1]):
            start, stop = start - start % PIN_GRANULE, stop + -stop % PIN_GRANULE
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        for start, stop in merged:
            self._pin(start, stop)

    def _pin(self, start: int, stop: int) -> None:
        touched = {a: b for a, b in self.ranges.items() if a < stop and start < b}
        if any(a <= start and stop <= b for a, b in touched.items()):
            return
        # CUDA refuses a copy that crosses the edge of a registration, so neighbours become one.
        for first in touched:
            self._unregister(first)
            del self.ranges[first]
        start, stop = min([start, *touched]), max([stop, *touched.values()])
        self._has_failed = self._has_failed or not self._register(start, stop - start)
        if not self._has_failed:
            self.ranges[start] = stop

    def clear(self) -> None:
        self._has_failed = False
        while self.ranges:
            self._unregister(self.ranges.popitem()[0])


@functools.cache
def _stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@functools.cache
def _driver() -> ctypes.CDLL:
    """The driver's API: unlike the runtime's, its failures leave no error for the next kernel."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuMemHostRegister_v2.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]
    driver.cuMemHostUnregister.argtypes = [ctypes.c_void_p]
    return driver


def use_device(device: torch.device) -> None:
    """Give this thread a CUDA context, as the driver's API needs, without opening another GPU."""
    torch.cuda.set_device(device)
    _stream(device).query()


def _register(address: int, size: int) -> bool:
    try:
        return not _driver().cuMemHostRegister_v2(address, size, _PORTABLE)
    except OSError:  # no such driver, as under ROCm
        return False


def _unregister(address: int) -> None:
    if code := _driver().cuMemHostUnregister(address):
        raise RuntimeError(f"CUDA could not unpin the store's memory (error {code})")
