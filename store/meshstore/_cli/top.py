"""`meshstore top`: a live table of each volume's memory and throughput."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from meshstore._api.keys import usage
from meshstore_core.messages.records import VolumeUsage

from .connecting import StoreAddress, StoreName, on_store
from .output import Json, console, count, print_json, printable, size, table

BAR_WIDTH = 10

_COUNTERS = ("written_bytes", "read_bytes", "sent_bytes", "received_bytes")

Rates = dict[str, float]


def top(
    interval: Annotated[float, typer.Option(min=0.05, help="Seconds between updates.")] = 1.0,
    once: Annotated[
        bool, typer.Option("--once", help="Measure one interval, print it, and exit.")
    ] = False,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """Watch each volume's memory and throughput.

    Stored is the size of the stored values, and Memory is what the volume has taken from its host.
    Net/s counts the bytes that did not go through shared memory. If the output is not a terminal,
    the table is printed once.
    """
    screen = console()

    async def watch(name: str) -> None:
        samples = _samples(name, interval)
        first = await anext(samples)
        if as_json:
            rows = [msgspec.to_builtins(each) | rates for each, rates in await anext(samples)]
            return print_json({"volumes": rows})
        if once or not screen.is_terminal:
            return screen.print(_frame(name, await anext(samples)))
        with Live(_frame(name, first), console=screen, auto_refresh=False) as live:
            async for sample in samples:
                live.update(_frame(name, sample), refresh=True)

    with contextlib.suppress(KeyboardInterrupt):
        on_store(store, address, watch)


async def _samples(name: str, interval: float) -> AsyncIterator[list[tuple[VolumeUsage, Rates]]]:
    """Yield each volume's usage and rates at every interval. The first sample's rates are 0."""
    before: dict[tuple[int, int], VolumeUsage] = {}
    then = 0.0
    while True:
        volumes, now = (await usage(store_name=name)).volumes, time.monotonic()
        yield [
            (each, _rates(before.get((each.rank, each.pid), each), each, now - then))
            for each in volumes
        ]
        before, then = {(each.rank, each.pid): each for each in volumes}, now
        await asyncio.sleep(interval)


def _rates(before: VolumeUsage, now: VolumeUsage, seconds: float) -> Rates:
    return {
        f"{counter}_per_second": (getattr(now, counter) - getattr(before, counter)) / seconds
        for counter in _COUNTERS
    }


def _frame(name: str, sample: list[tuple[VolumeUsage, Rates]]) -> Group:
    used, held = (
        sum(getattr(v, field) for v, _ in sample) for field in ("used_bytes", "reserved_bytes")
    )
    volumes = count(len(sample), "volume")
    title = f"{printable(name)}: {volumes}, {size(used)} stored, {size(held)} of memory"
    columns = [">#", "Host", "Capacity used", ">Stored", ">Memory", ">Put/s", ">Get/s", ">Net/s"]
    return Group(Text(title, style="bold"), "", table(columns, (_row(*each) for each in sample)))


def _row(volume: VolumeUsage, rates: Rates) -> list[object]:
    written, read, sent, received = rates.values()
    share = volume.used_bytes / volume.capacity
    filled = round(share * BAR_WIDTH)
    bar = f"{'█' * filled}{'░' * (BAR_WIDTH - filled)} {share:.0%}"
    sizes = volume.used_bytes, volume.reserved_bytes, written, read, sent + received
    return [volume.rank, volume.host, bar, *map(size, sizes)]
