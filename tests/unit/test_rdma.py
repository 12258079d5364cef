"""The parts of one-sided reads that need no network: descriptors, registrations and devices."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshstore as ts
from meshstore._cli import doctor
from meshstore._tensors.transports import one_sided, opening
from meshstore_actors.volume import nixl_reads
from meshstore_actors.volume.nixl_process import Answer
from meshstore_actors.volume.pool import Pool
from meshstore_core.copying.plan import Selection
from meshstore_core.messages.records import Endpoint
from support.oracle import seeded

MIB = 1 << 20


@seeded(200)
@given(st.data())
def test_descriptors_pair_each_byte_with_its_place(data):
    def draw_side():
        """A selection, and the address and number of each of its bytes, by plain loops."""
        rows, listed = [], []
        for _ in range(data.draw(st.integers(1, 3))):
            first, buffers, offset, width, count, gap = (
                data.draw(st.integers(low, 4)) for low in (0, 1, 0, 1, 1, 0)
            )
            rows.append((first, buffers, offset, width, count, width + gap))
            for buffer in range(first, first + buffers):
                for at in range(offset, offset + count * (width + gap), width + gap):
                    listed += [(1000 * buffer + at + byte, -buffer) for byte in range(width)]
        return Selection.of(rows), listed

    (source, theirs), (target, ours) = draw_side(), draw_side()
    size = data.draw(st.integers(1, min(len(theirs), len(ours))))
    a, b = (data.draw(st.integers(0, len(each) - size)) for each in (theirs, ours))
    buffers = np.array([(1000 * buffer, -buffer) for buffer in range(8)])
    rows = source.rows(a, a + size), target.rows(b, b + size)
    tables = one_sided.descriptors(*rows, buffers, buffers)
    assert tables[0][:, 1].tolist() == tables[1][:, 1].tolist()
    found = [[(at + n, number) for at, size, number in t for n in range(size)] for t in tables]
    assert found == [theirs[a : a + size], ours[b : b + size]]


async def test_no_registration_outlives_its_pages_or_its_place():
    """Over TCP a stale one would do no harm, so this plays the network card."""
    pool, registered = Pool(64 * MIB, 0, lambda _: False), set()

    class Child:
        process = SimpleNamespace(poll=lambda: None)

        def tell(self, order):
            for region in order.drop:
                registered.remove(region)
            registered.update(order.add)

        async def ask(self, order):
            self.tell(order)
            assert registered.issuperset(order.describe)
            return Answer()

    exposed = nixl_reads.NixlReads(pool)
    exposed._child = Child()

    async def put(*sizes):
        ids, _ = pool.allocate([size * MIB for size in sizes])
        return ids, (await exposed.expose(ids, Endpoint("", ""))).numbers

    def places():
        return sorted((offset // MIB, size // MIB) for offset, size, _ in registered)

    (first, second, third), numbers = await put(4, 4, 4)
    pool.arena.discard([second])
    [second], again = await put(4)
    assert again == numbers[1:2]  # the same pages, so it is not registered anew
    pool.arena.discard([first, second])
    [first], _ = await put(3)
    assert places() == [(0, 3), (4, 4), (8, 4)]
    pool.file.give_back(pool.arena.cool(0))
    assert places() == [(0, 3), (8, 4)]
    pool.arena.discard([first, third])
    pool.file.give_back(pool.arena.cool(0))
    assert places() == []
    assert set((await put(4, 4, 4))[1]).isdisjoint(numbers)
    os.close(pool.file.fd)


def test_a_device_that_a_container_only_lists_is_not_usable(tmp_path):
    for index in range(2):
        (entry := tmp_path / f"sys/class/infiniband_verbs/uverbs{index}").mkdir(parents=True)
        (entry / "ibdev").write_text(f"mlx5_{index}\n")
        (tmp_path / f"sys/class/infiniband/mlx5_{index}").mkdir(parents=True)
    assert doctor._rdma_devices(tmp_path) == []
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    (tmp_path / "dev/infiniband/uverbs1").touch()
    assert doctor._rdma_devices(tmp_path) == ["mlx5_1"]


@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_rdma_is_never_chosen_by_itself(scheme):
    """So a container that lists a device which it cannot open gets `Stream`."""
    far = Endpoint("another host", "", ("10.77.0.2", 1))
    volume = SimpleNamespace(id=0, endpoint=far, monarch_scheme=scheme)
    for preferred in (ts.TransportType.Unset, ts.TransportType.SharedMemory):
        assert opening.choose(preferred, volume) is ts.TransportType.Stream
