"""Each transport, to a volume on this host."""

import warnings
from collections.abc import AsyncIterator
from functools import partial
from importlib import import_module

import torch

from ..rows import Result, Row, Skipped
from ..setup import Setup, Store, size_text
from ..timing import Stopwatch, interleave
from ..values import check, distinct_values, warm_copy

TRANSPORTS = ("SharedMemory", "Stream", "MonarchRDMA", "MonarchRPC")


async def measure(setup: Setup) -> AsyncIterator[Result]:
    source = distinct_values(setup.nbytes // 4)
    destination, copy = torch.zeros_like(source), warm_copy(source)
    known = getattr(import_module(setup.module), "TransportType", None)

    async def put(store: Store) -> float:
        source.add_(1)
        with Stopwatch() as watch:
            await store.put("tensor", source)
        return watch.seconds

    async def get(store: Store) -> float:
        destination.zero_()
        with Stopwatch() as watch:
            await store.get("tensor", destination)
        check(destination, source, "a tensor")
        return watch.seconds

    warnings.filterwarnings("ignore", "No ibverbs RDMA hardware")
    for name in TRANSPORTS:
        if not hasattr(known, name):
            yield Skipped(name, f"{setup.module} has no such transport")
            continue
        async with setup.store(transport=getattr(known, name)) as store:
            for verb, trial in (("Put", put), ("Get", get)):
                timed = await interleave(partial(trial, store), copy, setup.slow_rounds, warm_ups=2)
                workload = f"{verb} {size_text(source.nbytes)} by {name}"
                yield Row(workload, timed[0], source.nbytes, timed[1])
