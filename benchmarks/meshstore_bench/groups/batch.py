"""Many small tensors in one call, where the cost is in the work for each key."""

from collections.abc import AsyncIterator

import torch

from ..procs import empty_call
from ..rows import Result, Row, Skipped
from ..setup import Setup
from ..timing import Stopwatch, interleave
from ..values import check, distinct_values

KEYS = 2000
NBYTES = 4096
CALL_BURST = 21


async def measure(setup: Setup) -> AsyncIterator[Result]:
    slices = distinct_values(KEYS * NBYTES).chunk(KEYS)
    batch = {f"key{index}": each.clone() for index, each in enumerate(slices)}

    def change_batch() -> None:
        for tensor in batch.values():
            tensor.add_(1)

    def check_batch(arrived: dict[str, torch.Tensor]) -> None:
        for key, tensor in batch.items():
            check(arrived.get(key), tensor, f"{key!r} of a batch")

    async def put() -> float:
        change_batch()
        with Stopwatch() as watch:
            await store.put_batch(batch)
        check_batch(await store.get_batch(list(batch)))
        return watch.seconds

    async def get() -> float:
        change_batch()
        await store.put_batch(batch)
        with Stopwatch() as watch:
            arrived = await store.get_batch(list(batch))
        check_batch(arrived)
        return watch.seconds

    trials = {f"Put a batch of {KEYS:,} x 4 KiB": put, f"Get a batch of {KEYS:,} x 4 KiB": get}
    if reason := setup.lacks("put_batch") or setup.lacks("get_batch"):
        for workload in trials:
            yield Skipped(workload, reason)
        return
    async with setup.store() as store, empty_call(CALL_BURST) as call:
        for workload, trial in trials.items():
            samples, reference = await interleave(trial, call, setup.rounds)
            yield Row(workload, samples, KEYS * NBYTES, reference, target=25)
