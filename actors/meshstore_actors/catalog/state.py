"""The controller's whole state, and the events that change it.

The state depends only on the events that were applied to it, so the journal can rebuild it by
replaying them. Most events are clients' requests. Those defined here come from the controller
itself. Gets are not events, because all that a get does to the state is to delay a free.
"""

from meshstore_core.messages.records import ExtentRef
from meshstore_core.messages.requests import Request
from meshstore_core.messages.to_controller import (
    Abort,
    Begin,
    Commit,
    Delete,
    EndJob,
    Hello,
    Join,
    MakeRoom,
    Pin,
    ReserveRanks,
    Unpin,
)

from .catalog import Catalog
from .sessions import Session


class Close(Request[None]):
    """A session has ended: its client disconnected or died."""


class Lose(Request[None]):
    """A volume has died, and its bytes with it."""

    volume: int


class Silence(Request[None]):
    """A volume has stopped answering, or answers again."""

    volume: int
    is_down: bool


class Fence(Request[None]):
    """These extents were written but never committed, and are to be freed."""

    volume: int
    extents: list[int]


class Copied(Request[None]):
    """Replicas were made. Each pair is an existing location and its new copy."""

    pairs: list[tuple[ExtentRef, ExtentRef]]


_ByClients = (
    Hello | Begin | Commit | Abort | EndJob | MakeRoom | Delete | Pin | Unpin | ReserveRanks
)
Event = _ByClients | Join | Close | Lose | Silence | Fence | Copied


class State:
    def __init__(self) -> None:
        self.catalog = Catalog()
        self.sessions: dict[str, Session] = {}
        self._next_rank = 0  # volume ranks below this are taken or reserved

    def apply(self, session: str, event: Event) -> object:
        """Apply one event, and return the reply for the client that sent it."""
        extent_table = self.catalog.extent_table
        match event:
            case Commit():
                return self.sessions[session].commit(event)
            case Begin():
                return self.sessions[session].begin(event)
            case Abort():
                self.sessions[session].abort(event)
            case Delete():
                return self.sessions[session].delete(event)
            case Pin():
                version = self.sessions[session].pin(event)
                return version.generation, version.number
            case Unpin(ticket):
                self.sessions[session].unpin(ticket)
            case Hello():
                self.sessions[session] = Session(self.catalog, session)
            case Close():
                self.sessions.pop(session).close()
            case EndJob(job):
                self.sessions[session].end_job(job)
            case MakeRoom():
                sessions = self.sessions.values()
                self.catalog.make_room([put for session in sessions for put in session.puts])
            case ReserveRanks(count, first_rank):
                first = self._next_rank if first_rank is None else first_rank
                self._next_rank = max(self._next_rank, first + count)
                return first
            case Join(volume):
                self._next_rank = max(self._next_rank, volume.rank + 1)
                extent_table.join(volume)
            case Lose(volume_id):
                extent_table.lose(volume_id)
                self.catalog.recount()
            case Silence(volume_id, is_down):
                (extent_table.down.add if is_down else extent_table.down.discard)(volume_id)
                self.catalog.recount()
            case Fence(volume_id, extents):
                extent_table.fence(volume_id, extents)
            case Copied(pairs):
                for original, copy in pairs:
                    extent_table.add_copy(original, copy)
                if extent_table.down:  # an original may have gone down while it was copied
                    self.catalog.recount()
        return None
