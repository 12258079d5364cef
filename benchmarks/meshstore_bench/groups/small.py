"""A small tensor, where the cost is in messages and not in bytes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from statistics import median

from ..procs import empty_call
from ..rows import Result, Row
from ..setup import Setup
from ..timing import Stopwatch, Trial, interleave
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

    async def in_a_row(call: Callable[[], Awaitable[object]]) -> float:
        """As the reference is taken. A lone call finds the caches cold."""
        seconds = []
        for _ in range(CALL_BURST):
            with Stopwatch() as watch:
                await call()
            seconds.append(watch.seconds)
        check(await store.get("small"), source, "a small tensor")
        return median(seconds)

    rounds, burst = setup.rounds * SAMPLES_A_ROUND, f"  one of {CALL_BURST} in a row"
    async with setup.store() as store, empty_call(CALL_BURST) as call:
        trials: list[tuple[str, Trial, float]] = [
            ("Put 4 KiB", put, 1.5),
            (burst, partial(in_a_row, partial(store.put, "small", source)), 0.3),
            ("Get 4 KiB", get, 1.5),
            (burst, partial(in_a_row, partial(store.get, "small")), 0.3),
        ]
        for workload, trial, target in trials:
            samples, reference = await interleave(trial, call, rounds, warm_ups=SAMPLES_A_ROUND)
            yield Row(workload, samples, NBYTES, reference, target)
