"""Keeps the store usable while a process exits, and ends our threads only after that.

Python exits in four steps:

1. The main thread ends. From here on `concurrent.futures`, and so `asyncio.to_thread`, refuses
   new work. Python 3.12.0 to 3.12.2 also refuse to start threads.
2. Python waits for non-daemon threads, such as the one behind `dcp.async_save`.
3. It runs the `atexit` handlers, newest first.
4. It tears the interpreter down. A daemon thread that is inside native code may now crash the
   process.

Programs save their state in steps 2 and 3, so our threads are daemons that work through both,
and are stopped between steps 3 and 4.
"""

import atexit
import contextlib
import threading
from collections.abc import Callable

# Importing this module fails after step 1, and parts of torch that we import on first use need it.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401


def has_main_ended() -> bool:
    """Whether the main thread has ended, which means that the process is exiting."""
    return not threading.main_thread().is_alive()


def after_exit_handlers(callback: Callable[[], object]) -> None:
    """Call `callback` after every `atexit` handler, even those registered before it."""
    # `atexit` releases its handlers' arguments only after it has run them all. So the handler does
    # nothing, and the argument's `__del__` does the work.
    atexit.register(id, _OnRelease(callback))


class _OnRelease:
    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        if has_main_ended():  # multiprocessing also drops the handlers, as a forked child starts
            self._callback()
