"""Answers the controller's requests: applies each to the catalog, then acts on what it changed."""

from msgspec import Raw, msgpack

from ..catalog.catalog import Catalog
from ..catalog.sessions import Session
from ..catalog.versions import no_such_key
from ..net.frames import MalformedError
from ..net.server import Server
from ..protocol import messages as m
from ..protocol.records import Address, Endpoint, Settings, VolumeInfo
from .fleet import Fleet
from .waiters import Waiters


class ControllerService:
    def __init__(self, address: Address, settings: Settings) -> None:
        self.settings = settings
        self._enlisted = 0  # ranks below it are spoken for
        self.catalog = Catalog()
        self.waiters = Waiters(self.catalog)
        self.fleet = Fleet(address, self._collect)
        self.server = Server(m.ControllerRequest, lambda: _Client(self), address.secret)

    async def start(self, wanted: Endpoint) -> Endpoint:
        return await self.server.listen(wanted.unix, wanted.tcp)

    def volumes(self) -> list[VolumeInfo]:
        return sorted(self.catalog.placement.volumes.values(), key=lambda volume: volume.rank)

    def enlist(self, count: int, first_rank: int | None) -> int:
        taken = [volume.rank + 1 for volume in self.catalog.placement.volumes.values()]
        first = max([self._enlisted, *taken]) if first_rank is None else first_rank
        self._enlisted = max(self._enlisted, first + count)
        return first

    async def join(self, volume: VolumeInfo) -> None:
        await self.fleet.add(volume)
        self.catalog.placement.join(volume)

    def act(self) -> None:
        self.fleet.free(self.catalog.placement.take_freed())
        self.waiters.wake(self.catalog.take_changed())

    def _collect(self, volume: int, unclaimed: list[int]) -> None:
        placement = self.catalog.placement
        placement.fence(volume, placement.orphans(volume, unclaimed))
        self.act()


class _Client:
    def __init__(self, service: ControllerService) -> None:
        self._service = service
        self._catalog = service.catalog
        self._session = Session(service.catalog)

    def receive(self, request: m.ControllerRequest, size: int) -> list[memoryview]:
        if size:
            raise MalformedError
        return []

    def handle(self, request: m.ControllerRequest, encoded: memoryview) -> object:
        reply = self._answer(request)
        self._service.act()
        return reply

    def close(self) -> None:
        self._session.close()
        self._service.act()

    def _answer(self, request: m.ControllerRequest) -> object:
        service, catalog, session = self._service, self._catalog, self._session
        match request:
            case m.Commit():
                return session.commit(request)
            case m.Begin():
                return session.begin(request)
            case m.Lookup():
                revision = catalog.placement.revision
                found = session.read(request)
                return [[Raw(version.manifest(revision)) for version in each] for each in found]
            case m.Done(ticket):
                session.end_read(ticket)
            case m.Abort():
                session.abort(request)
            case m.Delete():
                session.delete(request)
            case m.Pin():
                version = session.pin(request)
                return version.life, version.number
            case m.Unpin(ticket):
                session.unpin(ticket)
            case m.Wait():
                return service.waiters.wait(request)
            case m.Schemas(digests):
                return [catalog.schemas[digest].encoded for digest in digests]
            case m.Exists(key):
                return catalog.exists(key)
            case m.Keys(prefix, pattern):
                return catalog.names(prefix, pattern)
            case m.Stat():
                return self._status(request)
            case m.Usage():
                return service.fleet.usage()
            case m.Volumes(known):
                return None if known == sum(catalog.placement.volumes) else service.volumes()
            case m.Hello():
                return m.Welcome(False, service.settings, service.volumes())
            case m.Enlist(count, first_rank):
                return service.settings, service.enlist(count, first_rank)
            case m.Join(volume):
                return service.join(volume)
        return None

    def _status(self, request: m.Stat) -> m.Status:
        key = self._catalog.keys.get(request.key)
        if key is None or not (key.versions or key.pending):
            raise no_such_key(request.key)
        newest = msgpack.encode(None)
        if key.versions:  # held like a read, so that its schemas stay until the client has them
            [[version]] = self._session.read(m.Lookup(request.ticket, [key.name], None))
            newest = version.manifest(self._catalog.placement.revision)
        pending = sorted((each.stat() for each in key.pending.values()), key=lambda s: s.version)
        return m.Status([version.number for version in key.versions], pending, Raw(newest))
