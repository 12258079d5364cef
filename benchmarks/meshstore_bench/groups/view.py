"""A view of a large tensor, which moves no bytes and so is compared with a call."""

from collections.abc import AsyncIterator
from typing import Any

from ..procs import empty_call
from ..rows import Result, Row, Skipped
from ..setup import Setup
from ..timing import Stopwatch, interleave
from ..values import check, distinct_values
from .small import CALL_BURST, SAMPLES_A_ROUND


async def measure(setup: Setup) -> AsyncIterator[Result]:
    workload = f"View {setup.size}"
    if reason := setup.lacks("view"):
        yield Skipped(workload, reason)
        return
    source = distinct_values(setup.nbytes)

    async def view() -> float:
        with Stopwatch() as opening:
            async with open_view("tensor") as arrived:
                pass
        check(arrived[-1], source[-1], "a view")  # reading it all would dwarf the row
        with Stopwatch() as closing:
            del arrived  # the bytes are let go when the tensor dies
        return opening.seconds + closing.seconds

    rounds = setup.rounds * SAMPLES_A_ROUND
    async with setup.store() as store, empty_call(CALL_BURST) as call:
        open_view: Any = store.view
        await store.put("tensor", source)
        samples, reference = await interleave(view, call, rounds, warm_ups=SAMPLES_A_ROUND)
        async with open_view("tensor") as whole:
            check(whole, source, "a view")
    yield Row(workload, samples, reference=reference, target=2)
