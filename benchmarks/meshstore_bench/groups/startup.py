"""The time to start a store, and the memory that its processes then take."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from ..memory import descendants, pss_megabytes
from ..procs import empty_spawn
from ..rows import Result, Row
from ..setup import Setup
from ..timing import Stopwatch, interleave
from ..values import check, distinct_values

VOLUMES = 8


async def measure(setup: Setup) -> AsyncIterator[Result]:
    probe = distinct_values(4096)
    megabytes = []

    async def start() -> float:
        earlier = descendants()
        async with AsyncExitStack() as running:
            with Stopwatch() as watch:
                store = await running.enter_async_context(setup.store(VOLUMES))
            await store.put("probe", probe)
            check(await store.get("probe"), probe, "a new store's tensor")
            megabytes.append(pss_megabytes(descendants() - earlier))
        return watch.seconds

    spawn = empty_spawn(VOLUMES)
    samples, reference = await interleave(start, spawn, setup.slow_rounds, warm_ups=1)
    yield Row(f"Start {VOLUMES} volumes", samples, reference=reference, target=2)
    yield Row(f"Memory (PSS) with {VOLUMES} volumes", megabytes[1:], target=750, unit="MB")
