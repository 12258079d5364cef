"""`meshstore top`: live tables of the volumes' memory and throughput, and of who is behind."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Annotated, NamedTuple

import msgspec
import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from meshstore._api.keys import usage
from meshstore._tensors.client import bridge, queries
from meshstore_core.messages.records import HolderStat, VolumeUsage

from .connecting import StoreAddress, StoreName, on_store
from .output import Json, console, count, holders_table, print_json, printable, size, table

BAR_WIDTH = 10
MAX_HOLDER_ROWS = 20

_COUNTERS = ("written_bytes", "read_bytes", "sent_bytes", "received_bytes")

Rates = dict[str, float]


class _Sample(NamedTuple):
    volumes: list[tuple[VolumeUsage, Rates]]
    holders: list[HolderStat]


def top(
    interval: Annotated[float, typer.Option(min=0.05, help="Seconds between updates.")] = 1.0,
    once: Annotated[
        bool, typer.Option("--once", help="Measure one interval, print it, and exit.")
    ] = False,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """Watch each volume's memory and throughput, and who is behind.

    Stored is the size of the stored values, and Memory is what the volume has taken from its host.
    Net/s counts the bytes that did not go through shared memory. If the output is not a terminal,
    the table is printed once.
    """
    screen = console()

    async def watch(name: str) -> None:
        samples = _samples(name, interval)
        first = await anext(samples)
        if as_json:
            sample = await anext(samples)
            rows = [msgspec.to_builtins(volume) | rates for volume, rates in sample.volumes]
            return print_json({"volumes": rows, "holders": msgspec.to_builtins(sample.holders)})
        if once or not screen.is_terminal:
            return screen.print(_frame(name, await anext(samples)))
        with Live(_frame(name, first), console=screen, auto_refresh=False) as live:
            async for sample in samples:
                live.update(_frame(name, sample), refresh=True)

    with contextlib.suppress(KeyboardInterrupt):
        on_store(store, address, watch)


async def _samples(name: str, interval: float) -> AsyncIterator[_Sample]:
    """Yield each volume's usage and rates at every interval. The first sample's rates are 0."""
    before: dict[tuple[int, int], VolumeUsage] = {}
    then = 0.0
    while True:
        volumes, now = (await usage(store_name=name)).volumes, time.monotonic()
        with_rates = []
        for volume in volumes:
            earlier = before.get((volume.rank, volume.pid), volume)
            with_rates.append((volume, _rates(earlier, volume, now - then)))
        yield _Sample(with_rates, await bridge.run(queries.holders(name, None)))
        before, then = {(volume.rank, volume.pid): volume for volume in volumes}, now
        await asyncio.sleep(interval)


def _rates(before: VolumeUsage, now: VolumeUsage, seconds: float) -> Rates:
    return {
        f"{counter}_per_second": (getattr(now, counter) - getattr(before, counter)) / seconds
        for counter in _COUNTERS
    }


def _frame(name: str, sample: _Sample) -> Group:
    used = sum(volume.used_bytes for volume, _ in sample.volumes)
    reserved = sum(volume.reserved_bytes for volume, _ in sample.volumes)
    volumes = count(len(sample.volumes), "volume")
    title = f"{printable(name)}: {volumes}, {size(used)} stored, {size(reserved)} of memory"
    columns = [">#", "Host", "Capacity used", ">Stored", ">Memory", ">Put/s", ">Get/s", ">Net/s"]
    rows = [_row(volume, rates) for volume, rates in sample.volumes]
    holders = holders_table(sample.holders, MAX_HOLDER_ROWS)
    return Group(Text(title, style="bold"), "", table(columns, rows), holders)


def _row(volume: VolumeUsage, rates: Rates) -> list[object]:
    written, read, sent, received = rates.values()
    share = volume.used_bytes / volume.capacity
    filled = round(share * BAR_WIDTH)
    bar = f"{'█' * filled}{'░' * (BAR_WIDTH - filled)} {share:.0%}"
    sizes = volume.used_bytes, volume.reserved_bytes, written, read, sent + received
    return [volume.rank, volume.host, bar, *map(size, sizes)]
