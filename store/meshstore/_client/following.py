"""Waiting for versions, and pinning them."""

import asyncio
import os

from meshstore_core.errors import DeadlineError, NotFoundError
from meshstore_core.messages.to_controller import Pin, Unpin, Wait
from meshstore_core.schema import label

from . import bridge
from .connection import Connection, new_ticket
from .stores import connection_to

PARK_SECONDS = 10.0  # a longer wait asks again, which also shows that the controller lives
MAX_REMEMBERED = 4096


async def wait(store_name: str, key: str, after: int | None, timeout: float | None) -> int:
    connection, loop = await connection_to(store_name), asyncio.get_running_loop()
    deadline = float("inf") if timeout is None else loop.time() + timeout
    seen = (key, -1 if after is None else after)
    request = Wait(key, after, connection.lives.get(seen), 0.0)
    try:
        while True:
            request.seconds = max(0.0, min(PARK_SECONDS, deadline - loop.time()))
            # The controller's answer normally comes first; this bounds a wait on a frozen one.
            async with asyncio.timeout_at(None if timeout is None else deadline + 1):
                request.life, version = await connection.call(request, patience=request.seconds)
            if version is not None:
                return _remember(connection, key, request.life, version)
            if loop.time() >= deadline:
                raise TimeoutError
    except NotFoundError:
        connection.lives.pop(seen, None)  # told once; the caller may go on in the new life
        raise
    except DeadlineError:
        raise
    except TimeoutError:
        above = "" if after is None else f" above {after}"
        raise DeadlineError(
            f"{label(key)} got no version{above} in {timeout:g} s; ts.stat shows who is missing"
        ) from None


class Pinned:
    """Keeps a version from `async with` to its end, or until the process dies."""

    def __init__(self, store_name: str, key: str, version: int | None) -> None:
        self._store_name = store_name
        self._request = Pin(new_ticket(), key, version)
        self._connection: Connection | None = None
        self._owner = os.getpid()  # a forked child may leave the block too

    async def acquire(self) -> int:
        self._connection = connection = await connection_to(self._store_name)
        connection.open_tickets.add(self._request.ticket)
        life, version = await connection.call(self._request)
        return _remember(connection, self._request.key, life, version)

    async def release(self) -> None:
        if (connection := self._connection) is not None and os.getpid() == self._owner:
            self._connection = None
            connection.open_tickets.discard(self._request.ticket)
            await connection.notify(Unpin(self._request.ticket), seconds=2.0)

    def release_later(self) -> None:
        bridge.post(lambda: bridge.spawn(self.release()))


def _remember(connection: Connection, key: str, life: int | None, version: int) -> int:
    if life is not None:
        connection.lives[key, version] = life
        if len(connection.lives) > MAX_REMEMBERED:
            del connection.lives[next(iter(connection.lives))]
    return version
