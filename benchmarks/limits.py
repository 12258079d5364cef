"""Time and memory at a large size and at ten times that: `python benchmarks/limits.py`.

The last column is the second over the first, so linear growth shows as 10.
"""

import asyncio
import os
import time
from contextlib import asynccontextmanager, contextmanager
from multiprocessing import get_context
from pathlib import Path

import torch

import meshstore as ts
from meshstore_core import addresses
from meshstore_core.net import sockets

BATCH = 10_000
WIDTH = 4  # so small that the figures are the bookkeeping's


def megabytes(pid):
    """RSS without shared memory and mapped files."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024 / 1e6


def numbered(name, start, stop):
    values = torch.arange(start * WIDTH, stop * WIDTH).reshape(-1, WIDTH)
    return {name.format(n): value for n, value in enumerate(values, start)}, values


def check(found, values):
    if not torch.equal(torch.stack(list(found.values())), values):
        raise AssertionError("the store returned other values than were put")


class Figures(dict):
    @contextmanager
    def timing(self, name):
        started = time.perf_counter()
        yield
        self[f"{name}, s"] = self.get(f"{name}, s", 0) + time.perf_counter() - started

    @asynccontextmanager
    async def growth(self):
        with sockets.dial(addresses.parse(await ts.address()).controller.unix) as connection:
            pids = {"controller": sockets.peer_pid(connection)}
        pids |= {"volume": (await ts.usage()).volumes[0].pid, "client": os.getpid()}
        before = {name: megabytes(pid) for name, pid in pids.items()}
        yield
        self.update({f"{name}, MB": megabytes(pid) - before[name] for name, pid in pids.items()})


async def many_keys(count, figures):
    def batches():
        return (numbered("sample/{}", at, at + BATCH) for at in range(0, count, BATCH))

    async with figures.growth():
        for batch, _ in batches():
            with figures.timing("put_batch"):
                await ts.put_batch(batch)
    for batch, values in batches():
        with figures.timing("get_batch"):
            found = await ts.get_batch(list(batch))
        check(found, values)
    with figures.timing("keys"):
        names = await ts.keys()
    if len(names) != count:
        raise AssertionError(f"the store lists {len(names)} of {count} keys")
    for at in range(0, count, BATCH):
        with figures.timing("delete_batch"):
            await ts.delete_batch(names[at : at + BATCH])


async def many_entries(count, figures):
    state, values = numbered("layers.{}.weight", 0, count)
    into = {name: torch.zeros_like(value) for name, value in state.items()}
    async with figures.growth():
        for turn in ("first", "second"):
            values += 1
            with figures.timing(f"{turn} put"):
                await ts.put_state_dict(state, "model")
            with figures.timing(f"{turn} get"):
                await ts.get_state_dict("model", into)
            check(into, values)


def measure(case, count):
    async def run():
        figures = Figures()
        await ts.initialize()
        try:
            await ts.put("warm-up", torch.ones(1))
            await ts.get("warm-up")
            await ts.delete("warm-up")
            await case(count, figures)
        finally:
            await ts.shutdown()
        return figures

    return asyncio.run(run())


def main():
    for title, case, count in (("Entries", many_entries, 10_000), ("Keys", many_keys, 100_000)):
        # A process for each, or the second would reuse the memory and caches of the first.
        with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            small, large = (pool.apply(measure, (case, size)) for size in (count, 10 * count))
        print(f"\n{title:<18}{count:>12,}{10 * count:>12,}{'ratio':>8}")
        for name, figure in small.items():
            ratio = f"{large[name] / figure:.1f}" if figure > 0 else "-"
            print(f"{name:<18}{figure:>12.2f}{large[name]:>12.2f}{ratio:>8}", flush=True)


if __name__ == "__main__":
    main()
