"""TorchStore, where it is installed, on the workloads of one process."""

from collections.abc import AsyncIterator
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

from ...rows import Result, Row, Skipped
from ...setup import Setup
from .. import small, tensor


async def measure(setup: Setup) -> AsyncIterator[Result]:
    # Under `meshstore run`, that name is this package.
    if not find_spec("torchstore") or import_module("torchstore") is import_module(setup.module):
        yield Skipped("TorchStore", "it is not installed")
        return
    for group in (tensor, small):
        async for row in group.measure(replace(setup, module="torchstore")):
            if isinstance(row, Row):
                yield replace(row, workload=f"TorchStore: {row.workload}", target=None)
