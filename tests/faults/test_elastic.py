"""A job's ranks agree that they are one run, although torchrun's store outlives a restart."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import meshstore as ts
from meshstore._api import torchrun
from meshstore._dtensor import jobs
from support.ranks import own_rank


@pytest.fixture
def token_of(monkeypatch):
    """Asks as a rank that has a node to itself, in a group with no gloo, as on GPUs."""
    store = dist.HashStore()
    monkeypatch.setattr(jobs, "_get_default_store", lambda: store)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")

    def ask(rank, restarts):
        monkeypatch.setenv("GROUP_RANK", str(rank))
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        return jobs._job_token(rank)

    return ask


def test_nodes_with_different_restart_counts_are_one_job(token_of):
    runs = [{token_of(0, 0), token_of(1, restarts)} for restarts in range(3)]
    assert [len(run) for run in runs] == [1, 1, 1]
    assert len(set.union(*runs)) == 3


@pytest.mark.parametrize("restarts", [(0, 1), (1, 0), (0, 0)])
def test_a_node_that_never_asked_does_not_take_the_dead_runs_token(token_of, monkeypatch, restarts):
    started = jobs._process_start()
    assert started < time.time()
    with monkeypatch.context() as earlier:
        earlier.setattr(jobs.time, "time", lambda: started - 1)
        dead = token_of(0, 0)
    assert token_of(1, restarts[1]) == token_of(0, restarts[0]) != dead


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


def test_a_rank_that_is_alone_takes_nothing_from_a_dead_run(monkeypatch, key):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")

    class FirstMeeting(dict):
        def __getitem__(self, _):
            return 1

    monkeypatch.setattr(torchrun, "_meetings", FirstMeeting())

    def arrive(rank, seconds=30):
        env = ts.spmd.SPMDEnv(rank, 0, 2, 1, "127.0.0.1", agent.port)
        return torchrun.Rendezvous(env, key, seconds)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(arrive, range(2)))
    for rank, missing in [(1, "rank 0"), (0, "all ranks")]:
        with pytest.raises(ts.DeadlineError, match=f"waited 0.3 s for {missing}"):
            arrive(rank, 0.3)
