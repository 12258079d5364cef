"""Real ranks meet and agree that they are one job, after a restart by torchrun and under srun."""

import asyncio

import pytest
import torch.distributed as dist

import meshstore as ts
from meshstore._api import torchrun
from support.ranks import own_rank


async def put_after_a_restart(store, key):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHELASTIC_RESTART_COUNT", str(own_rank()))
        return await ts.put_state_dict({own_rank(): "here"}, key, store, writers=3)


async def test_ranks_with_different_restart_counts_make_one_version(ranks, any_store, key):
    async with ranks.gloo():
        assert await ranks.all(put_after_a_restart, any_store, key) == [1, 1, 1]
    assert await ts.get(key, store_name=any_store) == dict.fromkeys(range(3), "here")


async def meet(port, name, run):
    """Does what a restarted worker would. Returns what rank 0 posted."""
    rank = own_rank()
    env = ts.spmd.SPMDEnv(rank, 0, 3, 1, "127.0.0.1", port)
    torchrun._meetings.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
        patch.setenv("TORCHELASTIC_RESTART_COUNT", str(run * (rank == 1)))
        meeting = await asyncio.to_thread(torchrun.Rendezvous, env, name, 30)
    if rank == 0:
        meeting.post("address", f"of run {run}")
    return await meeting.until(lambda: meeting.peek("address"), "rank 0")


async def test_each_run_meets_afresh_in_the_agents_store(ranks, key):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for run in range(3):
        assert await ranks.all(meet, agent.port, key, run) == [f"of run {run}"] * 3


async def count_under_srun(port, name, local_ranks):
    """Returns the size of this rank's node, or the error."""
    variables = {
        "SLURM_PROCID": own_rank(),
        "SLURM_LOCALID": local_ranks[own_rank()],
        "SLURM_NTASKS": 3,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # the test hosts the rendezvous store
    }
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            patch.delenv(variable, raising=False)
        for variable, value in variables.items():
            patch.setenv(variable, str(value))
        env, local_rank = torchrun.launched_as()
        meeting = await asyncio.to_thread(torchrun.Rendezvous, env, name, 30)
    try:
        return (await meeting.count_node(local_rank)).local_world_size
    except ts.InvalidValueError as error:
        return str(error)


async def test_ranks_under_srun_count_their_nodes(ranks, key):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert await ranks.all(count_under_srun, agent.port, key, [0, 1, 2]) == [3, 3, 3]
    assert await ranks.all(count_under_srun, agent.port, key, [0, 0, 1]) == [1, 2, 2]
    scattered = [0, 0, 2]
    assert (
        "--distribution=block" in (await ranks.all(count_under_srun, agent.port, key, scattered))[2]
    )
