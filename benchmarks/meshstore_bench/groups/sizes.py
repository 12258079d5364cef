"""From 4 KiB to four times the large tensor: the first step, later ones, and the memory taken."""

from collections.abc import AsyncIterator

import torch

from ..memory import descendants, peak_megabytes
from ..rows import Result, Row
from ..setup import MIB, Setup, size_text
from ..timing import Stopwatch, interleave
from ..values import check, distinct_values, warm_copy


async def measure(setup: Setup) -> AsyncIterator[Result]:
    sizes = {size for size in (4 << 10, 256 << 10, 4 * MIB, 64 * MIB) if size < setup.nbytes}
    for nbytes in sorted({*sizes, 4 * setup.nbytes}):
        async for row in _one_size(setup, nbytes):
            yield row


async def _one_size(setup: Setup, nbytes: int) -> AsyncIterator[Result]:
    source = distinct_values(nbytes)
    destination, copy, size = torch.zeros_like(source), warm_copy(source), size_text(nbytes)
    rounds = setup.rounds * (12 if nbytes <= 4 * MIB else 1)

    async def put() -> float:
        source.add_(1)
        with Stopwatch() as watch:
            await store.put("tensor", source)
        return watch.seconds

    async def get() -> float:
        destination.zero_()
        with Stopwatch() as watch:
            await store.get("tensor", destination)
        check(destination, source, f"a tensor of {size}")
        return watch.seconds

    others = descendants()
    async with setup.store() as store:
        first = await put()
        for name, trial in (("Put", put), ("Get", get)):
            samples, reference = await interleave(trial, copy, rounds)
            yield Row(f"{name} {size}", samples, nbytes, reference, curve=name.lower())
        yield Row("  its first put", [first], nbytes)
        if nbytes >= 64 * MIB:
            peak = peak_megabytes(descendants() - others)
            yield Row("  the store's peak memory", [peak], unit="MB")
