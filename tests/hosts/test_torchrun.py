"""Stores that a job starts over several hosts: under torchrun, and on a Monarch host mesh."""

import re
from pathlib import Path

import pytest

import meshstore as ts
from support.network import MONARCH_WORKER, Client, hosts, monarch_url, on_all
from support.tables import get_columns, put_rows, stored_rows

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrun.py"

job = {}  # a driver's meshes


def test_the_example_reshards_over_two_torchrun_nodes():
    with hosts(2) as nodes:
        flags = ["--nnodes=2", f"--master-addr={nodes[0].ip}"]
        runs = [
            node.start(
                *("-m", "torch.distributed.run", *flags, f"--node-rank={index}"),
                *(f"--nproc-per-node={2 - index}", EXAMPLE),
            )
            for index, node in enumerate(nodes)
        ]
        output, _ = (run.communicate(timeout=200)[0] for run in runs)
        assert [run.returncode for run in runs] == [0, 0]
    assert re.findall(r"by (\w+)", output) == ["SharedMemory", "SharedMemory", "Stream"]
    assert "OK: 3 ranks" in output


async def start_spmd(name, strategy, env):
    await ts.initialize_spmd(strategy, name, env=env, transport="tcp")


async def volume_ranks(name):
    return [volume.rank for volume in (await ts.usage(store_name=name)).volumes]


def test_nodes_of_unequal_size_reshard_by_monarch_calls():
    """The last rank starts no volume, and its first Monarch call stays on its node."""
    with hosts(2) as (first, second):
        clients = [Client(host) for host in (first, second, second)]
        places = [(0, 0, 3, 1), (1, 0, 3, 2), (2, 1, 3, 2)]
        for client, place in zip(clients, places, strict=True):
            env = ts.spmd.SPMDEnv(*place, first.ip, 29500)
            client.send(start_spmd, "spmd", ts.HostStrategy(ts.TransportType.MonarchRPC), env)
        for client in clients:
            client.result()
        assert clients[0](volume_ranks, "spmd") == [0, 1]
        on_all(clients, put_rows, "spmd", 1)
        assert clients[0](stored_rows, "spmd") == [400, 800]
        assert on_all(clients, get_columns, "spmd", 1) == [["MonarchRPC"] * 2] * 3
        for client in [client.send(ts.shutdown, "spmd") for client in clients]:
            client.result()


def test_tls_between_nodes_needs_certificates_as_files_or_as_text(monkeypatch, key):
    monkeypatch.setenv("HYPERACTOR_TLS_CA", "-----BEGIN CERTIFICATE-----")
    monkeypatch.setenv("HYPERACTOR_TLS_CERT", "no-such-file.pem")
    with hosts(1) as [node], pytest.raises(AssertionError, match="needs HYPERACTOR_TLS_CERT"):
        Client(node)(start_tls, key, ts.spmd.SPMDEnv(0, 0, 2, 1, node.ip, 29500))


async def start_tls(name, env):
    await ts.initialize_spmd(store_name=name, env=env, transport="tls", rendezvous_timeout=20)


async def attach(own_ip, workers):
    from monarch.actor import attach_to_workers, enable_transport

    enable_transport(monarch_url(own_ip, 0))
    from support.ranks import Rank

    job["hosts"] = attach_to_workers(ca="trust_all_connections", workers=workers)
    job["procs"] = job["hosts"].spawn_procs({"gpus": 2})
    job["ranks"] = job["procs"].spawn("ranks", Rank).flatten("rank")


async def reshard_on(mesh, strategy, name):
    """Returns the rows in each volume, and the transports of each rank and of the driver."""

    async def on_ranks(function):
        calls = [
            job["ranks"].slice(rank=rank).run.call_one(function, name, 1, rank, 4).as_asyncio()
            for rank in range(4)
        ]
        return [await call for call in calls]

    await ts.initialize(strategy=strategy, store_name=name, mesh=job[mesh], timeout=20)
    try:
        await on_ranks(put_rows)
        transports = [*await on_ranks(get_columns), await get_columns(name, 1, 0, 1)]
        return await stored_rows(name), transports
    finally:
        await ts.shutdown(name)


@pytest.fixture(scope="module")
def driver():
    """On a host of its own, with two actors on each of two others."""
    with hosts(3) as (own, *others):
        workers = [monarch_url(host.ip, 26601) for host in others]
        for host, address in zip(others, workers, strict=True):
            host.start("-c", MONARCH_WORKER, address, stdout=None)
        client = Client(own)
        client(attach, own.ip, workers)
        yield client


@pytest.mark.parametrize(
    ("mesh", "strategy", "per_host"),
    [("hosts", ts.HostStrategy, 1), ("procs", ts.LocalRankStrategy, 2)],
)
def test_actors_put_on_their_own_host_and_stream_from_others(driver, key, mesh, strategy, per_host):
    rows, transports = driver(reshard_on, mesh, strategy(), key)
    near, far = ["SharedMemory"] * per_host, ["Stream"] * per_host
    assert rows == [600 // per_host] * 2 * per_host
    assert transports == [near + far, near + far, far + near, far + near, far + far]


@pytest.mark.parametrize("transport", ["MonarchRPC", "MonarchRDMA"])
def test_monarchs_transports_cross_hosts(driver, key, transport):
    rows, transports = driver(
        reshard_on, "hosts", ts.HostStrategy(ts.TransportType[transport]), key
    )
    assert rows == [600, 600]
    assert transports == [[transport] * 2] * 5
