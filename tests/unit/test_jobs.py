"""Telling one run of a process group from the next, although both use one rendezvous store."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import meshstore as ts
from meshstore._api import torchrun
from meshstore._tensors.dtensor import jobs
from meshstore._tensors.dtensor.jobs import process_group_identity
from meshstore_core.errors import UnavailableError
from support.oracle import as_rank


def test_the_fake_backend_is_one_job():
    for rank in range(2):
        with as_rank(rank, 2):
            assert process_group_identity() == ("fake", rank)
    assert process_group_identity() is None


def test_a_new_group_on_an_old_store_is_a_new_job(tmp_path):
    store, tokens = dist.FileStore(str(tmp_path / "store")), set()
    for _ in range(3):
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            with ThreadPoolExecutor(4) as threads:
                seen = set(threads.map(lambda _: process_group_identity(), range(4)))
            assert store.check([f"0//{jobs._GLOO_ADDRESS_KEY}"]), "gloo moved its address"
        finally:
            dist.destroy_process_group()
        assert len(seen) == 1
        tokens |= seen
    assert len(tokens) == 3


@pytest.mark.parametrize("sign", ["a second claim", "a restart count", "gloo's address"])
def test_runs_that_share_a_store_have_their_own_tokens(monkeypatch, sign):
    store = dist.HashStore()
    monkeypatch.setattr(jobs, "_get_default_store", lambda: store)
    first = {jobs._job_token(rank) for rank in (0, 1)}
    if sign == "a restart count":
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "7")
    elif sign == "gloo's address":
        store.set(jobs._GLOO_ADDRESS_KEY, "another port")
    # With either of those two, even a rank that never asked in the first run may ask first.
    order = (1, 2, 0) if sign == "a second claim" else (2, 0, 1)
    second = {jobs._job_token(rank) for rank in order}
    assert len(first) == len(second) == 1
    assert first != second


def test_a_dead_rendezvous_store_is_a_typed_error(monkeypatch):
    class Dead:
        def check(self, keys):
            raise dist.DistNetworkError("connection reset")

    monkeypatch.setattr(jobs, "_get_default_store", Dead)
    with pytest.raises(UnavailableError, match="rendezvous store"):
        jobs._job_token(0)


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
