"""Waiting for a condition, which tests do in place of sleeping for a fixed time.

A fixed sleep is too long on an idle machine and too short on a busy one. A test sleeps only where
the passing of time is what it checks, and then says so in a comment.
"""

import asyncio
import inspect
import time

FIRST_PAUSE_SECONDS = 0.001
LONGEST_PAUSE_SECONDS = 0.05


async def eventually(condition, seconds=30):
    """Call a plain or async function until it returns something true, and return that.

    Raises `TimeoutError` after `seconds`.
    """
    try:
        async with asyncio.timeout(seconds) as limit:
            for pause in _pauses():
                found = condition()
                if found := await found if inspect.isawaitable(found) else found:
                    return found
                await asyncio.sleep(pause)
    except TimeoutError:
        if not limit.expired():  # the condition itself raised it
            raise
        raise _timed_out(condition, seconds) from None


def wait_until(condition, seconds=30):
    """As `eventually`, for a plain function and for code that cannot await."""
    deadline = time.monotonic() + seconds
    for pause in _pauses():
        if found := condition():
            return found
        if time.monotonic() > deadline:
            raise _timed_out(condition, seconds)
        time.sleep(pause)


def _pauses():
    pause = FIRST_PAUSE_SECONDS
    while True:
        yield pause
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def _timed_out(condition, seconds):
    name = getattr(condition, "__qualname__", condition)
    return TimeoutError(f"{name} did not become true in {seconds} s")
