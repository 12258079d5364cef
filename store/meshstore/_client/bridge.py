"""The client's own event loop, and the way into it from any thread and any other loop.

Sockets and caches live on this one loop, so they need no locks and outlive the caller's loops.
"""

import asyncio
import contextlib
import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from meshstore_core.exiting import after_exit_handlers
from meshstore_core.workers import in_thread

Result = TypeVar("Result")

WAKE_SECONDS = 1.0

_loop: asyncio.AbstractEventLoop | None = None
_lock = threading.Lock()
_tasks: set[asyncio.Task[Any]] = set()
_inherited: list[object] = []
# Not a context variable: a connection would inherit it, and keep the exception's frames alive.
_blocked = threading.local()


async def run(coroutine: Coroutine[Any, Any, Result], *, cancellable: bool = True) -> Result:
    """Await `coroutine` on the client's loop. If cancelled, end it first and then raise."""
    caller = asyncio.get_running_loop()
    if caller is _loop and cancellable:
        return await coroutine
    ended = asyncio.Event()
    started: list[asyncio.Task[Result]] = []

    def report(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            caller.call_soon_threadsafe(ended.set)

    def start() -> None:
        started.append(spawn(coroutine))
        started[0].add_done_callback(report)

    post(start)
    try:
        await ended.wait()
    except BaseException as interruption:
        if cancellable:
            post(lambda: started[0].cancel())
        while isinstance(interruption, asyncio.CancelledError) and not ended.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await ended.wait()
        raise
    return started.pop().result()


def is_here() -> bool:
    """Whether the running coroutine is on the client's loop."""
    return asyncio.get_running_loop() is _loop


async def off_loop(work: Callable[..., Result], *args: object) -> Result:
    """Call code that may be the user's: here, unless that would stall the client's loop."""
    return await in_thread(work, *args) if is_here() else work(*args)


def block(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a call of the API to its end for code that cannot await, even inside a running loop.

    It gets a loop and a thread of its own: on the client's, it would stall every other call.
    """
    loop, ended = asyncio.new_event_loop(), threading.Event()
    task = loop.create_task(coroutine, context=contextvars.copy_context())

    def drive(handling: BaseException | None) -> None:
        _blocked.exception = handling
        try:
            loop.run_until_complete(asyncio.wait([task]))
        finally:
            loop.close()
            ended.set()

    thread = threading.Thread(None, drive, "meshstore-block", [callers_exception()], daemon=True)
    with contextlib.suppress(RuntimeError):  # the system's limit, or an exit on early Python 3.12
        thread.start()
    if thread.ident is None:
        _drive_here(task)
        return task.result()
    try:
        ended.wait()
    except BaseException:  # as in `run`, nothing may write to a destination after we raise
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    return task.result()


def callers_exception() -> BaseException | None:
    """As `sys.exception`, and it also sees the `except` or `finally` block around a `block`."""
    return sys.exception() or getattr(_blocked, "exception", None)


def _drive_here(task: asyncio.Task[Any]) -> None:
    """Run a task's loop on this thread, whose own loop, if it has one, is blocked meanwhile."""
    loop, blocked = task.get_loop(), asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        loop.run_until_complete(asyncio.wait([task]))
    finally:
        if task.cancel():  # interrupted
            loop.run_until_complete(asyncio.wait([task]))
        loop.close()
        asyncio._set_running_loop(blocked)


def post(callback: Callable[..., object], *args: object) -> None:
    """Call `callback` on the client's loop, in order with earlier posts and other loops' runs."""
    (_loop or _start()).call_soon_threadsafe(callback, *args)


def spawn(coroutine: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """From the client's loop: start a task that nobody need await."""
    task = asyncio.create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled():
        task.exception()  # marks it as seen


def _start() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            loop = uvloop.new_event_loop()
            threading.Thread(target=loop.run_forever, name="meshstore", daemon=True).start()
            _loop = loop
        return _loop


def _stay_awake() -> None:
    """Keep the loop out of `epoll` from now on.

    Python ends a daemon thread safely when it next wants the GIL, but one that uvloop wakes after
    the interpreter has gone crashes the process.
    """
    is_awake = threading.Event()

    def spin() -> None:
        is_awake.set()
        time.sleep(0.001)
        asyncio.get_running_loop().call_soon(spin)

    if _loop is not None:
        post(spin)
        is_awake.wait(WAKE_SECONDS)


def _after_fork() -> None:
    global _loop, _lock, _tasks
    # Finalizing the parent's loop here would unregister the parent's sockets.
    _inherited.append((_loop, _tasks))
    _loop, _lock, _tasks = None, threading.Lock(), set()


os.register_at_fork(after_in_child=_after_fork)
after_exit_handlers(_stay_awake)
