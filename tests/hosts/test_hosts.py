"""`meshstore serve` and workers on three hosts. Traffic is measured by the kernel's counters."""

import contextlib
import mmap
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import meshstore as ts
from support.network import Client, hosts
from support.oracle import as_rank, place
from support.waiting import eventually

SHAPE, SIZE = (2048, 2048), 8 << 20
CAPACITY = 6 * SIZE


def weights(step=0, share=0.01, shape=SHAPE):
    """Random bf16 bits, NaNs included, of which `share` change in each step."""
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 1 << 16, np.prod(shape), np.uint16)
    for _ in range(step):
        bits[rng.choice(bits.size, int(share * bits.size), replace=False)] += 1
    return torch.from_numpy(bits).view(torch.bfloat16).view(shape)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.int16), expected.view(torch.int16))


async def put(key, *args):
    await ts.put_state_dict({"w": weights(*args), "args": args}, key, delta=True)


async def get(key, *args):
    found = await ts.get_state_dict(key)
    assert found["args"] == args
    assert_same_bits(found["w"], weights(*args))


async def get_columns(key, start, stop, *args):
    box = ts.TensorSlice((0, start), (), SHAPE, (SHAPE[0], stop - start), ())
    assert_same_bits(await ts.get(key, None, box, entry="w"), weights(*args)[:, start:stop])


async def volumes():
    return (await ts.usage()).volumes


async def empty():
    async def is_empty():
        return not any(volume.used_bytes or volume.cached_bytes for volume in await volumes())

    await ts.delete_batch(await ts.keys())
    await eventually(is_empty)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    address = tmp_path_factory.mktemp("store") / "address"
    with hosts(3) as (a, b, c):
        flags = [f"--bind={a.ip}", f"--address-file={address}", f"--capacity={CAPACITY}"]
        server = a.start("-m", "meshstore", "serve", *flags, "--timeout=20")
        assert "is ready" in server.stdout.readline()
        for host in (b, c):
            assert "Joined" in host.start("-m", "meshstore", "worker", address).stdout.readline()
        clients = [Client(host).send(connect, address) for host in (a, b, b, c)]
        for client in clients:
            client.result()
        on = dict(zip(["on_a", "on_b", "also_on_b", "on_c"], clients, strict=True))
        yield SimpleNamespace(a=a, b=b, c=c, address=address, **on)
        server.terminate()
        assert server.wait(60) == 0
        assert not address.exists()


async def connect(address):
    await ts.connect(address)


@pytest.fixture
def net(site):
    yield site
    site.on_a(ts.delete_batch, site.on_a(ts.keys))


@contextlib.contextmanager
def traffic(host):
    """Counts what a host receives and sends during the block, in units of `SIZE` bytes."""
    counted, before = SimpleNamespace(), host.wire_bytes()
    yield counted
    now = host.wire_bytes()
    counted.received, counted.sent = ((now[way] - before[way]) / SIZE for way in (0, 1))


def about(tensors):
    return pytest.approx(tensors, rel=0.08, abs=0.01)  # headers, and the store's own messages


def playing(rank, size):
    return contextlib.nullcontext() if dist.is_initialized() else as_rank(rank, size)


async def put_shard(key, rank, size, dim, version):
    with playing(rank, size):
        await ts.put(key, place(weights(version), (size,), [Shard(dim)]), version=version)


async def get_shard(key, rank, size, dim, version):
    with playing(rank, size):
        shard = place(torch.zeros(SHAPE, dtype=torch.bfloat16), (size,), [Shard(dim)])
        await ts.get(key, shard)
    assert_same_bits(shard.to_local(), weights(version).chunk(size, dim)[rank])


def test_rows_from_three_hosts_become_columns_on_four_ranks(net, key):
    with traffic(net.b) as putting:
        for rank, client in enumerate([net.on_a, net.on_b, net.on_c]):
            client(put_shard, key, rank, 3, 0, 1)
    assert putting.sent == about(0)
    with traffic(net.c) as getting:
        for rank, client in enumerate([net.on_a, net.on_b, net.also_on_b, net.on_c]):
            client(get_shard, key, rank, 4, 1, 1)
    assert (getting.received, getting.sent) == (about(2 / 3 / 4), about(1 / 3 * 3 / 4))


def test_usage_shows_the_transport_although_all_hostnames_are_equal(net):
    assert len({volume.host for volume in net.on_a(volumes)}) == 1
    assert [v.transport for v in net.on_a(volumes)] == ["SharedMemory", "Stream", "Stream"]
    assert [v.transport for v in net.on_c(volumes)] == ["Stream", "Stream", "SharedMemory"]


@pytest.mark.parametrize(
    ("first", "second", "columns"),
    [((0, 2048), (0, 2048), 2048), ((100, 1100), (600, 1700), 1600), ((7, 9), (8, 263), 256)],
)
def test_a_host_fetches_only_the_wanted_columns_and_those_once(net, key, first, second, columns):
    net.on_a(put, key)
    with traffic(net.b) as wire:
        net.on_b.send(get_columns, key, *first)
        net.also_on_b(get_columns, key, *second)
        net.on_b.result()
        net.on_b(get_columns, key, *second)
    assert wire.received == about(columns / 2048)


def mixed():
    sizes = {torch.uint8: (37, 1, 5), torch.float64: (9, 8, 7), torch.int16: (1, 61), torch.int: ()}
    seed = torch.Generator().manual_seed(0)
    return {str(d): torch.randint(255, size, generator=seed).to(d) for d, size in sizes.items()}


