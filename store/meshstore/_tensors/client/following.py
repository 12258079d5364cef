"""Waits for new versions of a key, and pins versions so that they are kept.

A key's version numbers start again when it is deleted or its store restarts. So `wait(after=40)` on
a key that is at version 31 is ambiguous. The caller may be waiting for a step that is still to
come, or 40 may be from before a restart, in which case it would keep stale weights for a long time.
`wait` raises if there is evidence of the second case, and otherwise logs what it waits for.
It also raises if the store restarts under it, since what it waits for may depend on a put that the
old store took with it.

A `Follower` avoids the question by using a `Watcher`, which compares `Mark`s instead of numbers. No
two versions have the same `Mark`.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import time
from typing import NamedTuple

from meshstore._arguments import check_store_name
from meshstore_core.addresses import store_label
from meshstore_core.caches import BoundedCache
from meshstore_core.errors import DeadlineError, NotFoundError, StoreError, UnavailableError
from meshstore_core.messages.records import Address
from meshstore_core.messages.to_controller import Follow, Pin, Unfollow, Unpin, Wait, Waited
from meshstore_core.schema import label

from . import bridge, stores
from .connection import Connection, RestartError, new_ticket
from .stores import connection_to

logger = logging.getLogger("meshstore")

PARK_SECONDS = 10.0  # the longest single request; asking again checks the controller
REPLY_SECONDS = 1.0  # allowed beyond a wait's timeout, before the store counts as unreachable
RETRY_SECONDS = 0.2
LOG_SECONDS = 60.0  # between the reports of a long wait, whose first comes after `PARK_SECONDS`
QUIET_SECONDS = 10.0  # before a `Watcher` says that it has no first version, or that one is stuck
MAX_REMEMBERED = 4096

# The version numbers that this process was given, by store name, key and version, so that they
# outlast a restart. The value turns False once a wait has reported the number as stale.
_seen_versions = BoundedCache[tuple[str, str, int], bool](MAX_REMEMBERED)
# The secret of the store in which each key was last seen, by store name and key.
_last_store = BoundedCache[tuple[str, str], bytes](MAX_REMEMBERED)
_pins: dict["Pinned", tuple[Address, str, int]] = {}  # each one's store, key and version


async def wait(store_name: str, key: str, after: int | None, timeout: float | None) -> int:
    """Return the key's newest version as soon as that is above `after`."""
    name = check_store_name(store_name)
    deadline = float("inf") if timeout is None else asyncio.get_running_loop().time() + timeout
    # The restart may also have come between this process's last call and this one.
    secret = stores.last_secret(name) if stores.is_foreign(name) else None
    while True:
        # Another job's store may be restarting, and that can take longer than the caller has.
        is_bounded = timeout is not None and stores.is_foreign(name)
        try:
            async with asyncio.timeout_at(
                deadline + REPLY_SECONDS if is_bounded else None
            ) as limit:
                connection = await connection_to(name)
        except TimeoutError:
            if not limit.expired():
                raise
            raise DeadlineError(
                f"{store_label(store_name)} was unreachable for {timeout:g} s"
            ) from None
        secret = secret or connection.address.secret
        if secret != connection.address.secret:
            _note(connection, key, -1 if after is None else after, False)  # it is raised only once
            raise NotFoundError(
                f"{label(key)}: {store_label(store_name)} has restarted, and lost all its keys. "
                "Put again whatever this key's writer needs. Then wait again, with after=None if "
                "its versions start afresh."
            )
        with contextlib.suppress(RestartError):
            return await _wait(connection, key, after, timeout, deadline)


async def _wait(
    connection: Connection, key: str, after: int | None, timeout: float | None, deadline: float
) -> int:
    loop = asyncio.get_running_loop()
    last = -1 if after is None else after
    request = Wait(key, after, connection.generations.get((key, last)), 0.0, unless_below=True)
    above = "" if after is None else f" above {after}"
    state = "ts.stat shows who is missing."
    started = loop.time()
    log_time = started + PARK_SECONDS / 2  # so, when the first whole request has timed out
    try:
        while True:
            request.seconds = max(0.0, min(PARK_SECONDS, deadline - loop.time()))
            # The controller's answer normally comes first; this bounds a wait on a frozen one.
            async with asyncio.timeout_at(None if timeout is None else deadline + REPLY_SECONDS):
                waited = await connection.call(request, patience=request.seconds)
            request.generation = waited.generation
            if waited.newest is not None and waited.newest > last:
                return _remember(connection, key, waited.generation, waited.newest)
            if request.unless_below and waited.is_below:
                _check_not_stale(connection, key, last, waited)
            request.unless_below = False
            state, now = _describe(waited, last), loop.time()
            if now >= deadline:
                raise TimeoutError
            if now >= log_time:
                log_time = now + LOG_SECONDS
                text = "%s: waiting for a version%s since %.0f s ago. %s"
                logger.warning(text, label(key), above, now - started, state)
    except NotFoundError:  # raised once; the caller may then wait in the new generation
        connection.generations.pop((key, last), None)
        _note(connection, key, last, False)
        raise
    except DeadlineError:
        raise
    except TimeoutError:
        raise DeadlineError(
            f"{label(key)} got no version{above} in {timeout:g} s. {state}"
        ) from None


