"""This process's session with one store's controller.

A `Link` is one socket. A `Connection` outlives its links: when one breaks, it opens another,
resumes its session, and sends the request again. That is safe, because the controller answers a
repeated ticket as it did the first time. If the controller has forgotten the session meanwhile, a
commit or a delete is not repeated, and raises an error which says that its outcome is unknown.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from meshstore_core import host
from meshstore_core.addresses import store_label
from meshstore_core.caches import BoundedCache
from meshstore_core.errors import DeadlineError, StoreError, UnavailableError
from meshstore_core.messages.records import Address, Settings, VolumeInfo
from meshstore_core.messages.requests import Reply, Request
from meshstore_core.messages.to_controller import (
    Attach,
    Commit,
    Delete,
    Follow,
    Hello,
    ListVolumes,
    Schemas,
)
from meshstore_core.net.link import BrokenLinkError, Link
from meshstore_core.schema import Schema

from . import bridge
from .shortcut import Shortcut

RETRY_SECONDS = 0.05
CACHED_SCHEMA_BYTES = 32 << 20
SHORTCUT_SECONDS = 1.0  # between attempts to open a shortcut
VOLUMES_SECONDS = 2.0  # how old the list of volumes may be when a put or a get starts

_UNKNOWN = (
    "the outcome is unknown: the change may or may not have happened. Check with ts.stat once the "
    "store answers"
)

# A ticket identifies one put, get, pin or delete to the controller, within this process's session.
new_ticket = itertools.count(1).__next__


class RestartError(UnavailableError):
    """The store has stopped, and the call may be retried in its successor."""


class Connection:
    """The session with a controller. Await its methods on the client's loop only.

    Args:
        address: The store's address.
        is_current: Returns False once the store at an address is known to have stopped.
        is_followed: Whether this process can find the store's successor, if it restarts.
    """

    def __init__(
        self, address: Address, is_current: Callable[[Address], Awaitable[bool]], is_followed: bool
    ) -> None:
        self.address = address
        self.settings = Settings()
        self.volumes: dict[int, VolumeInfo] = {}  # by id, in the order of their ranks
        self.on_close: list[Callable[[], None]] = []
        self.sent_schemas: set[bytes] = set()
        self.jobs: set[str] = set()  # the jobs for which this process has put
        self.open_tickets: set[int] = set()  # of pins and puts, which a new controller must keep
        # By ticket: what each follower holds, and since when. It is told again on each new link.
        self.followers: dict[int, tuple[Follow, float]] = {}
        # For each key and version that a wait or a pin returned, the key's generation at the time.
        # With it, `wait(after=...)` notices a delete that came between two waits.
        self.generations: dict[tuple[str, int], int] = {}
        self.shortcut: Shortcut | None = None
        self._shortcut_due = 0.0
        # For each commit that the shortcut left unanswered, `_sessions_lost` when it was sent.
        self._in_doubt: dict[int, int] = {}
        self._is_current = is_current
        self._session = os.urandom(8).hex()
        self._sessions_lost = 0
        self._link: Link | None = None
        self._linking = asyncio.Lock()
        self._closed = False
        self._is_followed = is_followed
        self._has_stopped = False
        self._volumes_due = 0.0
        self._notices: list[Request[None]] = []
        self._answered: list[int] = []  # tickets whose replies the controller may now forget
        self._schemas = BoundedCache[bytes, Schema](CACHED_SCHEMA_BYTES)

    @property
    def is_linked(self) -> bool:
        return self._link is not None and not self._link.closed

    async def call(self, request: Request[Reply], patience: float = 0.0) -> Reply:
        """Send a request and return its reply. If the link breaks, reconnect and send it again.

        `patience` is the seconds that the reply may take beyond the store's timeout.
        """
        link, deadline = await self.link(), None
        if isinstance(request, Commit | Delete):
            request.answered, self._answered = self._answered, []
        sessions_lost = self._sessions_lost
        if isinstance(request, Commit):
            sessions_lost = self._in_doubt.pop(request.ticket, sessions_lost)
        try:
            while True:
                if self._sessions_lost > sessions_lost and isinstance(request, Commit | Delete):
                    raise UnavailableError(
                        f"the connection to {store_label(self.address.name)} broke before it "
                        f"answered, so {_UNKNOWN}"
                    )
                try:
                    reply = await link.call(request, patience=patience)
                    break
                except BrokenLinkError:
                    deadline = deadline or self.deadline()
                    link = await self.link(deadline)
        except DeadlineError as error:
            if isinstance(request, Commit | Delete):  # it was sent, and may yet be carried out
                raise DeadlineError(f"{error}, so {_UNKNOWN}") from None
            raise
        if isinstance(request, Commit | Delete):
            self._answered.append(request.ticket)
        return reply

    def commit_by_shortcut(self, commit: Commit) -> list[int] | None:
        """Try to commit from the calling thread. After None, `call` it with the same ticket."""
        sessions_lost, shortcut = self._sessions_lost, self.shortcut
        if shortcut is None:
            return None
        versions = shortcut.ask(commit)
        if versions is None:
            self._in_doubt[commit.ticket] = sessions_lost
        return versions

    def settle_doubt(self, ticket: int, error: BaseException) -> None:
        """Have a put's error say so if the shortcut may have carried the put out after all."""
        if self._in_doubt.pop(ticket, None) is not None and isinstance(error, StoreError):
            error.args = (f"{error}. As the put had been sent, {_UNKNOWN}",)

    def want_shortcut(self) -> None:
        """Open a shortcut in the background, unless there is one or the controller is far away."""
        if self.shortcut is not None and not self.shortcut.is_closed:
            return
        now = asyncio.get_running_loop().time()
        if now > self._shortcut_due and self.address.controller.domain == host.domain():
            self._shortcut_due = now + SHORTCUT_SECONDS
            bridge.spawn(self._open_shortcut())

    def tell(self, notice: Request[Any]) -> None:
        """Send a notice without waiting for a reply. It is dropped if the link is down.

        Use it only to release something that the controller also releases when the link closes.
        """
        if self._link is not None:
            self._link.tell(notice)

    def tell_follower(self, request: Follow, since: float) -> None:
        """Tell the controller which version a follower has held since a `time.monotonic`."""
        self.followers[request.ticket] = request, since
        self.tell(replace(request, seconds=time.monotonic() - since))

    async def notify(self, notice: Request[None], seconds: float) -> None:
        """Send a notice that must arrive, and wait at most `seconds` for that.

        Until the controller has it, it is sent again on every new link, ahead of any other request.
        """
        self._notices.append(notice)
        with contextlib.suppress(TimeoutError, UnavailableError):
            if self._link is not None and self.is_linked:
                await asyncio.wait_for(self._deliver(self._link, notice), seconds)
            else:
                await asyncio.wait_for(self.link(), seconds)

    async def link(self, deadline: float | None = None) -> Link:
        """Return an open link. Reconnect if needed, until `deadline` or the store's timeout."""
        if self._link is not None and not self._link.closed and deadline is None:
            return self._link
        deadline = deadline or self.deadline()
        failure = "it does not answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline), self._linking:
                while self._link is None or self._link.closed:
                    try:
                        await self._open()
                    except BrokenLinkError as error:
                        failure = str(error)
                        if not await self._is_current(self.address):
                            self.close(has_stopped=True)
                        else:
                            await asyncio.sleep(RETRY_SECONDS)
                if asyncio.get_running_loop().time() < deadline:
                    return self._link
        raise DeadlineError(
            f"{store_label(self.address.name)} was unreachable for {self.address.timeout:g} s: "
            f"{failure}"
        )

    def deadline(self) -> float:
        """Return the loop's time at which an operation that starts now times out."""
        return asyncio.get_running_loop().time() + self.address.timeout

    async def refresh_volumes(self) -> None:
        """Update `volumes`. The controller sends the list only if the sum of the ids differs."""
        if (listing := await self.call(ListVolumes(sum(self.volumes)))) is not None:
            self.volumes = {volume.id: volume for volume in listing}

    async def freshen_volumes(self) -> None:
        """Update `volumes` if the list is old.

        Workers may join at any time, and a writer should start to use a new volume on its host.
        """
        now = asyncio.get_running_loop().time()
        if now > self._volumes_due:
            self._volumes_due = now + VOLUMES_SECONDS
            await self.refresh_volumes()

    async def schemas(self, digests: set[bytes]) -> dict[bytes, Schema]:
        """Return the schemas that have these hashes, fetching those that are not cached."""
        known = {digest: schema for digest in digests if (schema := self._schemas.get(digest))}
        if missing := list(digests - known.keys()):
            for schema in map(Schema.decode, await self.call(Schemas(missing))):
                known[schema.digest] = self._schemas.put(schema.digest, schema, schema.footprint)
        return known

    def close(self, has_stopped: bool = False) -> None:
        """End the session. `has_stopped` means that the store itself has ended."""
        self._has_stopped |= has_stopped and not self._closed
        self._closed = True
        if self._link is not None:
            self._link.close()
        while self.on_close:
            self.on_close.pop()()

    async def _open(self) -> None:
        address = self.address
        if self._has_stopped and self._is_followed:
            raise RestartError(
                f"{store_label(address.name)} stopped during this call. Later calls go to its "
                "successor, which starts empty."
            )
        if self._closed:
            raise UnavailableError(
                f"{store_label(address.name)} has been shut down. Start it again as it was started "
                "before. If this process had joined it with ts.connect, then call ts.connect "
                "again."
            )
        peer = f"the controller of {store_label(address.name)}"
        link = await Link.open(peer, address.controller, address.secret, address.timeout)
        try:
            welcome = await link.call(Hello(self._session, f"{socket.gethostname()}:{os.getpid()}"))
            self._sessions_lost += not welcome.resumed
            for notice in list(self._notices):
                await self._deliver(link, notice)
        except BaseException:
            link.close()
            raise
        self.settings = welcome.settings
        self.volumes = {volume.id: volume for volume in welcome.volumes}
        self._link = link
        link.on_close.append(self._return_if_needed)
        for follower in self.followers.values():
            self.tell_follower(*follower)

    async def _open_shortcut(self) -> None:
        address, main = self.address, self._link
        link = await Link.open("a shortcut", address.controller, address.secret, address.timeout)
        try:
            await link.call(Attach(self._session))
            if main is None or main.closed or link.closed:
                return
            descriptor = link.transport.get_extra_info("socket").fileno()
            shortcut = Shortcut(socket.socket(fileno=os.dup(descriptor)))
        finally:
            link.close()
        main.on_close.append(shortcut.close)
        await asyncio.sleep(0)  # by then the loop has stopped reading from the socket
        self.shortcut = shortcut

    def _return_if_needed(self) -> None:
        """Reconnect at once if a pin or a put is open, or a follower is to stay in view.

        A restarted controller ends the sessions of clients that do not come back soon.
        """
        if (self.open_tickets or self.followers) and not self._closed:
            bridge.spawn(self.link())

    async def _deliver(self, link: Link, notice: Request[None]) -> None:
        await link.call(notice)
        self._notices = [other for other in self._notices if other is not notice]
