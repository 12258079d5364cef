"""Tracks who follows or pins which version, and since when, for `stat`, `top` and the metrics.

Nothing depends on these records, so they are not in the journal. A new controller hears from each
follower as it reconnects, and finds the pins in the sessions.
"""

import time
from dataclasses import dataclass
from typing import Literal

from meshstore_core.messages.records import HolderStat
from meshstore_core.messages.to_controller import Follow

from ..catalog.catalog import Catalog
from ..catalog.versions import Version


@dataclass(eq=False)
class _Hold:
    key: str
    kind: Literal["follower", "pin"]
    process: str
    version: tuple[int, int] | None  # the key's generation, and the number
    since: float
    behind_since: float | None = None


class Holders:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._by_session: dict[str, dict[int, _Hold]] = {}  # and then by ticket
        self._by_key: dict[str, set[_Hold]] = {}

    def follow(self, session: str, process: str, request: Follow) -> None:
        since = time.monotonic() - request.seconds
        hold = _Hold(request.key, "follower", process, request.version, since)
        self._add(session, request.ticket, hold)

    def pin(self, session: str, process: str, ticket: int, pinned: Version) -> None:
        version = pinned.generation, pinned.number
        self._add(session, ticket, _Hold(pinned.key, "pin", process, version, time.monotonic()))

    def remove(self, session: str, ticket: int) -> None:
        hold = self._by_session.get(session, {}).pop(ticket, None)
        if hold is not None:
            self._by_key[hold.key].remove(hold)
            if not self._by_key[hold.key]:
                del self._by_key[hold.key]

    def close(self, session: str) -> None:
        for ticket in list(self._by_session.get(session, ())):
            self.remove(session, ticket)
        self._by_session.pop(session, None)

    def notice(self, changed_keys: list[str]) -> None:
        """Start the clock of each holder whose version has just ceased to be the newest."""
        if self._by_key:
            for key in changed_keys:
                for hold in self._by_key.get(key, ()):
                    self._compare(hold)

    def stats(self, key: str | None) -> list[HolderStat]:
        """Describe the holders of one key or of all, with the longest behind first."""
        keys = list(self._by_key) if key is None else [key]
        stats = [self._stat(hold) for name in keys for hold in self._by_key.get(name, ())]
        return sorted(stats, key=lambda stat: (-stat.behind_seconds, stat.key, stat.process))

    def _add(self, session: str, ticket: int, hold: _Hold) -> None:
        self.remove(session, ticket)
        self._by_session.setdefault(session, {})[ticket] = hold
        self._by_key.setdefault(hold.key, set()).add(hold)
        self._compare(hold)

    def _newest(self, name: str) -> tuple[int, int] | None:
        if not self._catalog.exists(name):
            return None
        key = self._catalog.keys[name]
        return key.generation, key.newest

    def _compare(self, hold: _Hold) -> None:
        if hold.version == self._newest(hold.key):
            hold.behind_since = None
        elif hold.behind_since is None:
            hold.behind_since = time.monotonic()

    def _stat(self, hold: _Hold) -> HolderStat:
        self._compare(hold)  # a withdrawal changes the newest version without notice
        now, newest = time.monotonic(), self._newest(hold.key)
        return HolderStat(
            key=hold.key,
            kind=hold.kind,
            process=hold.process,
            version=hold.version[1] if hold.version else None,
            newest=newest[1] if newest else None,
            held_seconds=now - hold.since,
            behind_seconds=now - (hold.behind_since or now),
        )
