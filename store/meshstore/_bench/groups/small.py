"""A small tensor, where the cost is in messages and not in bytes."""

from collections.abc import AsyncIterator
from statistics import median

from ..procs import empty_call
from ..rows import Result, Row
from ..setup import Setup
from ..timing import Stopwatch, interleave
from ..values import check, distinct_values

NBYTES = 4096
SAMPLES_A_ROUND = 30
CALL_BURST = 7


async def measure(setup: Setup) -> AsyncIterator[Result]:
    source = distinct_values(NBYTES)

    async def put() -> float:
        source.add_(1)
        with Stopwatch() as watch:
            await store.put("small", source)
        check(await store.get("small"), source, "a small tensor")
        return watch.seconds

    async def get() -> float:
        await store.put("small", source.add_(1))
        with Stopwatch() as watch:
            arrived = await store.get("small")
        check(arrived, source, "a small tensor")
        return watch.seconds

    async def puts_in_a_row() -> float:
        """As the reference is taken. The lone put above finds the caches cold."""
        seconds = []
        for _ in range(CALL_BURST):
            with Stopwatch() as watch:
                await store.put("small", source)
            seconds.append(watch.seconds)
        return median(seconds)

    rounds = setup.rounds * SAMPLES_A_ROUND
    async with setup.store() as store, empty_call(CALL_BURST) as call:
        for workload, trial in [
            ("Put 4 KiB", put),
            ("  one of 7 in a row", puts_in_a_row),
            ("Get 4 KiB", get),
        ]:
            samples, reference = await interleave(trial, call, rounds, warm_ups=SAMPLES_A_ROUND)
            yield Row(workload, samples, NBYTES, reference, target=1.5)
