"""A training loop's stall when the ranks' tensors are compared: every rank has the whole model."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path
from tempfile import TemporaryDirectory

from monarch.actor import Actor, endpoint
from torch.distributed.device_mesh import init_device_mesh

import meshstore.sync as ts

from .. import llama
from ..procs import spawned
from ..ranks import copy_on, join
from ..rows import Reference, Result, Row, Skipped
from ..setup import Setup
from ..timing import Interval, first_start_to_last_end

RANKS = 2
WARM_UPS = 3
WAYS = ("Checkpointer.save", "publish", "put_state_dict")


class _Replica(Actor):
    def __init__(self, store_name: str, entries: llama.Entries, folder: Path) -> None:
        join(RANKS, str(folder / "rendezvous"))
        whole: llama.Entries = {name: (shape, None) for name, (shape, _) in entries.items()}
        self.rank = llama.OneRank(whole, init_device_mesh("cpu", (RANKS,)))
        self.state = {name: tensor.to_local() for name, tensor in self.rank.state.items()}
        self.store_name = store_name
        self.checkpoints = ts.Checkpointer(folder / "run", keep=1, store_name=store_name)
        self.publisher = ts.Publisher("published", store_name=store_name)

    @endpoint
    def copy(self) -> Interval:
        start = time.monotonic()
        self.rank.copy()
        return start, time.monotonic()

    @endpoint
    def stall(self, way: str, step: int) -> Interval:
        start = time.monotonic()
        if way == "Checkpointer.save":
            self.checkpoints.save(step, {"model": self.state})
        elif way == "publish":
            self.publisher.publish(self.state, step)
        else:
            ts.put_state_dict(self.state, "put", self.store_name, version=step, writers=RANKS)
        return start, time.monotonic()

    @endpoint
    def step(self) -> None:
        self.checkpoints.wait()
        self.rank.step()

    @endpoint
    def close(self) -> None:
        self.checkpoints.close()


async def measure(setup: Setup) -> AsyncIterator[Result]:
    entries = llama.entries(setup.nbytes // 2)
    nbytes = llama.size(entries)
    title = f"A stall to compare {nbytes / 1e6:,.0f} MB of replicas on {RANKS}"
    if setup.module != "meshstore":
        yield Skipped(title, f"{setup.module} does not compare replicas")
        return
    times: defaultdict[str, list[float]] = defaultdict(list)
    with TemporaryDirectory(prefix="meshstore-bench-") as folder:
        async with setup.store(RANKS) as store, spawned(RANKS) as procs:
            ranks = procs.spawn("replicas", _Replica, store.name, entries, Path(folder))
            for step in range(WARM_UPS + setup.rounds):
                if step == WARM_UPS:
                    times.clear()
                for way in WAYS:
                    await ranks.step.call()
                    times["copy"].append(await copy_on(ranks).trial())
                    times[way].append(first_start_to_last_end(await ranks.stall.call(way, step)))
            await ranks.close.call()
    for way in WAYS:
        yield Row(
            f"{title}: {way}", times[way], nbytes, Reference("copy", times["copy"]), target=1.2
        )
