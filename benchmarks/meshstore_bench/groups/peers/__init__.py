"""The store beside its peers, each with its best settings. A ratio above 1 is a row we lose."""

from collections.abc import AsyncIterator

from ...rows import Result
from ...setup import Setup
from . import meshes, ray_rows, torchstore_rows


async def measure(setup: Setup) -> AsyncIterator[Result]:
    for peer in (ray_rows, meshes, torchstore_rows):
        async for row in peer.measure(setup):
            yield row
