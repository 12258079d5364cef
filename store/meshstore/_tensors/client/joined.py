"""Follows another job's store, which this process joined with `connect`, through its restarts.

A restarted store is a new store with a new secret, and is called the *successor*. It is found the
way that the first one was: by its name on this host, or by the address file, which it writes again.
If `connect` was given the text of an address, there is no way to find it.

A store that merely does not answer is never taken to have stopped. On its own host, the proof is
that its file in this user's folder is no longer locked. On another host, the proof is that its
address file names another store.
"""

import asyncio
import contextlib
import os
from pathlib import Path

from msgspec.structs import replace

from meshstore_core import addresses
from meshstore_core.addresses import store_label
from meshstore_core.errors import InvalidValueError, UnavailableError
from meshstore_core.messages.records import Address, OwnChoices
from meshstore_core.workers import in_thread

POLL_SECONDS = 0.2  # thousands of clients may be watching one file on a shared disk


class Joined:
    """The store that one `connect` joined, and then each of its successors.

    Attributes:
        address: The latest store's address, under the name that this process gave it.
        is_foreign: Whether another job runs the store, so that it may restart at any time.
    """

    def __init__(self, address: Address, is_foreign: bool = True) -> None:
        self.is_foreign = is_foreign
        self._name: str | None = None  # to look for on this host
        self._file: Path | None = None
        self._in_file: Address | None = None
        self._read_due = 0.0
        self._missed_at: float | None = None
        self._passed_over: set[bytes] = set()  # the secrets of stores that cannot be successors
        self._take(address)

    @classmethod
    def by_name(cls, name: str, allow_pickle: bool = False) -> "Joined":
        """Find the store of this name that this user runs on this host."""
        running = addresses.running()
        if (address := _only_one(name, running)) is None:
            labels = sorted({store_label(other.name) for other in running})
            others = f", only {', '.join(labels)}" if labels else ""
            raise UnavailableError(
                f"{store_label(name)} is not running on this host{others}. Start it with "
                "`meshstore serve`, or pass the address of a store on another host."
            )
        joined = cls(replace(address, own=OwnChoices(allow_pickle)))
        joined._name = name
        return joined

    @classmethod
    def by_address(
        cls, given: str, name: str | None = None, allow_pickle: bool = False
    ) -> "Joined":
        """Take an address's text, or the path of a file with it. `name` renames the store here."""
        address, file = addresses.parse(given), addresses.file_named_by(given)
        joined = cls(replace(address, name=name or address.name, own=OwnChoices(allow_pickle)))
        if file is not None and joined._is_on_this_host and file == addresses.file_of(address):
            # The file that a store makes for itself has a new path at each start, so the successor
            # is found by name.
            joined._name = address.name
            joined._passed_over.update(running.secret for running in addresses.running())
        else:
            joined._file = file
        return joined

    @property
    def can_follow(self) -> bool:
        return self._name is not None or self._file is not None

    async def has_stopped(self) -> bool:
        """Whether the store is known to have stopped. False if that cannot be told."""
        if self._is_on_this_host:
            return not addresses.is_running(self.address)
        return await self._successor() is not None

    async def catch_up(self) -> bool:
        """Switch to the successor if the store has stopped. Return False if there is none yet.

        Raises:
            UnavailableError: No successor can be found, or none has appeared within the store's
                `timeout`. That time starts when the first call misses the store, so that queued
                calls do not each wait for it in turn.
        """
        if not await self.has_stopped():
            return True
        name, seconds = self.address.name, self.address.timeout
        if not self.can_follow:
            raise UnavailableError(
                f"{store_label(name)} has stopped. Once it runs again, call ts.connect with its "
                "new address."
            )
        if await self.move_on():
            return True
        now = asyncio.get_running_loop().time()
        self._missed_at = self._missed_at or now
        if now - self._missed_at >= seconds:
            where = f"in {self._file}" if self._file else "under its name on this host"
            raise UnavailableError(
                f"{store_label(name)} has stopped, and no other has appeared {where} for "
                f"{seconds:g} s. Start it again as it was started before, or ts.connect to another."
            )
        return False

    async def move_on(self) -> bool:
        """Switch to the store's successor, if there is one by now. Return whether there was."""
        if (successor := await self._successor()) is None:
            return False
        addresses.check_protocol(successor)
        self._take(replace(successor, name=self.address.name, own=self.address.own))
        return True

    def _take(self, address: Address) -> None:
        self.address = address
        self._passed_over.add(address.secret)
        self._is_on_this_host = addresses.is_running(address)
        self._missed_at = None

    async def _successor(self) -> Address | None:
        if self._name is not None:
            new = [
                running
                for running in addresses.running()
                if running.secret not in self._passed_over
            ]
            return _only_one(self._name, new)
        now = asyncio.get_running_loop().time()
        if self._file is not None and now >= self._read_due:
            self._read_due = now + POLL_SECONDS / 2
            self._in_file = await in_thread(_read, self._file)
        in_file = self._in_file
        return None if in_file is None or in_file.secret in self._passed_over else in_file


def _read(file: Path) -> Address | None:
    with contextlib.suppress(InvalidValueError):  # missing, or being copied
        return addresses.parse(os.fspath(file))
    return None


def _only_one(name: str, running: list[Address]) -> Address | None:
    matches = [address for address in running if address.name == name]
    if len(matches) > 1:
        files = ", ".join(str(addresses.file_of(match)) for match in matches)
        raise InvalidValueError(
            f"several stores could be {store_label(name)}; pass one's address: {files}"
        )
    return matches[0] if matches else None
