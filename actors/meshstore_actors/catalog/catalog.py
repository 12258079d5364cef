"""Every transition of a key is here.

A put is numbered and admitted (`begin`), writes its bytes elsewhere, and then joins a pending
version (`commit`). A pending version is published when its parts cover it. Publishing drops the
pending versions below it and the published ones beyond `keep`.

A method either raises and changes nothing, or succeeds. What the world must then do is left in
`placement.take_freed()` and `take_changed()`.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple

from meshstore_core.errors import ConflictError, StoreFullError, VolumeLostError
from meshstore_core.limits import MAX_KEYS, MAX_PENDING_VERSIONS
from meshstore_core.messages.records import Source, Stored, Writer
from meshstore_core.messages.to_controller import Item, Numbered, Put
from meshstore_core.schema import Schema, label

from .admission import Slot, admit
from .coverage import Published
from .numbering import Job
from .placement import Placement
from .schemas import SchemaTable
from .versions import Key, Part, Pending, Version, is_ready, link_batch, no_such_key


class Ticket(NamedTuple):
    put: Put
    slots: list[Slot]
    numbered: Numbered


class Catalog:
    def __init__(self) -> None:
        self.schemas = SchemaTable()
        self.placement = Placement()
        self.keys: dict[str, Key] = {}
        self.published = 0
        self.failures = 0
        self._lives = 0
        self._changed: list[str] = []
        self._pinned_after_delete: dict[str, list[Version]] = {}

    # Putting

    def begin(self, put: Put) -> Ticket:
        slots = []
        for item, schema in zip(put.items, self._schemas(put), strict=True):
            key = self.keys.get(item.key) or Key(item.key, 0)
            job = key.jobs.get(put.writer.job) or Job()
            number = job.number(key.name, put, key.newest, key.highest + 1)
            slots.append(Slot(key, number, item, schema))
        wanted = admit(self.keys, put, slots)
        for key, number, _, _ in slots:
            self._register(key)
            key.highest = max(key.highest, number)
            key.job(put.writer.job).begin(put, number)
        return Ticket(put, slots, Numbered([slot.number for slot in slots], wanted))

    def commit(self, ticket: Ticket, stored: list[Stored | None]) -> None:
        put, slots, _ = ticket
        wanted = admit(self.keys, put, slots)
        self._check_stored(put, stored)
        joined = []
        for slot, is_wanted, written in zip(slots, wanted, stored, strict=True):
            if written is None:
                continue
            if is_wanted:
                joined.append(self._join(put, slot, written))
            else:
                self.placement.free(written.locations)
        for batch in [link_batch(joined)] if put.lane is not None else [[each] for each in joined]:
            if is_ready(batch):
                for pending in batch:
                    self._publish_pending(pending)

    def put_whole(self, put: Put, stored: list[Stored | None]) -> list[int]:
        """Values that are versions by themselves: no other part can bear on them."""
        schemas = self._schemas(put)
        self._check_stored(put, stored)
        numbers = []
        for item, schema, written in zip(put.items, schemas, stored, strict=True):
            assert written is not None
            key = self.keys.get(item.key) or self._register(Key(item.key, 0))
            key.highest += 1
            self._publish(key, key.highest, (self._part(put, item, schema, written),), put.keep)
            numbers.append(key.highest)
        return numbers

    def fail(self, writer: Writer, key: Key, number: int | None, is_part: bool) -> None:
        key.job(writer.job).fail(writer, number, is_part)

    def key(self, name: str) -> Key:
        """For noting a failure in. A refused put must not make a key past the limit."""
        key = self.keys.get(name) or Key(name, 0)
        return self._register(key) if len(self.keys) < MAX_KEYS else key

    def delete(self, names: list[str], missing_ok: bool) -> list[int]:
        """Returns the indices of the names that were there."""
        for name in names:
            if not missing_ok and name not in self.keys:
                raise no_such_key(name)
        found = [index for index, name in enumerate(names) if name in self.keys]
        for name in names:
            key = self.keys.pop(name, None)
            if key is None:
                continue
            for pending in list(key.pending.values()):
                self._drop_pending(pending)
            for version in key.versions:
                if version.pins:
                    self._pinned_after_delete.setdefault(name, []).append(version)
                else:
                    self._drop(version)
            self._changed.append(name)
        return found

    # Reading

    def find(self, name: str, number: int | None) -> Version:
        key = self.keys.get(name)
        found = key.find(number) if key else None
        for pinned in self._pinned_after_delete.get(name, ()):
            if pinned.number == number:
                if found is not None:
                    raise ConflictError(
                        f"{label(name)}: version {number} is ambiguous, as the key was deleted "
                        "and put again while that version was pinned. Release the pin."
                    )
                found = pinned
        if found is None:
            raise key.not_found(number) if key else no_such_key(name)
        return found

    def candidates(self, name: str, number: int | None) -> list[Version]:
        """The key `name` or, where there is none, each key that "key/entry" could mean."""
        key = self.keys.get(name)
        if key is None or not (key.versions or key.pending):
            parents = [name[:at] for at, char in enumerate(name) if char == "/"]
            known = [self.keys[parent] for parent in parents if parent in self.keys]
            if found := [version for key in known if (version := key.find(number))]:
                return found
            if known:
                raise known[-1].not_found(number)
        return [self.find(name, number)]

    def exists(self, name: str) -> bool:
        return name in self.keys and bool(self.keys[name].versions)

    def names(self, prefix: str | None, pattern: str | None, pending: bool = False) -> list[str]:
        names = [
            name for name, key in self.keys.items() if key.versions or (pending and key.pending)
        ]
        if prefix is not None:
            below = (prefix,) if prefix.endswith((".", "/")) else (prefix + ".", prefix + "/")
            names = [name for name in names if name == prefix or name.startswith(below)]
        if pattern is not None:
            names = [name for name in names if fnmatchcase(name, pattern)]
        return sorted(names)

    def unpin(self, version: Version) -> None:
        version.pins -= 1
        key = self.keys.get(version.key)
        if key is not None and key.life == version.life:
            self._trim(key)
        elif not version.pins:
            self._pinned_after_delete[version.key].remove(version)
            if not self._pinned_after_delete[version.key]:
                del self._pinned_after_delete[version.key]
            self._drop(version)

    def end_read(self, version: Version) -> None:
        version.readers -= 1
        if version.dropped:
            self._drop(version)

    def take_changed(self) -> list[str]:
        changed, self._changed = self._changed, []
        return changed

    # Checks

    def _schemas(self, put: Put) -> list[Schema]:
        if len(self.keys) + len(put.items) > MAX_KEYS:
            new = [item.key for item in put.items if item.key not in self.keys]
            if new and len(self.keys) + len(new) > MAX_KEYS:
                raise StoreFullError(
                    f"{label(new[0])}: a store holds at most {MAX_KEYS:,} keys. Delete some, or "
                    "put related tensors as one state dict."
                )
        known = self.schemas.define_all(put.definitions, {item.schema for item in put.items})
        return [known[item.schema] for item in put.items]

    def _check_stored(self, put: Put, stored: list[Stored | None]) -> None:
        for item, written in zip(put.items, stored, strict=True):
            if written is not None and written.nbytes:
                written.locations = self.placement.usable(written)
                if not written.locations:
                    raise VolumeLostError(f"{label(item.key)}: its volume was lost during the put")

    # Transitions

    def _register(self, key: Key) -> Key:
        if not key.life:
            self._lives += 1
            key.life = self._lives
            self.keys[key.name] = key
        return key

    def _part(self, put: Put, item: Item, schema: Schema, stored: Stored) -> Part:
        self.placement.claim(stored)
        return Part(Source(put.writer.rank, schema.digest, item.coordinates), schema, stored)

    def _join(self, put: Put, slot: Slot, stored: Stored) -> Pending:
        key, number, item, schema = slot
        pending = key.pending.get((put.writer.job, number))
        if pending is None:
            if len(key.pending) >= 2 * MAX_PENDING_VERSIONS:  # left by earlier runs
                self._drop_pending(next(p for p in key.pending.values() if p.job != put.writer.job))
            pending = Pending(key, put.writer.job, number, key.new_coverage(schema))
            key.pending[put.writer.job, number] = pending
        pending.coverage.add(schema, item.coordinates, item.meshes)
        pending.parts[put.writer] = self._part(put, item, schema, stored)
        pending.writers = max(pending.writers, put.writers or 0)
        pending.keep = max(pending.keep, put.keep)
        return pending

    def _publish_pending(self, pending: Pending) -> None:
        key, number = pending.key, pending.number
        if key.pending.pop((pending.job, number), None) is None:
            return  # a later version of the same batch went first
        pending.batch = None
        key.job(pending.job).publish(number, Published(pending.coverage.schemas))
        for name, job in key.jobs.items():
            if name != pending.job:
                job.lose(number)
        roster = pending.coverage.roster
        is_stale = len(roster.members) > 2 * len(pending.coverage.schemas) + 16
        key.roster = None if is_stale else roster
        parts = sorted(pending.parts.values(), key=lambda part: part.source.rank)
        self._publish(key, number, tuple(parts), pending.keep)

    def _publish(self, key: Key, number: int, parts: tuple[Part, ...], keep: int) -> None:
        key.versions.append(Version(key.name, key.life, number, parts))
        key.keep = keep
        self.published += 1
        if key.pending:
            for overtaken in [each for each in key.pending.values() if each.number <= number]:
                self._drop_pending(overtaken)
        self._trim(key)
        self._changed.append(key.name)

    def _trim(self, key: Key) -> None:
        if len(key.versions) > key.keep:
            older = key.versions[: -key.keep]
            key.versions[: -key.keep] = [version for version in older if version.pins]
            for version in older:
                if not version.pins:
                    self._drop(version)

    def _drop(self, version: Version) -> None:
        version.dropped = True
        if not version.readers:
            for part in version.parts:
                self.placement.free(part.stored.locations)

    def _drop_pending(self, pending: Pending) -> None:
        del pending.key.pending[pending.job, pending.number]
        if pending.batch is not None:
            del pending.batch[pending]
            pending.batch = None
        for part in pending.parts.values():
            self.placement.free(part.stored.locations)
