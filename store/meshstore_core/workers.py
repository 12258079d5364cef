"""Runs work on threads or side by side, in such a way that none of it outlives its caller.

A copy writes into memory that its caller owns or has leased. If the caller were cancelled and
returned while the copy still ran, the copy could write into memory that had been reused. So every
function here waits for its work to end before it returns or raises, which `asyncio.to_thread` and
`asyncio.gather` do not.
"""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from queue import SimpleQueue
from typing import Any, TypeVar

from .errors import UnavailableError
from .exiting import after_exit_handlers

Task = TypeVar("Task")
Result = TypeVar("Result")

INLINE_BYTES = 1 << 20  # a smaller copy takes less time than waking a thread


async def run_in_threads(
    work: Callable[[Task], object], tasks: Iterable[Task], threads: int
) -> None:
    """Call `work` on each task, on several threads. A failure or cancellation skips the rest."""
    remaining, lock = iter(tasks), threading.Lock()

    def drain() -> None:
        while not job.is_stopped:
            with lock:
                try:
                    task = next(remaining)
                except StopIteration:
                    return
            work(task)

    job = _ParallelCall(drain, max(threads, 1))
    await job.run()


async def in_thread(
    work: Callable[..., Result], *args: object, interrupt: Callable[[], None] | None = None
) -> Result:
    """As `asyncio.to_thread`, but a cancellation waits for the thread, and it works at exit.

    A cancellation first calls `interrupt`, which may tell the work to end early.
    """
    results: list[Result] = []
    await _ParallelCall(lambda: results.append(work(*args)), 1).run(interrupt)
    return results[0]


async def together(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run coroutines at once. The first failure cancels the rest, and is raised when they end.

    One that ends by a cancellation of its own has failed too, as its work is left undone.
    """
    if len(coroutines) == 1:
        return await coroutines[0]
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            if not task.cancelling():  # a second cancellation would cut its clean-up short
                task.cancel()
        while not all(task.done() for task in tasks):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(tasks)


async def run_concurrently(
    work: Callable[[Task], Awaitable[None]], tasks: Iterable[Task], count: int
) -> None:
    """Await `work` on each task in order, `count` at a time. It fails as `together` does."""
    remaining = iter(tasks)

    async def worker() -> None:
        for task in remaining:
            await work(task)

    await together(*(worker() for _ in range(count)))


class _ParallelCall:
    """One function, called once on each of several threads."""

    def __init__(self, work: Callable[[], None], threads: int) -> None:
        self.threads = threads
        self.is_stopped = False
        self._work: Callable[[], None] | None = work
        self._unfinished = threads
        self._errors: list[BaseException] = []
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()

    async def run(self, interrupt: Callable[[], None] | None = None) -> None:
        _pool.submit(self)
        try:
            await self._ended.wait()
        except asyncio.CancelledError:
            self.is_stopped = True
            if interrupt is not None:
                interrupt()
            while not self._ended.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await self._ended.wait()
            raise
        if self._errors:
            try:
                raise self._errors[0]
            finally:
                # The traceback refers to this job, and that cycle would keep both alive.
                self._errors.clear()

    def call(self) -> None:
        """Do the work, on a thread of the pool."""
        try:
            if self._work is not None and not self.is_stopped:
                self._work()
        except BaseException as error:
            self._errors.append(error)
            self.is_stopped = True

    def report(self) -> None:
        """Tell the event loop that this thread's `call` has ended."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._count)

    def _count(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._work = None  # an idle thread must not keep a caller's tensors alive
            self._ended.set()


class _ThreadPool:
    """Threads that start on demand. Unlike a `ThreadPoolExecutor`, it works after `main` ends."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[_ParallelCall | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._calls = 0  # queued or running
        self._inline_jobs = 0  # running on their callers' threads
        self._inline_job_ended = threading.Condition(self._lock)
        self._is_closed = False
        self.fit_to_cpus()

    def fit_to_cpus(self) -> None:
        # Twice the cores, so that a small copy need not queue behind a large one.
        self._max_threads = 2 * len(os.sched_getaffinity(0)) + 2

    def submit(self, job: _ParallelCall) -> None:
        with self._lock:
            if self._is_closed:
                raise UnavailableError("this process is exiting")
            self._grow(min(self._calls + job.threads, self._max_threads))
            if self._threads:
                self._calls += job.threads
                for _ in range(job.threads):
                    self._queue.put(job)
                return
            self._inline_jobs += 1
        # No thread could be started. Blocking the event loop is better than failing.
        try:
            for _ in range(job.threads):
                job.call()
                job.report()
        finally:
            with self._lock:
                self._inline_jobs -= 1
                self._inline_job_ended.notify_all()

    def close(self) -> None:
        """Finish what was submitted, and take no more."""
        with self._lock:
            self._is_closed = True
            self._inline_job_ended.wait_for(lambda: not self._inline_jobs)
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _grow(self, count: int) -> None:
        while len(self._threads) < count:
            name = f"meshstore-copy_{len(self._threads)}"
            thread = threading.Thread(target=self._serve, name=name, daemon=True)
            try:
                thread.start()
            except RuntimeError:  # at the system's limit, or at exit on early Python 3.12
                return
            self._threads.append(thread)

    def _serve(self) -> None:
        while job := self._queue.get():
            job.call()
            # Count down before reporting, or the caller's next job would start another thread.
            with self._lock:
                self._calls -= 1
            job.report()
            del job


def _after_fork() -> None:
    global _pool
    _pool = _ThreadPool()


def fit_to_cpus() -> None:
    """Size the pool anew, in a process that has changed which CPUs it may use."""
    _pool.fit_to_cpus()


_pool = _ThreadPool()
os.register_at_fork(after_in_child=_after_fork)
after_exit_handlers(lambda: _pool.close())
