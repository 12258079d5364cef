"""All that the controller must not forget, as a function of the events applied to it.

Replaying the events rebuilds it exactly. Reads are no events: they only put off a free.
"""

from ..protocol import messages as m
from ..protocol.messages import Request
from ..protocol.records import Location
from .catalog import Catalog
from .sessions import Session


class Close(Request[None]):
    """The session's process is gone."""


class Lose(Request[None]):
    volume: int


class Fence(Request[None]):
    volume: int
    extents: list[int]


class Copied(Request[None]):
    """Pairs of a location and a new copy of it."""

    pairs: list[tuple[Location, Location]]


_ByClients = m.Hello | m.Begin | m.Commit | m.Abort | m.Delete | m.Pin | m.Unpin | m.Enlist
Event = _ByClients | m.Join | Close | Lose | Fence | Copied


class State:
    def __init__(self) -> None:
        self.catalog = Catalog()
        self.sessions: dict[str, Session] = {}
        self._enlisted = 0  # ranks below it are spoken for

    def apply(self, session: str, event: Event) -> object:
        placement = self.catalog.placement
        match event:
            case m.Commit():
                return self.sessions[session].commit(event)
            case m.Begin():
                return self.sessions[session].begin(event)
            case m.Abort():
                self.sessions[session].abort(event)
            case m.Delete():
                self.sessions[session].delete(event)
            case m.Pin():
                version = self.sessions[session].pin(event)
                return version.life, version.number
            case m.Unpin(ticket):
                self.sessions[session].unpin(ticket)
            case m.Hello():
                self.sessions[session] = Session(self.catalog)
            case Close():
                self.sessions.pop(session).close()
            case m.Enlist(count, first_rank):
                first = self._enlisted if first_rank is None else first_rank
                self._enlisted = max(self._enlisted, first + count)
                return first
            case m.Join(volume):
                self._enlisted = max(self._enlisted, volume.rank + 1)
                placement.join(volume)
            case Lose(volume_id):
                placement.lose(volume_id)
            case Fence(volume_id, extents):
                placement.fence(volume_id, extents)
            case Copied(pairs):
                for original, copy in pairs:
                    placement.add_copy(original, copy)
        return None