def note_versions(connection: Connection, key: str, versions: list[int]) -> None:
    """Record version numbers that the caller is given, as it may wait on one of them."""
    for version in versions[-MAX_REMEMBERED // 16 :]:
        _note(connection, key, version, True)


def check_pins(connection: Connection, keys: list[str], version: int) -> None:
    """Refuse to read a version that was pinned in an earlier store of this name.

    The new store may have given the same number to other weights.
    """
    now = connection.address
    for store, key, number in _pins.values():
        is_meant = number == version and any(f"{other}/".startswith(f"{key}/") for other in keys)
        if is_meant and store.name == now.name and store.secret != now.secret:
            raise NotFoundError(
                f"{label(key)}: version {version} was pinned in a store that has stopped since. "
                "Exit that ts.pin block, and pin the key again."
            )


def _check_not_stale(connection: Connection, key: str, after: int, waited: Waited) -> None:
    """Raise if `after`, which the key has not reached, is from before a delete or a restart."""
    name, secret = connection.address.name, connection.address.secret
    is_stale = _seen_versions.get((name, key, after))
    if is_stale is None:  # the number came from another process, or is a step still to come
        outlived_store = stores.is_foreign(name) and stores.has_restarted(name)
        is_stale = waited.was_deleted_at or (
            outlived_store and after > 0 and _last_store.get((name, key)) != secret
        )
    if is_stale:
        raise NotFoundError(
            f"{label(key)} was deleted or its store restarted, so its versions start afresh and "
            f"after={after} refers to an old one. Wait again with after=None."
        )


def _describe(waited: Waited, after: int) -> str:
    """Say where a key stands, for a wait that it has not satisfied."""
    state = "It has no version" if waited.newest is None else f"It is at version {waited.newest}"
    if waited.is_below and (waited.newest is not None or waited.reached >= after):
        state += (
            f", below after={after}. If that number is from before the key was deleted or the "
            "store restarted, wait with after=None"
        )
    return f"{state}. {waited.obstacle or 'No rank has put a newer one.'}"


class Mark(NamedTuple):
    """Identifies a version uniquely, even across a delete of its key or a restart of its store."""

    store: bytes  # a one-way hash, so that it can be sent where the secret must not
    generation: int
    version: int

    def to_text(self) -> str:
        return f"{self.store.hex()}-{self.generation}-{self.version}"


def _store_mark(secret: bytes) -> bytes:
    return hashlib.blake2b(secret, digest_size=8, person=b"mark").digest()


class Pinned:
    """A pin, which keeps a version in the store until it is released or this process dies."""

    mark: Mark  # once it is acquired

    def __init__(self, store_name: str, key: str, version: int | None) -> None:
        self._store_name = store_name
        self._request = Pin(new_ticket(), key, version)
        self._connection: Connection | None = None
        self._owner = os.getpid()  # a forked child may leave the block too

    async def acquire(self) -> int:
        """Pin the version, or the newest one, and return its number."""
        return await stores.on_store(self._store_name, self._pin)

    async def _pin(self, connection: Connection) -> int:
        self._connection = connection
        connection.open_tickets.add(self._request.ticket)
        generation, version = await connection.call(self._request)
        _pins[self] = connection.address, self._request.key, version
        self.mark = Mark(_store_mark(connection.address.secret), generation, version)
        return _remember(connection, self._request.key, generation, version)

    async def release(self) -> None:
        if (connection := self._connection) is not None and os.getpid() == self._owner:
            self._connection = None
            _pins.pop(self, None)
            connection.open_tickets.discard(self._request.ticket)
            await connection.notify(Unpin(self._request.ticket), seconds=2.0)

    def release_now(self) -> None:
        """Release the pin from synchronous code, and wait for that."""
        bridge.block(bridge.run(self.release(), cancellable=False))

    def release_later(self) -> None:
        """Release the pin in the background, from any thread."""
        bridge.post(lambda: bridge.spawn(self.release()))


async def pin(store_name: str, key: str, version: int | None) -> Pinned:
    """Pin a version, or the newest one. The caller must release the result."""
    pinned = Pinned(store_name, key, version)
    try:
        await pinned.acquire()
    except BaseException:
        pinned.release_later()
        raise
    return pinned


class Whereabouts:
    """Tells the store which version of a key a follower holds, for `meshstore stat` to show.

    Any thread may call it. It works in the background, so it never delays or fails an update.
    """

    def __init__(self, store_name: str, key: str) -> None:
        self._store_name = store_name
        self._key = key
        self._ticket = new_ticket()
        self._state: tuple[Mark | None, float] | None = None  # the version, and since when
        self._connection: Connection | None = None
        self._owner = os.getpid()

    def report(self, mark: Mark | None) -> None:
        """Say that the follower holds this version, or none. A repeat reaches only a new store."""
        if self._state is None or self._state[0] != mark:
            self._state = mark, time.monotonic()
        self._owner = os.getpid()
        bridge.post(lambda: bridge.spawn(self._send()))

    def withdraw(self) -> None:
        """Say that the follower is gone."""
        had_reported, self._state = self._state is not None, None
        if had_reported and os.getpid() == self._owner:  # a forked child may drop its copy
            bridge.post(self._unfollow)

    async def _send(self) -> None:
        connection = self._connection = await connection_to(self._store_name)
        if (state := self._state) is None:
            return
        mark, since = state
        version = None
        if mark is not None:
            is_from_this_store = mark.store == _store_mark(connection.address.secret)
            version = mark.generation if is_from_this_store else 0, mark.version
        request = Follow(self._ticket, self._key, version)
        if connection.followers.get(self._ticket) != (request, since):
            connection.tell_follower(request, since)

    def _unfollow(self) -> None:
        if self._connection is not None:
            self._connection.followers.pop(self._ticket, None)
            self._connection.tell(Unfollow(self._ticket))


class Watcher:
    """Finds a key's versions one after another, through deletes and restarts of its store."""

    def __init__(self, store_name: str, key: str) -> None:
        self._store_name = check_store_name(store_name)
        self._key = key
        self._is_away = False
        self._complaint = ""  # why no version has come, as far as that is out of the ordinary
        self._log_time = 0.0  # when to log it, if it still holds

    async def pin_next(self, seen: Mark | None, seconds: float) -> Pinned | None:
        """Pin the newest version as soon as it is not `seen`. Return None after `seconds`.

        Raises:
            UnavailableError, DeadlineError: The store is gone, and no successor can be found.
        """
        name, loop = self._store_name, asyncio.get_running_loop()
        if not stores.was_found(name):
            await connection_to(name)
        deadline = loop.time() + seconds
        while True:
            try:
                async with asyncio.timeout_at(max(deadline, loop.time()) + REPLY_SECONDS):
                    pinned = await self._pin_next(seen, max(0.0, deadline - loop.time()))
                self._is_away = False
                return pinned
            except NotFoundError:  # the key was deleted, so any version is new
                seen = None
            except (UnavailableError, TimeoutError) as error:
                if isinstance(error, StoreError) and not stores.may_return(name):
                    raise
                if not self._is_away:
                    self._is_away = True
                    logger.warning("%s: %s does not answer", label(self._key), store_label(name))
                if loop.time() >= deadline:
                    return None
                await asyncio.sleep(min(RETRY_SECONDS, deadline - loop.time()))

    async def has(self, mark: Mark) -> bool:
        """Whether a version is still in the store. If not, that explains why its read failed."""
        try:
            async with asyncio.timeout(PARK_SECONDS):
                pinned = await pin(self._store_name, self._key, mark.version)
        except (StoreError, TimeoutError):
            return False
        await pinned.release()
        return pinned.mark == mark

    async def _pin_next(self, seen: Mark | None, seconds: float) -> Pinned | None:
        connection = await connection_to(self._store_name)
        request = Wait(self._key, None, None, seconds)
        if seen is not None and seen.store == _store_mark(connection.address.secret):
            request.after, request.generation = seen.version, seen.generation
        waited = await connection.call(request, patience=seconds)
        if waited.newest is None or waited.newest == request.after:
            self._explain(waited)
            return None
        self._complaint = ""
        return await pin(self._store_name, self._key, None)

    def _explain(self, waited: Waited) -> None:
        """Log a wait that lasts, unless the trainer has just not begun its next put."""
        complaint = ""
        if waited.obstacle:
            complaint = f"still waiting for the next version. {waited.obstacle}"
        elif waited.newest is None:
            complaint = (
                "still waiting for a first version. If the trainer has begun, check the "
                "key's name with `meshstore ls` or ts.keys()."
            )
        now = time.monotonic()
        if complaint != self._complaint:
            self._complaint, self._log_time = complaint, now + QUIET_SECONDS
        if complaint and now >= self._log_time:
            self._log_time = now + LOG_SECONDS
            logger.warning("%s: %s", label(self._key), complaint)


def _remember(connection: Connection, key: str, generation: int | None, version: int) -> int:
    if generation is not None:
        connection.generations[key, version] = generation
        if len(connection.generations) > MAX_REMEMBERED:
            del connection.generations[next(iter(connection.generations))]
    _note(connection, key, version, True)
    return version


def _note(connection: Connection, key: str, version: int, has_had: bool) -> None:
    name = connection.address.name
    _seen_versions.put((name, key, version), has_had, 1)
    _last_store.put((name, key), connection.address.secret, 1)
