"""What a volume sends for a batch, and the buffers that batches reuse."""

import asyncio
import ctypes
import random
import socket
import weakref

import pytest
import uvloop

from meshstore_core.copying.plan import Buffers, Selection, Span
from meshstore_core.net import spares
from meshstore_core.net.batches import MIN_MIXED_WIDTH, to_send
from meshstore_core.net.spares import borrow

MIB = 1 << 20


def address(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@pytest.fixture
def allocated(monkeypatch):
    """Weak references to each buffer that was allocated."""
    references, scratch = [], spares.scratch

    def recording(size):
        memory = scratch(size)
        references.append(weakref.ref(memory))
        return memory

    monkeypatch.setattr(spares, "scratch", recording)
    monkeypatch.setattr(spares, "_shelves", weakref.WeakValueDictionary())
    return references


def alive(references):
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("seed", range(20))
async def test_any_range_of_wide_and_narrow_rows_is_sent_in_order(seed):
    chance = random.Random(seed)
    memory = memoryview(bytearray(chance.randbytes(2 * MIB)))
    rows, expected = [], b""
    for _ in range(chance.randint(1, 8)):
        width = chance.choice([1, 700, 5000, 70_000, MIN_MIXED_WIDTH, MIN_MIXED_WIDTH + 3])
        offset, count, stride = chance.randrange(MIB), chance.randint(1, 3), width + 9
        rows.append((0, 1, offset, width, count, stride))
        expected += b"".join(memory[offset + n * stride :][:width] for n in range(count))
    span = Span(Selection.of(rows), Buffers.within(memory, [(0, len(memory))]))
    start, stop = sorted(chance.sample(range(span.nbytes + 1), 2))

    parts = [span.part(start, stop), span.part(0, start)]
    payloads = [to_send([span]), to_send(parts[:1]), to_send(parts)]

    assert b"".join(payloads[0]) == expected
    assert b"".join(payloads[1]) == expected[start:stop]
    assert b"".join(payloads[2]) == expected[start:stop] + expected[:start]


async def test_a_wide_run_among_narrow_ones_is_not_copied():
    memory = memoryview(bytearray(2 * MIB))
    narrow = 0, 1, 0, 8, 100, 64
    selection = Selection.of([narrow, (0, 1, MIB, MIB), narrow])
    _, wide, _ = to_send([Span(selection, Buffers.within(memory, [(0, 2 * MIB)]))])
    assert address(wide) == address(memory) + MIB


async def test_batch_after_batch_uses_one_buffer(allocated):
    for size in range(3 * MIB, 4 * MIB, 100_000):
        assert len(borrow(size)) == size
    assert len(allocated) == 1


@pytest.mark.parametrize("keep", [lambda memory: memory[5:9], Span.of], ids=["slice", "span"])
async def test_a_buffer_is_not_lent_again_while_anything_can_reach_it(allocated, keep):
    user = keep(borrow(MIB))
    second = borrow(MIB)
    assert len(allocated) == 2
    del user
    assert address(borrow(MIB)) != address(second)
    assert len(allocated) == 2


def test_payloads_that_wait_for_a_slow_reader_stay_as_they_were():
    async def send_and_then_read():
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        transport, _ = await loop.create_unix_connection(asyncio.Protocol, sock=ours)
        for number in range(8):
            payload = borrow(MIB)
            payload[:] = bytes([number]) * MIB
            transport.writelines([b"head", payload])
            del payload
            await asyncio.sleep(0)
        reader, writer = await asyncio.open_unix_connection(sock=theirs)
        for number in range(8):
            assert await reader.readexactly(4 + MIB) == b"head" + bytes([number]) * MIB
        transport.close()
        writer.close()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(send_and_then_read())


async def test_few_buffers_are_kept_and_none_at_rest(allocated, monkeypatch):
    monkeypatch.setattr(spares, "SWEEP_SECONDS", 0.01)
    late = borrow(MIB)
    loans = [borrow(MIB) for _ in range(20)]
    del loans
    assert alive(allocated) == 1 + spares.MAX_IDLE
    async with asyncio.timeout(30):
        while alive(allocated) > 1:
            await asyncio.sleep(0.01)
    del late
    assert alive(allocated) == 0
