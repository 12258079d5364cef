"""A fresh store's first put, which pays for connecting and for page faults."""

from collections.abc import AsyncIterator
from functools import partial

from ..rows import Result, Row, Skipped
from ..setup import Setup
from ..timing import Stopwatch, interleave
from ..values import check, distinct_values, warm_copy


async def measure(setup: Setup) -> AsyncIterator[Result]:
    source = distinct_values(setup.nbytes)
    copy = warm_copy(source)

    async def first_put(**options: int) -> float:
        async with setup.store(1, **options) as store:
            with Stopwatch() as watch:
                await store.put("tensor", source)
            check(await store.get("tensor"), source, "the first tensor")
        return watch.seconds

    # Its target is to beat Ray, and so stands among the peers' rows.
    samples, reference = await interleave(first_put, copy, setup.slow_rounds, warm_ups=1)
    yield Row(f"First put of {setup.size}", samples, source.nbytes, reference)

    workload = f"First put of {setup.size} after reserve="
    if reason := setup.lacks("initialize", "reserve"):
        yield Skipped(workload, reason)
        return
    reserved_put = partial(first_put, reserve=source.nbytes)
    samples, reference = await interleave(reserved_put, copy, setup.slow_rounds, warm_ups=1)
    yield Row(workload, samples, source.nbytes, reference, target=2)
