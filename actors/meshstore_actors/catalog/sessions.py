"""What each client has open in the catalog: its puts, gets and pins.

A client names each operation with a *ticket*, a number of its own. If its connection breaks, it
sends the request again with the same ticket, and gets the first answer without the work being done
twice. When the client dies, closing its session releases all that it held.
"""

from collections.abc import Iterable, Mapping, Sequence

from meshstore_core.errors import StoreError, UnavailableError, UnknownSchemaError
from meshstore_core.messages.to_controller import (
    Abort,
    Begin,
    Commit,
    Delete,
    Lookup,
    Numbered,
    Pin,
)

from .catalog import BegunPut, Catalog, RefusedError
from .versions import Version


class Session:
    def __init__(self, catalog: Catalog, name: str) -> None:
        self._catalog = catalog
        self._name = name
        self._jobs: set[str] = set()  # the jobs that it keeps alive
        self._puts: dict[int, BegunPut] = {}
        self._answers: dict[int, list[int]] = {}  # kept until the client confirms that it has them
        self._refused: set[int] = set()  # the puts whose commits raised `RefusedError`
        self._pins: dict[int, Version] = {}
        self._reads: dict[int, list[list[Version]]] = {}

    @property
    def puts(self) -> Iterable[BegunPut]:
        """The puts that have begun, and have neither committed nor failed."""
        return self._puts.values()

    @property
    def pins(self) -> Mapping[int, Version]:
        """The pinned versions, by ticket."""
        return self._pins

    def has_answered(self, ticket: int) -> bool:
        return ticket in self._answers

    def begin(self, request: Begin) -> Numbered:
        if request.ticket not in self._puts:
            put = request.put
            try:
                self._puts[request.ticket] = self._catalog.begin(put, self._name)
            except StoreError as error:
                # Mark the rank as failed at once. Its next put may arrive before its `Abort` does,
                # and must not be counted as this one.
                if put.meshes is not None and not isinstance(error, UnknownSchemaError):
                    self._catalog.refuse(put)
                raise
            self._jobs.add(put.writer.job)
        return self._puts[request.ticket].numbered

    def commit(self, request: Commit) -> list[int]:
        if request.ticket not in self._answers:
            if request.put is not None:
                versions = self._catalog.put_whole(request.put, request.stored)
            elif begun := self._puts.get(request.ticket):
                try:
                    self._catalog.commit(begun, request.stored, request.digests)
                except RefusedError:
                    self._refused.add(request.ticket)
                    raise
                versions = self._puts.pop(request.ticket).numbered.versions
            else:
                raise UnavailableError("the connection to the store broke during the put")
            self._answer(request.ticket, versions, request.answered)
        return self._answers[request.ticket]

    def abort(self, request: Abort) -> None:
        """Record that the client saw a put fail, even if the put was committed here."""
        numbers = self._answers.pop(request.ticket, None)
        if request.ticket in self._puts:
            self._fail(request.ticket)
        elif request.is_part or numbers:
            for index, name in enumerate(request.keys):
                number = numbers[index] if numbers else None
                self._catalog.fail(request.writer, self._catalog.key(name), number, request.is_part)

    def end_job(self, job: str) -> None:
        self._jobs.discard(job)
        self._catalog.end_job(job)

    def delete(self, request: Delete) -> list[int]:
        if request.ticket not in self._answers:
            deleted = self._catalog.delete(request.keys, request.missing_ok)
            self._answer(request.ticket, deleted, request.answered)
        return self._answers[request.ticket]

    def pin(self, request: Pin) -> Version:
        if request.ticket not in self._pins:
            version = self._pins[request.ticket] = self._catalog.find(request.key, request.version)
            version.pins += 1
        return self._pins[request.ticket]

    def unpin(self, ticket: int) -> None:
        if version := self._pins.pop(ticket, None):
            self._catalog.unpin(version)

    def read(self, request: Lookup) -> list[list[Version]]:
        """Look up versions, and keep their bytes from being freed until `end_read`."""
        if request.ticket not in self._reads:
            by_key = [self._catalog.candidates(key, request.version) for key in request.keys]
            self._reads[request.ticket] = by_key
            for candidates in by_key:
                for version in candidates:
                    version.readers += 1
        return self._reads[request.ticket]

    def end_read(self, ticket: int) -> None:
        for candidates in self._reads.pop(ticket, ()):
            for version in candidates:
                self._catalog.end_read(version)

    def end_reads(self) -> None:
        for ticket in list(self._reads):
            self.end_read(ticket)

    def close(self) -> None:
        """Release all that the client held, and count its unfinished puts as failed."""
        self.end_reads()
        for pin in list(self._pins):
            self.unpin(pin)
        for ticket in reversed(list(self._puts)):
            self._fail(ticket)
        for job in self._jobs:
            self._catalog.leave(job, self._name)

    def _answer(self, ticket: int, reply: list[int], answered: Sequence[int]) -> None:
        self._answers[ticket] = reply
        for earlier in answered:
            self._answers.pop(earlier, None)

    def _fail(self, ticket: int) -> None:
        begun = self._puts.pop(ticket)
        self._catalog.failures += 1
        if ticket in self._refused:  # the rank is still in step with the others
            self._refused.remove(ticket)
            return
        for slot in begun.slots:
            self._catalog.fail(
                begun.put.writer, slot.key, slot.number, begun.put.meshes is not None
            )