async def get_random_boxes():
    rng = random.Random(0)
    for name, full in list(mixed().items()) * 40:
        ends = [sorted(rng.sample(range(size + 1), 2)) for size in full.shape]
        expected = full[tuple(slice(*each) for each in ends)]
        box = ts.TensorSlice([start for start, _ in ends], (), full.shape, expected.shape, ())
        assert torch.equal(await ts.get(name, None, box), expected)
    torch.testing.assert_close(await ts.get_batch(list(mixed())), mixed(), rtol=0, atol=0)


def test_the_cache_pieces_boxes_together_from_earlier_ones(net):
    net.on_a(ts.put_batch, mixed())
    net.on_b(get_random_boxes)


def test_a_third_host_takes_from_the_second(net, key):
    net.on_a(put, key)
    net.on_b(get, key)
    with traffic(net.a) as origin, traffic(net.b) as second:
        net.on_c(get, key)
    assert (origin.sent, second.sent) == (about(0), about(1))


def test_deltas_are_exact_and_twenty_times_smaller(net, key):
    for step in range(4):
        net.on_a(put, key, step)
        with traffic(net.b) as whole, traffic(net.c) as half:
            net.on_b(get, key, step)
            net.on_c(get_columns, key, 512, 1536, step)
        if step:
            assert whole.received < 1 / 20 and half.received < 1 / 2 / 20
        else:
            assert (whole.received, half.received) == (about(1), about(1 / 2))


@pytest.mark.parametrize(
    "puts",
    [[(1,), (2,)], [(1, 0.6)], [(1, 0.01, (1024, 4096))]],
    ids=["a version was skipped", "much changed", "the layout changed"],
)
def test_a_delta_falls_back_to_a_full_read(net, key, puts):
    net.on_a(put, key)
    net.on_b(get, key)
    for args in puts:
        net.on_a(put, key, *args)
    with traffic(net.b) as wire:
        net.on_b(get, key, *puts[-1])
    assert wire.received == about(1)


def corrupt(pid, pattern):
    """Flip a bit wherever a volume's memory holds the pattern."""
    fds = Path(f"/proc/{pid}/fd").iterdir()
    arena = next(fd for fd in fds if "memfd:meshstore" in str(fd.resolve()))
    with open(arena, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        end = min(len(memory), 32 * SIZE)
        while (at := memory.find(pattern, 0, end)) >= 0:
            memory[at] ^= 1


def test_the_digest_catches_a_corrupted_base(net, key):
    net.on_a(put, key)
    net.on_b(get, key)
    corrupt(net.on_b(volumes)[1].pid, weights()[5, :16].view(torch.uint8).numpy().tobytes())
    net.on_a(put, key, 1)
    with traffic(net.b) as wire:
        net.on_b(get, key, 1)
    assert 1 / 4 < wire.received < 1.1


async def fill(key, nbytes):
    await ts.put(key, torch.ones(nbytes, dtype=torch.uint8))


def test_the_cache_gives_way_to_puts_and_goes_after_delete(net, key):
    net.on_a(empty)
    net.on_a(put, key)
    net.on_b(get, key)
    net.on_c(get, key)
    assert [volume.cached_bytes // SIZE for volume in net.on_a(volumes)] == [0, 1, 1]
    net.on_b(fill, "large", CAPACITY - SIZE // 2)
    net.on_b(get, key)  # past the cache, which has no room now
    assert [volume.cached_bytes // SIZE for volume in net.on_a(volumes)] == [0, 0, 1]
    net.on_a(empty)


async def scribble_on_a_view(key):
    async with ts.view(key, entry="w") as viewed:
        assert_same_bits(viewed, weights())
        viewed[0] = 0
    await get(key)
    await empty()  # which a view that held the bytes would prevent
    assert_same_bits(viewed[1:], weights()[1:])


def test_a_view_of_another_hosts_bytes_is_a_copy(net, key):
    net.on_a(put, key)
    net.on_b(scribble_on_a_view, key)


async def join_job(file, rank, size):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=size)
    dist.barrier()


async def leave_job():
    dist.destroy_process_group()


def start_job(clients, file):
    for rank, client in enumerate(clients):
        client.send(join_job, file, rank, len(clients))
    for client in clients:
        client.result()


def test_a_killed_trainer_reloads_on_a_new_mesh(net, key, tmp_path):
    first, second = [Client(net.c), net.on_b], [net.on_a, net.on_b, net.on_c]
    first[0](connect, net.address)
    start_job(first, tmp_path / "first")
    for rank, version in [(0, 1), (1, 1), (0, 2)]:  # it dies halfway through the second step
        first[rank](put_shard, key, rank, 2, 0, version)
    first[0].process.kill()
    first[0].process.wait()
    first[1](leave_job)
    start_job(second, tmp_path / "second")
    for function, version in [(get_shard, 1), (put_shard, 2), (get_shard, 2)]:
        for rank, client in enumerate(second):
            client(function, key, rank, 3, 1, version)
    for client in second:
        client(leave_job)


async def leave(key):
    await ts.shutdown()
    with pytest.raises(ts.StoreError, match=r"ts\.connect"):
        await ts.exists(key)


def test_shutdown_in_a_joined_process_only_disconnects(net, key):
    net.on_a(put, key)
    net.on_a(leave, key)
    net.on_b(get, key)
    net.on_a(connect, net.address)
    net.on_a(get, key)
