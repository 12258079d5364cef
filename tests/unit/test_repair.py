"""The controller rebuilds lost copies on whichever volumes have room for them."""

import asyncio
from types import SimpleNamespace

import pytest

import meshstore as ts
from meshstore_actors.catalog.extents import ExtentTable
from meshstore_actors.controller import repair
from meshstore_actors.volume.arena import Arena
from meshstore_core.messages.records import Endpoint, ExtentRef, StoredBytes, VolumeInfo
from meshstore_core.messages.to_volume import Allocate, Extents
from support.waiting import eventually

MIB = 1 << 20


class Target:
    """The link to a volume, which takes copies into a real arena."""

    def __init__(self, capacity, faults):
        self.arena, self.faults = Arena(capacity), faults

    async def call(self, request, patience):
        if isinstance(request, Allocate):
            self.leased = self.arena.allocate(request.sizes)
            return Extents(self.leased, [], [])
        if self.faults:
            self.faults -= 1
            self.arena.discard(self.leased)
            raise ts.UnavailableError("it cannot reach the source")
        return [True] * len(request.extents)

    def tell(self, request):
        pass


@pytest.mark.parametrize(
    ("room", "faults", "expected"),
    [
        ([0, 8, 0], [0, 0, 0], [0, 8, 0]),
        ([0, 0, 8], [0, 0, 0], [0, 0, 8]),
        ([3, 3, 2], [0, 0, 0], [3, 3, 2]),  # none has room for all
        ([8, 8, 0], [-1, 0, 0], [0, 8, 0]),  # a fault that never passes
        ([8, 8, 8], [1, 0, 0], [8, 0, 0]),  # one that does
    ],
)
async def test_repair_goes_on_to_a_volume_with_room(monkeypatch, room, faults, expected):
    monkeypatch.setattr(repair, "RETRY_SECONDS", 0.001)
    extents = ExtentTable()
    for n in range(4):
        extents.join(VolumeInfo(n, n, "", "", 0, Endpoint(f"host-{n}", ""), 0))
    parts = [StoredBytes(MIB, (ExtentRef(0, extent),)) for extent in range(1, 9)]
    for part in parts:
        extents.claim(part)
    links = {n + 1: Target(room[n] * MIB, faults[n]) for n in range(3)}
    volumes = list(extents.volumes.values())
    monitor = SimpleNamespace(changed=asyncio.Event(), down=set(), links=links, up=lambda: volumes)

    def apply(event):
        for pair in event.pairs:
            extents.add_copy(*pair)

    monitor.changed.set()
    repairing = asyncio.create_task(repair.repair_forever(monitor, extents, 2, apply))
    try:
        await eventually(lambda: all(len(part.locations) == 2 for part in parts))
    finally:
        repairing.cancel()
    assert [link.arena.used // MIB for link in links.values()] == expected
