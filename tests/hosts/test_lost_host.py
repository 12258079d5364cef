"""A host is cut off from its store, comes back, and is then lost for good."""

import asyncio

import pytest
import torch

import meshstore as ts
from support.network import Client, hosts
from support.oracle import numbered
from support.processes import kill_together, tree_of
from support.stores import settled

COUNT = 1 << 16
NBYTES = 4 * COUNT


def value(step):
    return numbered((COUNT,)) + step


async def check(store, key, step, **options):
    assert torch.equal(await ts.get(key, store_name=store, **options), value(step))


async def connect(files):
    for store, file in files.items():
        await ts.connect(file, store_name=store)


async def put_in_both(key, step):
    for store in ("single", "double"):
        await ts.put(key, value(step), store)


async def without_the_other_host(key, step):
    async def fail():
        with pytest.raises((ts.UnavailableError, ts.DeadlineError, ts.DataLostError)):
            await check("single", key, step)

    await asyncio.gather(fail(), check("double", key, step))
    await put_in_both("meanwhile", step)
    for store in ("single", "double"):
        await check(store, "meanwhile", step)


async def without_the_controller():
    with pytest.raises((ts.UnavailableError, ts.DeadlineError)):
        await ts.exists("before", "single")


def test_a_link_is_cut_and_mended_and_then_its_host_is_lost(tmp_path):
    files = {store: tmp_path / store for store in ("single", "double")}
    with hosts(2) as (a, b):
        on_a, on_b = Client(a), Client(b)
        serve = ["-m", "meshstore", "serve", f"--bind={a.ip}", "--capacity=64MiB", "--timeout=6"]
        servers = [
            a.start(*serve, f"--address-file={file}", f"--replicas={replicas}", *volumes)
            for file, replicas, volumes in zip(
                files.values(), (1, 2), ([], ["--volumes=2"]), strict=True
            )
        ]
        assert all("is ready" in server.stdout.readline() for server in servers)
        workers = [b.start("-m", "meshstore", "worker", file) for file in files.values()]
        assert all("Joined" in worker.stdout.readline() for worker in workers)
        on_a(connect, files)
        on_b(connect, files)
        on_b(put_in_both, "before", 1)

        b.cut()
        on_b.send(without_the_controller)
        on_a(without_the_other_host, "before", 1)
        on_b.result()
        b.mend()
        on_a(settled, "single", 2, 2 * NBYTES)
        for store in files:
            on_a(check, store, "before", 1)
            on_b(check, store, "meanwhile", 1)

        on_b(put_in_both, "after", 2)
        b.cut()
        kill_together([pid for worker in workers for pid in tree_of(worker.pid)])
        on_a(without_the_other_host, "after", 2)
        on_a(settled, "double", 2, 6 * NBYTES)
