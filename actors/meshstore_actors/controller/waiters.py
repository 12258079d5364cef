"""Answers `Wait` requests, which last until a key has a new version."""

import asyncio
import contextlib

from meshstore_core.errors import NotFoundError
from meshstore_core.messages.to_controller import Wait, Waited
from meshstore_core.schema import label

from .journal import Journal


class Waiters:
    """Holds each `ts.wait` call until its key changes or its time runs out."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._parked: dict[str, set[asyncio.Event]] = {}

    def wake(self, keys: list[str]) -> None:
        if self._parked:
            for key in keys:
                for event in self._parked.get(key, ()):
                    event.set()

    async def wait(self, request: Wait) -> Waited:
        changed = asyncio.Event()
        parked = self._parked.setdefault(request.key, set())
        parked.add(changed)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(request.seconds):
                    while not self._is_over(request):
                        await changed.wait()
                        changed.clear()
        finally:
            parked.discard(changed)
            if not parked:
                del self._parked[request.key]
        self._is_over(request)  # the key may have been deleted just as the time ran out
        return self._answer(request)

    def _is_over(self, request: Wait) -> bool:
        """Whether the wait can be answered. Raise if the key that it follows was deleted."""
        key = self._journal.state.catalog.keys.get(request.key)
        if request.generation is not None and (key is None or key.generation != request.generation):
            raise NotFoundError(
                f"{label(request.key)} was deleted, so its versions start afresh and "
                f"after={request.after} means nothing now. Wait again with after=None."
            )
        newest, after = key.newest if key else -1, -1 if request.after is None else request.after
        if key and (newest > after or request.after is not None):
            request.generation = key.generation
        return newest > after or (request.unless_below and (key.reached if key else -1) < after)

    def _answer(self, request: Wait) -> Waited:
        catalog = self._journal.state.catalog
        key, deleted = catalog.keys.get(request.key), catalog.deleted.get(request.key)
        answer = Waited(request.generation, key.newest if key and key.versions else None)
        after = -1 if request.after is None else request.after
        answer.is_below = (key.reached if key else -1) < after
        if key and key.newest <= after:
            answer.obstacle = key.obstacle()
        if deleted is not None and request.after is not None:
            answer.was_deleted_at = (
                request.after in deleted.kept or request.after == deleted.reached
            )
            answer.reached = deleted.reached
        return answer
