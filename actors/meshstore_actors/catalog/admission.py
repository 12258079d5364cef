"""Decides whether a put that has a version number may join that version.

The catalog asks at `begin`, so that a bad put fails before it writes anything. It asks again at
`commit`, because other ranks may have changed the key in between. Nothing here changes a key.
"""

from collections.abc import Mapping
from typing import NamedTuple

from meshstore_core.errors import ConflictError, StoreFullError
from meshstore_core.limits import MAX_PENDING_VERSIONS
from meshstore_core.messages.to_controller import Put, PutItem
from meshstore_core.schema import Kind, Schema, label

from .coverage import late_entry
from .numbering import reused
from .versions import Key


class Slot(NamedTuple):
    """One value of a put that has begun, with the version number that it was given."""

    key: Key
    number: int
    item: PutItem
    schema: Schema


def admit(keys: Mapping[str, Key], put: Put, slots: list[Slot]) -> list[bool]:
    """Return, for each value, whether its bytes are needed. Raise if one cannot join."""
    if None in slots[0].item.coordinates and not put.writers and all(map(_is_outside_mesh, slots)):
        # It has nothing to write. The put is still counted, as a later mesh may include this rank.
        return [False] * len(slots)
    wanted = [_is_wanted(keys, put, slot) for slot in slots]
    if put.meshes is not None and any(wanted) and not all(wanted):
        _check_late_batch(put, slots, wanted)
    return wanted


def _is_wanted(keys: Mapping[str, Key], put: Put, slot: Slot) -> bool:
    """Whether the value's version is still open, and has no part from this writer yet."""
    key, number, item, schema = slot
    if key.generation and keys.get(key.name) is not key:
        return False  # the key was deleted after this put began
    if number <= key.newest:
        job = key.jobs.get(put.writer.job)
        if put.version is not None and not (job and job.began(number)):
            raise reused(key.name, number, key.newest)
        if job and (published := job.published(number)):
            published.check_entries(key.name, number, schema)
            # Uneven shards may move between versions, so only this very version's regions can be
            # compared.
            if job.remembers(number):
                published.check_regions(key.name, number, schema, item.coordinates)
        return False
    pending = key.pending.get((put.writer.job, number))
    if pending is not None:
        pending.coverage.check(schema, item.coordinates)
        return put.writer not in pending.parts and put.writer not in pending.unreachable
    if (job := key.jobs.get(put.writer.job)) and job.gave_up(number):
        raise ConflictError(
            f"{label(key.name)}: the other parts of version {number} were dropped, because their "
            "writers had disconnected and another job needed the key or the memory. Put again "
            "with a higher version= on every rank."
        )
    waiting = [found for job_name, found in key.pending if job_name == put.writer.job]
    if put.meshes is not None and len(waiting) >= MAX_PENDING_VERSIONS:
        oldest = key.pending[put.writer.job, min(waiting)].stat()
        raise StoreFullError(
            f"{label(key.name)} already has {len(waiting)} pending versions; version "
            f"{oldest.version} waits for ranks {list(oldest.missing[:16])}. Let those "
            "ranks catch up, then put again with version= on every rank. Deleting the key also "
            "clears this, but drops its complete versions too."
        )
    return True


def _check_late_batch(put: Put, slots: list[Slot], wanted: list[bool]) -> None:
    """Raise if a batch brings a new key after the rest of it has been published.

    The keys of a batch must appear together, and this one no longer could.
    """
    job_name = put.writer.job
    for late, is_wanted in zip(slots, wanted, strict=True):
        job = late.key.jobs.get(job_name)
        if not is_wanted and job and job.published(late.number):
            for key, number, _, _ in (s for s, w in zip(slots, wanted, strict=True) if w):
                if (job_name, number) not in key.pending:
                    raise late_entry(key.name, late.number)
            return


def _is_outside_mesh(slot: Slot) -> bool:
    """Whether the value has only DTensors, and the writer is on none of their meshes."""
    coordinates, schema = slot.item.coordinates, slot.schema
    return (
        bool(coordinates)
        and all(group.coordinate(coordinates) is None for group in schema.groups)
        and all(entry.kind != Kind.OBJECT for entry in schema.entries)
    )
