"""Answers the controller's requests.

A request that changes the catalog goes through the journal. After each one, `act` carries out the
effects: it tells volumes what to free, and wakes the clients that wait for a key. All this runs on
one event loop, and a change never awaits, so there are no locks.
"""

import asyncio
import logging
import os
from collections.abc import Callable

from msgspec import Raw, msgpack

from meshstore_core import host
from meshstore_core.errors import InvalidValueError, UnavailableError
from meshstore_core.messages.records import Address, Endpoint, Settings, VolumeInfo
from meshstore_core.messages.to_controller import (
    Abort,
    Attach,
    Begin,
    Commit,
    ControllerRequest,
    Delete,
    Done,
    EndJob,
    Exists,
    Follow,
    GetStatus,
    GetUsage,
    Hello,
    Join,
    Keys,
    ListHolders,
    Listing,
    ListVolumes,
    Lookup,
    MakeRoom,
    Peek,
    Pin,
    ReserveRanks,
    Schemas,
    Status,
    Unfollow,
    Unpin,
    UnusedVersion,
    Wait,
    Welcome,
)
from meshstore_core.net.frames import MalformedError
from meshstore_core.net.server import Server

from ..catalog.state import Close, Event
from ..catalog.versions import Version, no_such_key
from .holders import Holders
from .journal import Journal
from .monitor import VolumeMonitor
from .repair import repair_forever
from .waiters import Waiters

logger = logging.getLogger(__name__)

# After a restart, clients have this long to reconnect before their sessions are closed.
RETURN_SECONDS = 15.0
LAST_REPLY_SECONDS = 0.05

_SESSION_REQUESTS = (Begin, Commit, Abort, Delete, Pin, Unpin, EndJob, Follow)


class ControllerService:
    """The state that all the controller's connections share."""

    def __init__(self, address: Address, settings: Settings, journal: list[str]) -> None:
        self.settings = settings
        self.is_open_to_hosts = address.controller.tcp is not None
        self.journal = Journal(journal)
        self.catalog = self.journal.state.catalog
        self.waiters = Waiters(self.journal)
        self.holders = Holders(self.catalog)
        self.monitor = VolumeMonitor(address, self.catalog.extent_table, self.apply)
        self.server = Server(ControllerRequest, lambda: _ControllerHandler(self), address.secret)
        self.clients: dict[str, _ControllerHandler] = {}  # by session
        self.observe: Callable[[str, float], None] | None = None

    async def start(self, unix: str) -> Endpoint:
        endpoint = await self.server.listen(unix)
        self.monitor.start()
        if self.settings.replicas > 1:
            extent_table, replicas = self.catalog.extent_table, self.settings.replicas
            self._repair = asyncio.create_task(
                repair_forever(self.monitor, extent_table, replicas, self.apply)
            )
        asyncio.get_running_loop().call_later(RETURN_SECONDS, self._close_absent_sessions)
        return endpoint

    def serve_metrics(self, ip: str, port: int, restarts: int) -> None:
        from .metrics import Metrics  # needs the optional prometheus_client

        metrics = Metrics(
            self.catalog, self.monitor, self.holders, restarts, self.settings.metrics_name_keys
        )
        metrics.serve(ip, port)
        self.observe = metrics.observe

    def apply(self, event: Event, session: str = "") -> None:
        """Apply an event that the controller raised itself, and carry out its effects."""
        if not self.journal.has_failed:
            try:
                self.journal.apply(session, event)
            except Exception:
                logger.exception("the controller could not apply %r", event)
                raise
            finally:
                self.act()

    def act(self) -> None:
        """Carry out the effects of the last changes, or exit if one of them failed halfway."""
        if self.journal.has_failed:
            # The state in memory is half changed, so exit. The successor starts from the journal
            # and audits the volumes. The delay lets the caller get its error, or it would send the
            # same request to the successor.
            asyncio.get_running_loop().call_later(LAST_REPLY_SECONDS, os._exit, 1)
            return
        self.monitor.free(self.catalog.extent_table.take_freed())
        changed = self.catalog.take_changed()
        self.waiters.wake(changed)
        self.holders.notice(changed)

    async def after_frees(self) -> None:
        """Return once the volumes have carried out every free that was sent so far."""
        await self.monitor.usage()

    async def join(self, volume: VolumeInfo, replaces: int | None) -> None:
        """Add a volume unless it is known already, and give up the one that it replaces."""
        is_remote = volume.endpoint.domain != host.domain()
        if is_remote and self.settings.is_standing and not self.is_open_to_hosts:
            raise InvalidValueError("a store without --bind takes no volume from another host")
        if replaces is not None:
            self.monitor.lose(replaces)
        if volume.id not in self.catalog.extent_table.volumes:
            link = await self.monitor.dial(volume)
            if volume.id in self.catalog.extent_table.volumes:  # a repeated request came first
                return link.close()
            self.apply(Join(volume))
            self.monitor.watch(volume, link)

    def _close_absent_sessions(self) -> None:
        for session in self.journal.state.sessions.keys() - self.clients.keys():
            self.apply(Close(), session)


