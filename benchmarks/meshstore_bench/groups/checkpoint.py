"""Save and load, beside DCP and the raw disk. The files go where TMPDIR says.

Either target is enough: twice DCP's speed, or 90% of the disk's.
"""

import os
import shutil
import threading
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

from ..memory import descendants, private_bytes, reset_page_cache
from ..rows import Reference, Result, Row, Skipped
from ..setup import Setup, Store
from ..timing import Stopwatch
from ..values import check, distinct_values

VOLUMES = 2
TENSORS = 32

Seconds = dict[str, float]  # by who took them: "store", "DCP" and "disk"


async def measure(setup: Setup) -> AsyncIterator[Result]:
    workloads = f"Save {setup.size}, with fsync", f"Load {setup.size}, not cached"
    if reason := setup.lacks("save") or setup.lacks("load"):
        for workload in workloads:
            yield Skipped(workload, reason)
        return
    source = distinct_values(setup.nbytes)
    saves, loads = [], []
    with TemporaryDirectory(prefix="meshstore-bench-") as temporary:
        folder, earlier = Path(temporary, "round"), descendants()
        async with setup.store(VOLUMES) as saver, setup.store(VOLUMES) as loader:
            # Memory is taken at first use, before any allocator has buffers to hand out again.
            pids, first = {os.getpid(), *descendants() - earlier}, Path(temporary, "first")
            await saver.put_state_dict(_state_dict(source), "state")
            peaks = [
                await _peak_megabytes(saver, pids, partial(saver.save, "state", first)),
                await _peak_megabytes(loader, pids, partial(loader.load, first, "state")),
            ]
            shutil.rmtree(first)
            for _ in range(1 + setup.slow_rounds):
                folder.mkdir()
                saves.append(await _save(saver, source.add_(1), folder))
                loads.append(await _load(loader, source, folder))
                shutil.rmtree(folder)
    for workload, rounds, peak in zip(workloads, (saves[1:], loads[1:]), peaks, strict=True):
        ours, theirs, disk = ([each[who] for each in rounds] for who in ("store", "DCP", "disk"))
        yield Row(workload, ours, source.nbytes, Reference("DCP", theirs), target=0.5)
        beside = "  or else, beside the raw disk"
        yield Row(beside, ours, source.nbytes, Reference("disk", disk), target=1.11)
        yield Row("  peak memory beyond the stored bytes", [peak], unit="MB")


async def _save(store: Store, source: torch.Tensor, folder: Path) -> Seconds:
    reset_page_cache(folder, source)
    with Stopwatch() as disk, open(folder / "raw", "wb") as file:
        file.write(source.numpy().data)
        file.flush()
        os.fsync(file.fileno())
    # DCP would write all of a view's storage, or copy the view first.
    state = {name: tensor.clone() for name, tensor in _state_dict(source).items()}
    writer = FileSystemWriter(folder / "dcp", sync_files=True)
    reset_page_cache(folder, source)
    theirs = _time_dcp(partial(dcp_save, state, storage_writer=writer, no_dist=True))
    await store.put_state_dict(state, "state")
    reset_page_cache(folder, source)
    with Stopwatch() as ours:
        await store.save("state", folder / "ours")
    return {"store": ours.seconds, "DCP": theirs, "disk": disk.seconds}


async def _load(store: Store, expected: torch.Tensor, folder: Path) -> Seconds:
    arrived = torch.zeros_like(expected)
    reset_page_cache(folder, expected)
    with Stopwatch() as disk, open(folder / "raw", "rb") as file:
        file.readinto(arrived.numpy().data)
    check(arrived, expected, "a raw file")
    state = _state_dict(arrived.zero_())
    reset_page_cache(folder, expected)
    theirs = _time_dcp(partial(dcp_load, state, checkpoint_id=folder / "dcp", no_dist=True))
    check(arrived, expected, "DCP's checkpoint")
    reset_page_cache(folder, expected)
    with Stopwatch() as ours:
        await store.load(folder / "ours", "state")
    await store.get_state_dict("state", _state_dict(arrived.zero_()))
    check(arrived, expected, "a checkpoint")
    return {"store": ours.seconds, "DCP": theirs, "disk": disk.seconds}


def _state_dict(flat: torch.Tensor) -> dict[str, torch.Tensor]:
    return {f"layers.{index}.weight": each for index, each in enumerate(flat.chunk(TENSORS))}


def _time_dcp(call: Callable[[], object]) -> float:
    with warnings.catch_warnings(), Stopwatch() as watch:
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        call()
    return watch.seconds


async def _peak_megabytes(
    store: Store, pids: set[int], call: Callable[[], Awaitable[object]]
) -> float:
    """The rise of these processes' own memory, and of the arenas' beyond what they store."""
    before, samples, ended = await store.usage(), [private_bytes(pids)], threading.Event()

    def watch() -> None:
        while not ended.wait(0.002):
            samples.append(private_bytes(pids))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        await call()
    finally:
        ended.set()
        watcher.join()
    rise, after = max(*samples, private_bytes(pids)) - samples[0], await store.usage()
    spare = (after.reserved_bytes - before.reserved_bytes) - (after.used_bytes - before.used_bytes)
    return float(rise + max(spare, 0)) / 1e6
