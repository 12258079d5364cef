"""Following a writer from version to version."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .._arguments import DEFAULT_STORE, check_key, check_seconds, check_version
from .._client import bridge, following
from .._values.naming import NamingErrors


async def wait(
    key: str,
    *,
    after: int | None = None,
    timeout: float | None = None,
    store_name: str = DEFAULT_STORE,
) -> int:
    """The key's newest version, as soon as there is one above `after`.

    A key's numbers start afresh when it is deleted or its store restarts. An `after` from before
    that would hide the new versions, so the wait says so, once; go on with `after=None`.

    Args:
        after: The version that the caller has, or None for any. It may also be one to come.
        timeout: In seconds. None waits for ever.

    Raises:
        NotFoundError: A `KeyError`: `after` is from before a delete or a restart. Where it only may
            be, as the key is below it, there is a `RuntimeWarning` and the wait goes on.
        DeadlineError: No such version came within `timeout`.

    Example::

        version = None
        while True:
            try:
                version = await ts.wait("policy", after=version)
            except KeyError:
                version = None  # the trainer has rolled back
                continue
            await ts.get_state_dict("policy", model)
    """
    key = check_key(key)
    with NamingErrors([key]):
        after = check_version(after, "after")
        seconds = None if timeout in (None, float("inf")) else check_seconds("timeout", timeout)
        return await bridge.run(following.wait(store_name, key, after, seconds))


@asynccontextmanager
async def pin(
    key: str, *, version: int | None = None, store_name: str = DEFAULT_STORE
) -> AsyncIterator[int]:
    """Keep the newest version, or `version`, while the block runs, and give its number."""
    key = check_key(key)
    pinned = following.Pinned(store_name, key, check_version(version))
    try:
        with NamingErrors([key]):
            number = await bridge.run(pinned.acquire())
        yield number
    except (GeneratorExit, asyncio.CancelledError):  # the caller's loop may be going away
        pinned.release_later()
        raise
    except BaseException:
        await bridge.run(pinned.release(), cancellable=False)
        raise
    await bridge.run(pinned.release(), cancellable=False)
