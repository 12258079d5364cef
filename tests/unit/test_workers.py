"""The threads that run copies: their results, their errors, and cancellation."""

import asyncio
import threading
import weakref

import pytest
import torch

from meshstore_core import workers
from support.waiting import eventually


async def test_a_cancelled_call_waits_for_its_threads_and_begins_no_more_tasks():
    begun, ended, may_end = [], [], threading.Event()

    def work(task):
        begun.append(task)
        may_end.wait()
        ended.append(task)

    running = asyncio.create_task(workers.run_in_threads(work, range(9), 2))
    await eventually(lambda: len(begun) >= 2)
    for _ in range(3):
        running.cancel()
        await asyncio.sleep(0)  # one turn of the loop, which delivers the cancellation
    was_done = running.done()
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not was_done
    assert sorted(begun) == sorted(ended) == [0, 1]


async def test_a_thread_passes_on_results_and_errors_and_keeps_nothing():
    tensor = torch.ones(3)
    kept = weakref.ref(tensor)
    assert await workers.in_thread(len, tensor) == 3
    del tensor
    assert kept() is None
    with pytest.raises(ZeroDivisionError):
        await workers.run_in_threads(lambda task: 1 / task, [1, 0, 2], 2)


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
async def test_work_that_one_task_leaves_undone_is_raised_once_the_others_have_ended(error):
    cleaned = []

    async def fails():
        raise error

    async def waits():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    with pytest.raises(error):
        await workers.together(waits(), fails(), waits())
    assert cleaned == [True, True]
