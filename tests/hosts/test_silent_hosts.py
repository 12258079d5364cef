"""A host's cache reads from the origin if the host that would supply it is frozen or cut off."""

import ctypes
import os
import signal

import torch

import meshstore as ts
from meshstore_core import host
from support.network import hosts
from support.oracle import numbered
from support.victims import exit_code, forked

SHAPE = (2048, 4096)  # more batches than are in flight at once
NBYTES = 4 * SHAPE[0] * SHAPE[1]


async def on(where, address, function, *args):
    """Run an async function in a child on another host. That is far quicker than a new Python."""

    async def main():
        with open(f"/run/netns/{where.name}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        host.domain.cache_clear()
        await ts.connect(address, store_name="site")
        await function(*args)

    with forked(main) as child:
        assert await exit_code(child) == 0


async def put(key):
    await ts.put(key, numbered(SHAPE), "site")


async def get(key):
    assert torch.equal(await ts.get(key, store_name="site"), numbered(SHAPE))


async def note_volumes(file):
    file.write_text(" ".join(str(v.pid) for v in (await ts.usage(store_name="site")).volumes))


async def test_a_third_host_reads_from_the_first_when_the_second_is_silent(tmp_path):
    address, pids = tmp_path / "address", tmp_path / "pids"
    with hosts(3) as (a, b, c):
        # No call times out within the test, so none can be what ends the wait for a silent host.
        flags = [f"--bind={a.ip}", f"--address-file={address}", "--timeout=3600"]
        assert "is ready" in a.start("-m", "meshstore", "serve", *flags).stdout.readline()
        workers = []
        for each in (b, c):
            workers.append(each.start("-m", "meshstore", "worker", address))
            assert "Joined" in workers[-1].stdout.readline()
        await on(a, address, note_volumes, pids)
        all_of_b = workers[0].pid, int(pids.read_text().split()[1])

        await on(a, address, put, "frozen")
        await on(b, address, get, "frozen")
        try:
            for pid in all_of_b:
                os.kill(pid, signal.SIGSTOP)
            before = a.wire_bytes()[1]
            await on(c, address, get, "frozen")
            assert NBYTES < a.wire_bytes()[1] - before < 1.1 * NBYTES
        finally:
            for pid in reversed(all_of_b):
                os.kill(pid, signal.SIGCONT)

        await on(a, address, put, "cut")
        await on(c, address, get, "cut")
        c.cut()
        await on(b, address, get, "cut")
