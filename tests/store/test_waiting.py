"""A Checkpointer's ranks wait for storage outside collectives, and never for what cannot come."""

import asyncio
import signal
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import meshstore.sync as ts
from meshstore._jobs import waiting
from meshstore._jobs.checkpoints import writer
from meshstore._tensors.checkpoint_files.reading import FileSource


@pytest.fixture
async def job(ranks):
    async with ranks.gloo():
        yield ranks


def delayed(function, seconds):
    async def call(*args, **options):
        await asyncio.sleep(seconds)
        return await function(*args, **options)

    return call


async def with_slow_storage(folder, store):
    group, state = dist.new_group(), {"w": torch.ones(2)}
    with ts.Checkpointer(folder, store_name=store, group=group) as checkpoints:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
        with patch.object(writer, "save_step", delayed(writer.save_step, 3)):
            checkpoints.save(1, state)
            checkpoints.wait()
        ts.delete_batch(ts.keys(store_name=store), store_name=store)
        with patch.object(FileSource, "_copy", delayed(FileSource._copy, 3 * (group.rank() == 1))):
            return checkpoints.restore({"w": torch.zeros(2)})


async def test_storage_may_be_slower_than_the_groups_timeout(job, tmp_path, any_store):
    assert await job.all(with_slow_storage, tmp_path, any_store) == [1] * 3


async def save_alone(folder, store, others):
    rank, group = dist.get_rank(), dist.new_group()
    quick = {
        "BEAT_SECONDS": 0.05,
        "ALONE_SECONDS": 0.2,
        "DEAD_SECONDS": 0.5 if others == "die" else 60,
    }
    with (
        patch.multiple(waiting, **quick),
        pytest.raises(Exception) as caught,
        ts.Checkpointer(folder, store_name=store, group=group) as checkpoints,
    ):
        if rank == 0:
            try:
                checkpoints.save(1, {"w": torch.ones(2)})
            finally:
                if others == "train on":
                    dist.all_reduce(torch.ones(1), group=group)
        elif others == "train on":
            dist.all_reduce(torch.ones(1), group=group)
        elif others == "die":
            with patch.object(waiting.PatientRanks, "_post_beat"):
                while not checkpoints._ranks._store.check(["fault"]):
                    time.sleep(0.05)
        elif others == "raise":
            raise ZeroDivisionError("only here")
    return str(caught.value)


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ("train on", "rank 0 called save, but rank 1 went on to a later collective"),
        ("close", "this rank called save, and rank 1 called wait"),
        ("raise", "has closed its Checkpointer"),
        ("die", "no sign of life"),
    ],
)
async def test_a_rank_that_saves_alone_gets_an_error(job, tmp_path, any_store, others, cause):
    first, *_ = await job.all(save_alone, tmp_path, any_store, others)
    assert cause in first and list(tmp_path.iterdir()) == []


async def ask(folder, store):
    """An actor's thread cannot install a handler, so rank 2 has its own called."""
    with ts.Checkpointer(folder, store_name=store, minutes=60) as checkpoints:
        answers = [checkpoints.should_save()]
        if dist.get_rank() == 2:
            checkpoints._triggers._handle(signal.SIGTERM, None)
        answers += [checkpoints.should_save(), checkpoints.preempted]
        with pytest.raises(ts.InvalidValueError, match="same metric"):
            checkpoints.save(1, {"step": 1}, metric=dist.get_rank())
        checkpoints.save(1, {"step": 1}, metric=0.5 if dist.get_rank() == 1 else None)
        answers.append(checkpoints.should_save())
    return answers, checkpoints.history()[0].metric, [r.step for r in checkpoints.reports]


async def test_every_rank_gets_the_same_answer_when_one_has_a_signal(job, tmp_path, any_store):
    assert await job.all(ask, tmp_path, any_store) == [([False, True, True, False], 0.5, [1])] * 3
