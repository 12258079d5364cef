"""Decides whether a put that has a version number may join that version.

The catalog calls `admit` at `begin`, so that a bad put fails before it writes anything. It calls it
again at `commit`, because other ranks may have changed the key in between. There it also calls
`check_claims`, whose errors are not this put's alone: they show that the version itself is wrong.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshstore_core.errors import ConflictError, StoreFullError
from meshstore_core.limits import MAX_PENDING_VERSIONS
from meshstore_core.messages.to_controller import Digests, Put, PutItem
from meshstore_core.schema import Kind, Schema, label

from .coverage import late_entry
from .numbering import reused
from .replicas import Claim
from .versions import Key


class Slot(NamedTuple):
    """One value of a put that has begun, with the version number that it was given."""

    key: Key
    number: int
    item: PutItem
    schema: Schema

    def claim(self, put: Put, digests: Digests) -> Claim:
        return Claim(put.writer.rank, self.schema, self.item.coordinates, digests)


def admit(keys: Mapping[str, Key], put: Put, slots: list[Slot]) -> list[bool]:
    """Return, for each value, whether its bytes are needed. Raise if one cannot join."""
    if is_bystander(put, slots):
        return [False] * len(slots)
    return [_is_wanted(keys, put, slot) for slot in slots]


def is_bystander(put: Put, slots: list[Slot]) -> bool:
    """Whether the rank has nothing to write. It is still counted, as a later mesh may have it."""
    if put.writers or None not in slots[0].item.coordinates:
        return False
    return all(map(_is_outside_mesh, slots))


def check_claims(put: Put, slots: list[Slot], digests: Sequence[Digests]) -> None:
    """Record a put's digests. Raise if it shows that its version is not what all ranks hold."""
    name, is_late = put.writer.job, False
    for slot, slot_digests in zip(slots, digests, strict=True):
        key, number, item, schema = slot
        job = key.jobs.get(name)
        if pending := key.pending.get((name, number)):
            pending.replicas.add(slot.claim(put, slot_digests))
        elif job and number <= key.reached and (record := job.published(number)):
            record.schemas.check_entries(key.name, number, schema)
            is_late = True
            # Values and uneven shards change between versions, so only this very one's compare.
            if job.remembers(number):
                record.schemas.check_regions(key.name, number, schema, item.coordinates)
                record.replicas.add(slot.claim(put, slot_digests))
    if is_late and put.meshes is not None:
        _check_late_batch(name, slots)


def _is_wanted(keys: Mapping[str, Key], put: Put, slot: Slot) -> bool:
    """Whether the value's version is still open, and needs a part from this writer."""
    key, number, item, schema = slot
    if key.generation and keys.get(key.name) is not key:
        return False  # the key was deleted after this put began
    job = key.jobs.get(put.writer.job)
    if job and job.reason_against(number):
        return False  # `commit` raises, so that the put counts as this step like the others'
    if number <= key.reached:
        if put.version is not None and not (job and job.began(number)):
            raise reused(key.name, number, key.reached)
        return False
    pending = key.pending.get((put.writer.job, number))
    if pending is not None:
        pending.coverage.check(schema, item.coordinates)
        if put.peers is not None and pending.has_replica(put.writer, schema):
            return False
        return put.writer not in pending.parts and put.writer not in pending.unreachable
    if job and job.gave_up(number):
        raise ConflictError(
            f"{label(key.name)}: the other parts of version {number} were dropped, because their "
            "writers had disconnected and another job needed the key or the memory. Put again "
            "with a higher version= on every rank."
        )
    waiting = [its_number for job_name, its_number in key.pending if job_name == put.writer.job]
    if put.meshes is not None and len(waiting) >= MAX_PENDING_VERSIONS:
        oldest = key.pending[put.writer.job, min(waiting)].stat()
        raise StoreFullError(
            f"{label(key.name)} already has {len(waiting)} pending versions; version "
            f"{oldest.version} waits for ranks {list(oldest.missing[:16])}. Let those "
            "ranks catch up, then put again with version= on every rank. If they have stopped for "
            "good and the others hold the whole value, also pass the number of those as writers=."
        )
    return True


def _check_late_batch(job: str, slots: list[Slot]) -> None:
    """Raise if a batch, of which some key has been published, brings a new key.

    The keys of a batch must appear together, and this one no longer could.
    """
    for key, number, _, _ in slots:
        if number > key.reached and (job, number) not in key.pending:
            raise late_entry(key.name, number)


def _is_outside_mesh(slot: Slot) -> bool:
    """Whether the value has only DTensors, and the writer is on none of their meshes."""
    coordinates, schema = slot.item.coordinates, slot.schema
    return (
        bool(coordinates)
        and all(group.coordinate(coordinates) is None for group in schema.groups)
        and all(entry.kind != Kind.OBJECT for entry in schema.entries)
    )
