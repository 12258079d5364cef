"""Each of the copy kernel's methods in each layout, with no store: what the host chose among."""

import mmap
from collections.abc import AsyncIterator
from functools import partial

import torch

from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.methods import LAYOUTS, METHODS, Layout, Method, best_method
from meshstore_core.memory import PAGE, scratch

from ..rows import Result, Row, Skipped
from ..setup import Setup
from ..timing import Stopwatch, interleave
from ..values import check, distinct_values, warm_copy


async def measure(setup: Setup) -> AsyncIterator[Result]:
    if setup.module != "meshstore":
        yield Skipped("The kernel's methods", f"{setup.module} does not use meshstore's kernel")
        return
    source, target = scratch(2 * setup.nbytes + PAGE), scratch(setup.nbytes + PAGE)
    _elements(source).copy_(distinct_values(len(source)))
    copy = warm_copy(distinct_values(setup.nbytes))

    async def trial(layout: Layout, method: Method) -> float:
        spans = layout.spans(source, target, setup.nbytes)
        arrived = _elements(target[layout.target_offset :][: setup.nbytes]).zero_()
        with Stopwatch() as watch:
            copy_now(*spans, method, torch.get_num_threads())
        width = (layout.run_bytes or setup.nbytes) // 4
        runs = _elements(source[layout.source_offset :][: 2 * setup.nbytes]).view(-1, 2 * width)
        check(arrived.view(-1, width), runs[:, :width], f"a copy by {method.description}")
        return watch.seconds

    async def fault_in() -> float:
        """The part of a get of a new tensor that no method can shorten."""
        pages = _elements(scratch(setup.nbytes + PAGE)).view(-1, mmap.PAGESIZE // 4)
        with Stopwatch() as watch:
            pages[: setup.nbytes // mmap.PAGESIZE, 0] = 1
        return watch.seconds

    for method in METHODS:
        mark = " (chosen)" if method is best_method() else ""
        for layout in LAYOUTS:
            workload = partial(trial, layout, method)
            samples, reference = await interleave(workload, copy, setup.slow_rounds, warm_ups=1)
            name = f"{method.name.capitalize()}{mark}: {setup.size}, {layout.name}"
            yield Row(name, samples, setup.nbytes, reference)
    samples, reference = await interleave(fault_in, copy, setup.rounds)
    yield Row(f"Linux provides {setup.size} of new memory", samples, setup.nbytes, reference)


def _elements(memory: memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.int32)
