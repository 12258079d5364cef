"""Threads for work that would block an event loop, and tasks that end together."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

INLINE_BYTES = 1 << 20  # a smaller copy takes less time than waking a thread


@cache
def _pool() -> ThreadPoolExecutor:
    # Twice the cores, so that a small copy need not queue behind a large one.
    return ThreadPoolExecutor(2 * len(os.sched_getaffinity(0)) + 2, "meshstore-copy")


os.register_at_fork(after_in_child=_pool.cache_clear)


async def run_in_threads(
    work: Callable[[Task], object], tasks: Iterable[Task], threads: int
) -> None:
    """Do the tasks. However this ends, cancelled or failed, no thread is still at one."""
    remaining, lock, stop = iter(tasks), threading.Lock(), threading.Event()

    def drain() -> None:
        try:
            while not stop.is_set():
                with lock:
                    task = next(remaining, None)
                if task is None:
                    return
                work(task)
        except BaseException:
            stop.set()
            raise

    loop = asyncio.get_running_loop()
    running = [loop.run_in_executor(_pool(), drain) for _ in range(threads)]
    await _settle(running, stop.set)


async def in_thread(
    work: Callable[..., Result], *args: object, interrupt: Callable[[], None] = lambda: None
) -> Result:
    """As `asyncio.to_thread`, but a cancellation waits for the thread."""
    results: list[Result] = []
    running = asyncio.get_running_loop().run_in_executor(
        _pool(), lambda: results.append(work(*args))
    )
    await _settle([running], interrupt)
    return results[0]


async def together(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run side by side. The first failure cancels the rest, and is raised once they have ended."""
    if len(coroutines) == 1:
        return await coroutines[0]
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]

    def cancel_all() -> None:
        for task in tasks:
            task.cancel()

    if tasks:
        await _settle(tasks, cancel_all)


async def _settle(running: Sequence[asyncio.Future[None]], interrupt: Callable[[], None]) -> None:
    try:
        await asyncio.wait(running, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        if not all(each.done() for each in running):
            interrupt()
        while not all(each.done() for each in running):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(running)
        errors = [each.exception() for each in running if not each.cancelled()]
    for error in errors:
        if error is not None:
            raise error