class _ControllerHandler:
    """Serves one connection. See `Handler` in `meshstore_core/net/server.py`."""

    def __init__(self, service: ControllerService) -> None:
        self._service = service
        self._catalog = service.catalog
        self._sessions = service.journal.state.sessions
        self._name = ""  # of its session
        self._process = ""
        # The session's own connection. That is another one if this is only a shortcut.
        self._main = self
        self._newest_change = 0  # the highest ticket of the commits and deletes that came this way

    def receive(self, request: ControllerRequest, size: int) -> list[memoryview]:
        # Without a session these requests would fail inside the state, which makes the controller
        # exit.
        if size or (not self._name and isinstance(request, _SESSION_REQUESTS)):
            raise MalformedError
        return []

    def handle(self, request: ControllerRequest, encoded: memoryview) -> object:
        if self._service.journal.has_failed:
            # Never answer. This process is about to exit, and the client will ask its successor.
            return asyncio.Event().wait()
        if self._name and self._service.clients.get(self._name) is not self._main:
            raise UnavailableError("this client has reconnected, so its old connection is not used")
        try:
            return self._answer(request, encoded)
        finally:
            self._service.act()

    def close(self) -> None:
        if self._service.clients.get(self._name) is self:
            del self._service.clients[self._name]
            self._service.holders.close(self._name)
            self._service.apply(Close(), self._name)

    def _answer(self, request: ControllerRequest, encoded: memoryview) -> object:
        service, catalog = self._service, self._catalog
        match request:
            case Commit():
                self._admit(request)
                versions = service.journal.apply(self._name, request, encoded)
                if service.settings.replicas > 1:
                    self._notice_missing_copies(request)
                if service.observe:
                    service.observe("put", request.seconds)
                return versions
            case Peek(keys, number):
                candidates = [catalog.candidates(key, number) for key in keys]
                return self._manifests(candidates) if _are_inline(candidates) else None
            case Delete(ticket):
                self._newest_change = max(self._newest_change, ticket)
                return service.journal.apply(self._name, request, encoded)
            case Begin() | Abort() | EndJob():
                return service.journal.apply(self._name, request, encoded)
            case Pin(ticket):
                pinned = service.journal.apply(self._name, request, encoded)
                self._note_pin(ticket)
                return pinned
            case Unpin(ticket):
                service.journal.apply(self._name, request, encoded)
                service.holders.remove(self._name, ticket)
            case Follow():
                service.holders.follow(self._name, self._process, request)
            case Unfollow(ticket):
                service.holders.remove(self._name, ticket)
            case ListHolders(key):
                return service.holders.stats(key)
            case MakeRoom():
                service.journal.apply(self._name, request, encoded)
                return service.after_frees()
            case Lookup():
                candidates = self._sessions[self._name].read(request)
                manifests = self._manifests(candidates)
                if request.is_done_if_inline and _are_inline(candidates):
                    self._sessions[self._name].end_read(request.ticket)
                return manifests
            case Done(ticket, seconds):
                if service.observe and seconds is not None:
                    service.observe("get", seconds)
                self._sessions[self._name].end_read(ticket)
            case Wait():
                return service.waiters.wait(request)
            case Schemas(digests):
                return [catalog.schemas[digest].encoded for digest in digests]
            case Exists(key):
                return catalog.exists(key)
            case UnusedVersion(key):
                return catalog.unused_version(key)
            case Keys(prefix, pattern):
                return catalog.names(prefix, pattern)
            case Listing(prefix, pattern):
                return [catalog.keys[name].row() for name in catalog.names(prefix, pattern, True)]
            case GetStatus():
                return self._status(request)
            case GetUsage():
                return service.monitor.usage()
            case ListVolumes(known):
                # Volume ids are random, so their sum identifies the set of volumes.
                in_use = sum(catalog.extent_table.volumes) - sum(service.monitor.down)
                return None if known == in_use else service.monitor.up()
            case Hello():
                return self._welcome(request)
            case Attach(session):
                if self._name or session not in service.clients:
                    raise UnavailableError("a shortcut needs a session that is open")
                self._name, self._main = session, service.clients[session]
            case ReserveRanks():
                return service.settings, service.journal.apply("", request, encoded)
            case Join(volume, replaces):
                return service.join(volume, replaces)
        return None

    def _admit(self, commit: Commit) -> None:
        """Raise if a commit must be turned away, for a reason that the journal could not replay."""
        if self._main is self:
            self._newest_change = max(self._newest_change, commit.ticket)
        elif commit.ticket <= self._main._newest_change:
            # Its client may have given up on the shortcut, and made this put or a later change.
            raise UnavailableError("the session's own connection has overtaken its shortcut")
        if not self._sessions[self._name].has_answered(commit.ticket):
            self._catalog.extent_table.check_room(commit.stored)

    def _manifests(self, candidates: list[list[Version]]) -> list[list[Raw]]:
        revision = self._catalog.extent_table.revision
        return [
            [Raw(version.manifest(revision)) for version in versions] for versions in candidates
        ]

    def _welcome(self, request: Hello) -> Welcome:
        service, self._name = self._service, request.session
        is_known = self._name in self._sessions
        if not is_known:
            service.journal.apply(self._name, request)
        service.clients[self._name] = self
        self._process = request.process
        service.holders.close(self._name)  # the client repeats what it still follows
        for ticket in self._sessions[self._name].pins:
            self._note_pin(ticket)
        return Welcome(is_known, service.settings, service.monitor.up())

    def _note_pin(self, ticket: int) -> None:
        self._service.holders.pin(
            self._name, self._process, ticket, self._sessions[self._name].pins[ticket]
        )

    def _notice_missing_copies(self, request: Commit) -> None:
        """Wake the repair task if a put wrote fewer replicas than it should have."""
        monitor = self._service.monitor
        up = len(self._catalog.extent_table.volumes) - len(monitor.down)
        wanted = min(self._service.settings.replicas, up)
        for stored in request.stored:
            if stored and stored.locations:
                if sum(place.volume not in monitor.down for place in stored.locations) < wanted:
                    monitor.changed.set()
                return  # the values of one put all went to the same volumes

    def _status(self, request: GetStatus) -> Status:
        key = self._catalog.keys.get(request.key)
        if key is None:
            raise no_such_key(request.key)
        if not (key.versions or key.pending):
            raise key.not_found(None)
        newest = msgpack.encode(None)
        if key.versions:  # held like a read, so that its schemas stay until the client has them
            lookup = Lookup(request.ticket, [key.name], None)
            [[version]] = self._sessions[self._name].read(lookup)
            newest = version.manifest(self._catalog.extent_table.revision)
        pending = sorted(
            (waiting.stat() for waiting in key.pending.values()), key=lambda s: s.version
        )
        return Status([version.number for version in key.versions], pending, Raw(newest))


def _are_inline(candidates: list[list[Version]]) -> bool:
    return all(version.is_inline for versions in candidates for version in versions)
