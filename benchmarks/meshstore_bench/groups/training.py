"""A training loop's checkpoints, by `Checkpointer` and by `dcp.async_save` and `dcp.load`.

DCP has the settings that stall a CPU loop least: one stager whose buffers every save reuses, and a
planner that caches its plan. Both sync their files. The files go where TMPDIR says.
"""

import shutil
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from monarch.actor import Actor, endpoint
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch.distributed.device_mesh import init_device_mesh

from meshstore.sync import Checkpointer

from .. import llama
from ..memory import descendants, private_and_shared_bytes, reset_page_cache
from ..procs import spawned
from ..ranks import copy_on, join
from ..rows import Reference, Result, Row, Skipped
from ..setup import Setup
from ..timing import Interval, first_start_to_last_end

RANKS = 2
WARM_UPS = 2


class _TrainingRank(Actor):
    def __init__(self, store_name: str, entries: llama.Entries, folder: Path) -> None:
        join(RANKS, str(folder / "rendezvous"))
        self.rank = llama.OneRank(entries, init_device_mesh("cpu", (RANKS,)), is_fsdp=True)
        self.state, self.folder = {"model": self.rank.state}, folder
        self.ours = Checkpointer(folder / "ours", store_name=store_name)
        self.stager = staging.DefaultStager(staging.StagingOptions(False, False, False, False))
        self.planner = DefaultSavePlanner(enable_plan_caching=True)

    @endpoint
    def step(self) -> None:
        self.rank.step()

    @endpoint
    def copy(self) -> Interval:
        start = time.monotonic()
        self.rank.copy()
        return start, time.monotonic()

    @endpoint
    def save(self, who: str, step: int) -> tuple[float, float, float]:
        """When it began, when the loop could go on, and when the step was durable."""
        start = time.monotonic()
        if who == "ours":
            self.ours.save(step, self.state)
            wait: Any = self.ours.wait
        else:
            writer = FileSystemWriter(self.folder / who / f"step-{step}", sync_files=True)
            saving: Any = async_save(
                self.state, storage_writer=writer, planner=self.planner, async_stager=self.stager
            )
            wait = saving.result
        free = time.monotonic()
        wait()
        return start, free, time.monotonic()

    @endpoint
    def restore(self, who: str, step: int) -> Interval:
        start = time.monotonic()
        if who == "ours":
            self.ours.restore(self.state)
        else:
            dcp_load(self.state, checkpoint_id=self.folder / who / f"step-{step}")
        return start, time.monotonic()

    @endpoint
    def clear(self) -> None:
        self.rank.clear()

    @endpoint
    def check(self) -> None:
        self.rank.check()


async def measure(setup: Setup) -> AsyncIterator[Result]:
    entries = llama.entries(setup.nbytes)
    nbytes = llama.size(entries)
    title = f"A loop's stall to save {nbytes / 1e6:,.0f} MB, FSDP on {RANKS}"
    if setup.module != "meshstore":
        yield Skipped(title, f"{setup.module} has no Checkpointer")
        return
    times: defaultdict[str, list[float]] = defaultdict(list)
    peaks, filler = {}, torch.zeros(nbytes, dtype=torch.uint8)

    async def save(who: str, step: int) -> None:
        reset_page_cache(folder, filler)
        starts, frees, ends = zip(*(await ranks.save.call(who, step)).values(), strict=True)
        times[f"{who} stall"].append(max(frees) - min(starts))
        times[f"{who} durable"].append(max(ends) - min(starts))

    async def restore(who: str, step: int, name: str) -> None:
        await ranks.clear.call()
        reset_page_cache(folder, filler)
        times[name].append(first_start_to_last_end(await ranks.restore.call(who, step)))
        await ranks.check.call()

    with TemporaryDirectory(prefix="meshstore-bench-") as temporary:
        folder, earlier = Path(temporary), descendants()
        async with setup.store(RANKS) as store, spawned(RANKS) as procs:
            ranks = procs.spawn("trainers", _TrainingRank, store.name, entries, folder)
            await ranks.step.call()
            for who in ("DCP", "ours"):
                with _peak(descendants() - earlier) as peaks[who]:
                    for step in range(WARM_UPS):
                        await save(who, step)
            times.clear()
            steps = range(WARM_UPS, WARM_UPS + setup.rounds)
            for step in steps:
                await ranks.step.call()
                times["copy"].append(await copy_on(ranks).trial())
                for who in ("DCP", "ours"):
                    await save(who, step)
                    shutil.rmtree(folder / who / f"step-{step - WARM_UPS}")
            for _ in range(setup.slow_rounds):
                await restore("ours", steps[-1], "memory")
            await store.delete_batch(await store.keys())
            for _ in range(setup.slow_rounds):
                await restore("DCP", steps[-1], "DCP load")
                await restore("ours", steps[-1], "disk")

    def beside(name: str) -> Reference:
        return Reference("DCP", times[f"DCP {name}"])

    yield Row(title, times["ours stall"], nbytes, Reference("copy", times["copy"]), target=1.2)
    yield Row("  the stall of a save", times["ours stall"], nbytes, beside("stall"))
    yield Row("  a save, until durable", times["ours durable"], nbytes, beside("durable"))
    yield Row(
        "  peak memory for saving", peaks["ours"], 0, Reference("DCP", peaks["DCP"]), unit="MB"
    )
    yield Row("Restore from disk, not cached", times["disk"], nbytes, beside("load"), target=0.7)
    yield Row("Restore from the store's memory", times["memory"], nbytes, beside("load"))


@contextmanager
def _peak(pids: set[int]) -> Iterator[list[float]]:
    """Gives a list, which after the block holds the most megabytes that it had added."""
    samples, ended, result = [private_and_shared_bytes(pids)], threading.Event(), list[float]()

    def watch() -> None:
        while not ended.wait(0.005):
            samples.append(private_and_shared_bytes(pids))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield result
    finally:
        ended.set()
        watcher.join()
    result.append(max(max(samples) - samples[0], 1) / 1e6)
