"""`wait` and `pin`, with which a reader follows a writer from version to version."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from meshstore._arguments import DEFAULT_STORE, check_key, check_seconds, check_version
from meshstore._tensors.client import bridge, following
from meshstore._tensors.values.naming import NamingErrors


async def wait(
    key: str,
    *,
    after: int | None = None,
    timeout: float | None = None,
    store_name: str = DEFAULT_STORE,
) -> int:
    """Wait until a key has a complete version above `after`, and return the newest one's number.

    Any process may call it alone, even before the key exists. The store notifies the caller, so
    there is no polling. A reader that is slower than the writer skips versions. For a model that is
    sharded over a process group, `meshstore.sync.Follower` waits, pins and reads in one call.

    A key's numbers start again when it is deleted or its store restarts. An `after` from before
    that would hide the new versions, so the wait raises `NotFoundError`, once; continue with
    `after=None`. It also raises that if the store restarts during the wait, or has restarted since
    this process last used it, so that a trainer can publish again what its generators wait for. A
    `Follower` waits on instead. After 10 s, and then each minute, a wait logs what it is waiting
    for, such as the ranks that have not put.

    Args:
        key: The key to watch.
        after: The version that the caller already has, or None to accept any. It may also be a
            number that the key has not reached yet.
        timeout: How many seconds to wait. With None it waits for ever, whatever the store's
            `timeout`.
        store_name: The store to watch.

    Returns:
        The number of the key's newest version.

    Raises:
        NotFoundError: `after` is from before a delete or a restart, or the store has just
            restarted. It is a `KeyError`.
        DeadlineError: No such version came within `timeout`. It is a `TimeoutError`.

    Example:
        >>> await ts.put("policy", torch.ones(2), version=10)
        10
        >>> await ts.wait("policy")
        10
        >>> try:
        ...     await ts.wait("policy", after=10, timeout=0.01)
        ... except TimeoutError:
        ...     print("nothing new")
        nothing new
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
    """Keep one version of a key in the store while an `async with` block runs.

    Use it when several ranks, or several calls, must read the same version while a writer goes on
    putting: one process pins, and all pass the number as `version`. A single get needs no pin.

    The pin ends with the block, or when its process dies. It never blocks a writer, but the pinned
    version takes memory in addition to the newest `keep` versions.

    Args:
        key: The key to pin.
        version: The version to pin; by default the newest complete one.
        store_name: The store that holds the key.

    Yields:
        The number of the pinned version.

    Raises:
        NotFoundError: There is no such key or complete version. Call `wait` first if there may be
            none.

    Example:
        >>> await ts.put("policy", torch.zeros(2))
        1
        >>> async with ts.pin("policy") as version:
        ...     _ = await ts.put("policy", torch.ones(2))  # this would otherwise drop version 1
        ...     print(version, await ts.get("policy", version=version))
        1 tensor([0., 0.])
    """
    key = check_key(key)
    pinned = following.Pinned(store_name, key, check_version(version))
    try:
        with NamingErrors([key]):
            number = await bridge.run(pinned.acquire())
        yield number
    except (GeneratorExit, asyncio.CancelledError):  # the caller's loop may be closing: no await
        pinned.release_later()
        raise
    except BaseException:
        await bridge.run(pinned.release(), cancellable=False)
        raise
    await bridge.run(pinned.release(), cancellable=False)
