"""Check and time the GPU copies against a pinned `copy_`. Needs only torch and a GPU."""

import mmap
import os
import runpy
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

NBYTES = 1 << 30
# By its path, so that none of the package's other dependencies need be installed.
MODULE = Path(__file__).parent.parent / "store/meshstore/_transports/cuda.py"


def seconds(copy):
    def once():
        torch.cuda.synchronize()
        start = time.perf_counter()
        copy()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return statistics.median([once() for _ in range(7)][2:])


def main():
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    cuda = SimpleNamespace(**runpy.run_path(str(MODULE)))
    fd = os.memfd_create("arena")
    os.ftruncate(fd, NBYTES + 2 * cuda.PIN_GRANULE)
    memory = torch.frombuffer(mmap.mmap(fd, 0), dtype=torch.uint8).zero_()
    arena = memory[-memory.data_ptr() % cuda.PIN_GRANULE :][:NBYTES].view(torch.int32)
    values = torch.arange(len(arena), dtype=torch.int32, device="cuda")
    arrived, pinned = torch.zeros_like(values), torch.empty_like(arena).pin_memory()
    cuda.use_device(values.device)
    pins = cuda.Pins()
    pins.pin([(arena.data_ptr(), arena.data_ptr() + NBYTES)])
    print("The arena is", "pinned." if pins.ranges else "not pinned: CUDA refused.")

    def ours(target, source):
        step = cuda.MAX_COPY_BYTES // target.itemsize
        with cuda.after_current_streams([target, source]):
            pairs = zip(target.split(step), source.split(step), strict=True)
            cuda.copy_all(pairs, cuda.order.get())

    for name, store, reference in (
        ("put", lambda: ours(arena, values), lambda: pinned.copy_(values)),
        ("get", lambda: ours(arrived, arena), lambda: values.copy_(pinned)),
    ):
        taken, best = seconds(store), seconds(reference)
        print(
            f"{name}: {NBYTES / taken / 1e9:.1f} GB/s, {taken / best:.2f} of a pinned copy_'s time"
        )
    pins.clear()
    if not torch.equal(arrived, values):
        sys.exit("Wrong values arrived.")


if __name__ == "__main__":
    main()
