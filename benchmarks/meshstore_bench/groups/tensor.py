"""One large tensor, put and got again and again."""

from collections.abc import AsyncIterator
from itertools import count

import torch

from ..rows import Result, Row
from ..setup import Setup
from ..timing import Stopwatch, interleave
from ..values import check, distinct_values, warm_copy


async def measure(setup: Setup) -> AsyncIterator[Result]:
    source = distinct_values(setup.nbytes)
    destination = torch.zeros_like(source)
    copy, steps = warm_copy(source), count()

    async def put_same_key() -> float:
        source.add_(1)
        with Stopwatch() as watch:
            await store.put("tensor", source)
        check(await store.get("tensor", destination), source, "a tensor put over another")
        return watch.seconds

    async def put_new_key() -> float:
        step = next(steps)
        source.add_(1)
        with Stopwatch() as watch:
            await store.put(f"step{step}", source)
            await store.delete(f"step{step - 1}" if step else "tensor")
        check(await store.get(f"step{step}", destination), source, "a tensor under a new key")
        return watch.seconds

    async def get_in_place() -> float:
        destination.zero_()
        with Stopwatch() as watch:
            await store.get("tensor", destination)
        check(destination, source, "a tensor got in place")
        return watch.seconds

    async def get_new() -> float:
        with Stopwatch() as watch:
            arrived = await store.get("tensor")
        check(arrived, source, "a tensor got anew")
        return watch.seconds

    for workload, trial, target in [
        (f"Put {setup.size}, same key again", put_same_key, 0.85),
        (f"Put {setup.size}, new key, delete the old", put_new_key, 0.85),
        (f"Get {setup.size} into a tensor", get_in_place, 0.85),
        (f"Get {setup.size} as a new tensor", get_new, 1.5),
    ]:
        async with setup.store() as store:
            await store.put("tensor", source)
            samples, reference = await interleave(trial, copy, setup.rounds)
        yield Row(workload, samples, source.nbytes, reference, target)
