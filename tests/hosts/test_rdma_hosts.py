"""One-sided reads between hosts, over UCX's TCP."""

import logging
import os

import torch

import meshstore as ts
from support.network import Client, hosts
from support.stores import transports


def value(step):
    return torch.arange(10 << 20, dtype=torch.int32) + step  # five batches


async def use_both_volumes(address):
    logged = []
    logging.getLogger("meshstore").addFilter(lambda record: logged.append(record.getMessage()))
    await ts.connect(address)
    for rank in (0, 1, 1):
        os.environ["RANK"] = str(rank)
        await ts.put("key", value(rank))
        assert torch.equal(await ts.get("key"), value(rank))
    return await transports(ts.DEFAULT_TORCHSTORE_NAME), logged


def test_between_hosts_only_the_volume_that_ucx_cannot_reach_falls_back(tmp_path):
    address, on_the_network = tmp_path / "address", {"UCX_NET_DEVICES": "eth0"}
    with hosts(3) as (a, b, c):
        reader = Client(c, on_the_network)
        flags = [f"--bind={a.ip}", f"--address-file={address}", "--transport=NIXL"]
        server = a.start("-m", "meshstore", "serve", *flags, env=on_the_network)
        assert "is ready" in server.stdout.readline()
        worker = b.start("-m", "meshstore", "worker", address, env={"UCX_NET_DEVICES": "lo"})
        assert "Joined" in worker.stdout.readline()
        used, [warning] = reader(use_both_volumes, address)
    assert used == ["NIXL", "Stream"]
    assert "NIXL cannot reach volume 1" in warning
