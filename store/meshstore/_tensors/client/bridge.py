"""The client's own event loop, and the ways to run work on it from any thread or other loop.

The loop runs on a daemon thread, which starts at first use. All sockets and caches belong to it, so
they need no locks, and they outlive the caller's loops: a script may call `asyncio.run` many times.

- `run` awaits a coroutine there, from another loop, and `call` does so for synchronous code.
- `post` schedules a callback there, from any thread.
- `block` runs a whole API call for synchronous code, on a private loop in the calling thread.
"""

import asyncio
import contextlib
import contextvars
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

import uvloop

from meshstore_core.errors import InvalidValueError
from meshstore_core.exiting import after_exit_handlers
from meshstore_core.workers import in_thread

Result = TypeVar("Result")

WAKE_SECONDS = 1.0
SIGNAL_SECONDS = 0.2  # the longest that a blocking call keeps a signal's handler waiting

_loop: asyncio.AbstractEventLoop | None = None
_lock = threading.Lock()
_tasks: set[asyncio.Task[Any]] = set()
_inherited: list[object] = []  # a parent process's objects, kept so that they are never finalized
_idle_loops: list[asyncio.AbstractEventLoop] = []  # reused by `block`; a new one takes 0.1 ms


async def run(coroutine: Coroutine[Any, Any, Result], *, cancellable: bool = True) -> Result:
    """Await `coroutine` on the client's loop.

    If the caller is cancelled, the coroutine is cancelled too, or left to finish if it is not
    `cancellable`. Either way the cancellation is raised only once the coroutine has ended, so that
    no copy is still writing to the caller's tensors.
    """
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
    """Call code that may be the user's, on a worker thread if this is the client's loop."""
    return await in_thread(work, *args) if is_here() else work(*args)


def block(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run an API call to its end, for code that cannot await. It works inside a running loop too.

    The call runs on the calling thread, so it sees that thread's GPU stream and torch modes. A
    loop that is running there, as in a notebook, is suspended meanwhile. As in `run`, an
    interrupted call is ended before the interruption is raised, so nothing writes to a destination
    after that.
    """
    outer = asyncio._get_running_loop()
    if outer is not None and outer is _loop:
        coroutine.close()
        raise InvalidValueError(
            "a blocking call cannot be made from a callback that runs on meshstore's own thread. "
            "Make it from another thread."
        )
    try:
        loop = _idle_loops.pop()
    except IndexError:
        loop = asyncio.new_event_loop()
        _keep_waking(loop)
    task = loop.create_task(coroutine, context=contextvars.copy_context())
    task.add_done_callback(lambda _: loop.stop())
    asyncio._set_running_loop(None)
    try:
        with _cancel_on_ctrl_c(task):
            loop.run_forever()
        _idle_loops.append(loop)
    except BaseException:
        if task.cancel():  # another signal's handler has raised
            loop.run_forever()
        if task.done() and not task.cancelled():
            task.exception()  # marks it as seen
        loop.close()
        raise
    finally:
        asyncio._set_running_loop(outer)
    return task.result()


def call(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """`run`, for code that cannot await."""
    return block(run(coroutine))


def _keep_waking(loop: asyncio.AbstractEventLoop) -> None:
    """Python runs a signal's handler only while the main thread is awake.

    A signal that reaches another thread, or that comes just before `epoll`, does not wake it.
    """
    loop.call_later(SIGNAL_SECONDS, _keep_waking, loop, context=contextvars.Context())


@contextlib.contextmanager
def _cancel_on_ctrl_c(task: asyncio.Task[Any]) -> Iterator[None]:
    """Make Ctrl-C cancel the task, and raise `KeyboardInterrupt` once the task has ended.

    Python would raise it on any line, such as one between starting a copy and awaiting it. A second
    Ctrl-C is raised at once.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    was_pressed = False

    def cancel(*_: object) -> None:
        nonlocal was_pressed
        if was_pressed:
            raise KeyboardInterrupt
        was_pressed = True
        task.get_loop().call_soon_threadsafe(task.cancel)

    signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if was_pressed:
        raise KeyboardInterrupt


def post(callback: Callable[..., object], *args: object) -> None:
    """Call `callback` on the client's loop, after all that was posted or `run` before it."""
    (_loop or _start()).call_soon_threadsafe(callback, *args)


def spawn(coroutine: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Start a background task, and keep it alive until it ends. Call it on the client's loop."""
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
    """At exit, keep the loop's thread from sleeping in `epoll`.

    Python ends a daemon thread safely when it next asks for the GIL. But a thread that uvloop wakes
    after the interpreter is gone crashes the process.
    """
    is_awake = threading.Event()

    def spin() -> None:
        is_awake.set()
        time.sleep(0.001)
        asyncio.get_running_loop().call_soon(spin)

    if _loop is not None:
        post(spin)
        is_awake.wait(WAKE_SECONDS)


def _close_idle_loops() -> None:
    while _idle_loops:
        _idle_loops.pop().close()


def _after_fork() -> None:
    global _loop, _lock, _tasks
    # Finalizing the parent's loop here would unregister the parent's sockets.
    _inherited.append((_loop, _tasks, list(_idle_loops)))
    _idle_loops.clear()
    _loop, _lock, _tasks = None, threading.Lock(), set()


os.register_at_fork(after_in_child=_after_fork)
after_exit_handlers(_stay_awake)
after_exit_handlers(_close_idle_loops)
