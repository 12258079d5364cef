"""The calls that TorchStore's users make, and `meshstore run`."""

import gc
import os
import signal
import socket
import subprocess
import sys
import weakref

import pytest
import torch
from monarch.actor import Actor, endpoint, this_host

import meshstore as ts
from support.processes import mapped_arenas
from support.ranks import own_rank

PROGRAM = """
import asyncio, sys
import torchstore as ts
from monarch.actor import Actor, endpoint
from torchstore.logging import init_logging
from torchstore.strategy import LocalRankStrategy
from torchstore.transport import TransportType
from torchstore.transport.types import TensorSlice
from torchstore.utils import spawn_actors

class Worker(Actor):
    @endpoint
    async def work(self):
        import meshstore, torchstore
        return torchstore is meshstore, await torchstore.exists("key")

async def main():
    init_logging()
    await ts.initialize(strategy=LocalRankStrategy(TransportType.Unset))
    workers = await spawn_actors(1, Worker, "workers")
    print("result", await workers.work.call_one(), sys.argv[1:])
    await ts.put("key", 1)
    await ts.shutdown()

asyncio.run(main())
"""


class Trainer(Actor):
    def __init__(self):
        self.weight = torch.zeros(2)

    @endpoint
    async def publish(self, store):
        await ts.client(store, role=ts.RankRole.PUBLISHER)
        state = {f"w{own_rank()}": self.weight + own_rank()}
        return await ts.put_state_dict(state, "model", store)


def meshstore_run(*command, **environment):
    line = [sys.executable, "-m", "meshstore", "run", "--", *command]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)


async def test_routing_on_a_mesh_that_is_starting_its_actors(new_store):
    procs = this_host().spawn_procs({"gpus": 2})
    try:
        trainers = procs.spawn("trainers", Trainer)
        options = {"strategy": ts.TorchStoreStrategy(), "client_type": ts.ClientType.ROUTING}
        store = await new_store(mesh=procs, **options)
        assert len((await ts.usage(store_name=store)).volumes) == 2
        requester = await ts.client(store, role=ts.RankRole.REQUESTER, group=0)
        assert await trainers.slice(gpus=0).publish.call_one(store) == 1
        assert not await requester.exists("model")
        assert await trainers.slice(gpus=1).publish.call_one(store) == 1
        got = await requester.get_state_dict("model")
        assert {name: each.tolist() for name, each in got.items()} == {"w0": [0, 0], "w1": [1, 1]}
    finally:
        await procs.stop()


async def test_a_mesh_that_runs_actors_keeps_them_after_shutdown(ranks, new_store, key):
    async def put(store):
        await ts.put(f"{key}.{own_rank()}", torch.ones(2), store)

    async def pid():
        return os.getpid()

    before = await ranks.all(pid)
    store = await new_store(mesh=ranks.actors._proc_mesh, strategy=ts.LocalRankStrategy())
    await ranks.all(put, store)
    assert [v.used_bytes > 0 for v in (await ts.usage(store_name=store)).volumes] == [True] * 3
    await ts.shutdown(store)
    assert await ranks.all(pid) == before


async def test_direct_rdma_puts_the_same_tensors_again(new_store, key):
    store, state = await new_store(), {"w": torch.zeros(2), "bias": torch.full((2,), 1.001)}
    cast = {"transfer_dtype": torch.bfloat16, "preserve_dtype_keys": iter(["bias"])}
    await ts.put_state_dict(state, key, store, direct_rdma=True, **cast)
    state["w"] += 1
    assert await ts.put_state_dict(None, key, store, direct_rdma=True) == 2
    got = await ts.get_state_dict(key, store_name=store, direct_rdma=True)
    torch.testing.assert_close(got, state | {"w": torch.ones(2).bfloat16()}, rtol=0, atol=0)

    weight = weakref.ref(state["w"])
    del state
    await ts.shutdown(store)
    gc.collect()
    assert weight() is None


async def test_a_key_for_each_parameter(any_store):
    client, state = ts.client(any_store), torch.nn.Linear(2, 2).state_dict()
    for version in (1, 10):
        for name, tensor in state.items():
            await client.put(f"policy_ver_{version:010d}.{name}", tensor * version)
    names = await client.keys("policy_ver_0000000001")
    assert names == ["policy_ver_0000000001.bias", "policy_ver_0000000001.weight"]
    for name in names:
        assert torch.equal(await client.get(name), state[name.partition(".")[2]])
        await client.delete(name)
    ts.reset_client(any_store)
    assert await client.keys() == ["policy_ver_0000000010.bias", "policy_ver_0000000010.weight"]


@pytest.mark.parametrize(("switch", "shares"), [("SHARED_MEMORY", False), ("RDMA", True)])
async def test_a_transport_can_be_switched_off(new_store, key, monkeypatch, switch, shares):
    monkeypatch.setenv(f"TORCHSTORE_{switch}_ENABLED", "0")
    store, before = await new_store(), mapped_arenas()
    await ts.put(key, torch.ones(2), store)
    async with ts.view(key, store_name=store) as viewed:
        assert viewed.tolist() == [1, 1]
    assert bool(mapped_arenas() - before) == shares


def test_run_gives_actors_torchstore_and_logs_at_the_level_asked(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    ran = meshstore_run(sys.executable, script, "--help", TORCHSTORE_LOG_LEVEL="debug")
    assert ran.returncode == 0, ran.stderr
    assert "result (True, False) ['--help']" in ran.stdout
    assert "reaching volume 0" in ran.stdout


def test_run_ends_as_its_command_does():
    assert meshstore_run("sh", "-c", "exit 7").returncode == 7
    assert meshstore_run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    for command in ("no-such-program.py", ""):
        ran = meshstore_run(command)
        assert ran.returncode == 127 and ran.stderr.startswith("meshstore: cannot run")


def test_plain_python_has_no_torchstore():
    line = [sys.executable, "-c", "import meshstore, torchstore"]
    ran = subprocess.run(line, capture_output=True, text=True)
    assert "No module named 'torchstore'" in ran.stderr


async def test_both_spellings_of_the_default_name_mean_one_store(key):
    await ts.initialize(store_name="torchstore")
    try:
        with pytest.raises(ts.StoreError, match="already running"):
            await ts.initialize()
        assert await ts.put(key, torch.ones(2)) == 1
        await ts.put_state_dict({"w": torch.ones(2)}, "state", direct_rdma=True)
        assert await ts.put(key, torch.zeros(2), "torchstore") == 2
        assert await ts.put_state_dict(None, "state", "torchstore", direct_rdma=True) == 2
        assert (await ts.client("torchstore").get(key)).tolist() == [0, 0]
        assert len((await ts.usage()).volumes) == 1
    finally:
        await ts.shutdown("torchstore")
    with pytest.raises(ts.UnavailableError):
        await ts.exists(key)


async def test_spmd_initialize_takes_an_environment_with_its_own_master(monkeypatch, key):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_PORT", "not used")
    with pytest.raises(ts.InvalidValueError, match="master_port"):
        ts.spmd.SPMDEnv.from_env(master_addr="127.0.0.1", master_port=70_000)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = ts.spmd.SPMDEnv.from_env(master_addr="127.0.0.1", master_port=port)
    assert env == ts.spmd.SPMDEnv(0, 0, 1, 1, "127.0.0.1", port)
    await ts.spmd.initialize(store_name=key, env=env)
    try:
        assert await ts.put(key, 1, key) == 1
    finally:
        await ts.shutdown(key)
