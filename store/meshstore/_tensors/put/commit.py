"""A put's exchange with the controller: number the part, write it, and commit it.

`put` calls `_begin` to learn which version the part joins, and then `_write`, which has `upload.py`
copy the bytes and sends the commit. It recovers from three faults:

- If a volume is lost, the bytes are written again to the volumes that remain.
- If a volume is full, the controller is asked once to drop caches and dead jobs' parts.
- If the store stops and this process follows it to a successor, the whole put starts again there.

Small values that need no number go inline, in the commit itself. If it can, the calling thread
sends that commit, by `client/shortcut.py`. If the controller has no room, they go to a volume.

Parts without `version=` are matched by count, so the controller must hear of every part of a rank
in the order of the calls, including those that fail or are cancelled. `begin_order` keeps that
order, and `abort` reports the failures. `origins.py` carries the count through a restart.

`put` and `abort` may be awaited from any event loop. From `_begin` on, all is on the client's loop.
"""

import asyncio
import logging
import time
from typing import NamedTuple

from meshstore._arguments import check_store_name, is_key
from meshstore._tensors.client import bridge, stores
from meshstore._tensors.client.connection import RETRY_SECONDS, Connection, RestartError
from meshstore._tensors.client.shortcut import MAX_SHORTCUT_KEYS
from meshstore._tensors.client.stores import begin_order, connection_to, find
from meshstore._tensors.dtensor.jobs import ended_jobs
from meshstore_core.addresses import store_label
from meshstore_core.errors import (
    DeadlineError,
    StoreError,
    StoreFullError,
    UnavailableError,
    UnknownSchemaError,
    VolumeLostError,
)
from meshstore_core.messages.records import StoredBytes
from meshstore_core.messages.requests import Reply, Request
from meshstore_core.messages.to_controller import (
    Abort,
    Begin,
    Commit,
    Digests,
    EndJob,
    MakeRoom,
    Put,
)
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.workers import together

from .origins import Notes, note_begun, note_failed, origins_of, take_back
from .replicas import digests_of
from .upload import Outgoing, Upload

logger = logging.getLogger("meshstore")

ABORT_SECONDS = 2.0
# A larger schema is sent only if the controller asks for it, as another rank may have sent it.
EAGER_SCHEMA_BYTES = 4096
MAX_SENT_SCHEMAS = 65_536


class _Begun(NamedTuple):
    """A put that a store has numbered."""

    connection: Connection
    wanted: list[bool]  # for each value; False for a late replica, whose bytes are not needed
    notes: Notes  # for `take_back`


async def put(store_name: str, ticket: int, request: Put, values: list[Outgoing]) -> list[int]:
    """Number, write and commit one rank's values. Return the version of each."""
    if request.meshes is None and request.version is None:
        return await _put_whole(store_name, ticket, request, values)
    # Numbering is a task of its own, so that a cancelled part is still counted. Otherwise the
    # rank's next put would take its place.
    begun: list[asyncio.Task[_Begun]] = []
    bridge.post(lambda: begun.append(bridge.spawn(_begin(store_name, ticket, request, values))))
    if bridge.is_here():  # `bridge.run` would start at once, before that task exists
        await asyncio.sleep(0)
    return await bridge.run(_put(store_name, ticket, request, values, begun))


async def _put_whole(
    store_name: str, ticket: int, request: Put, values: list[Outgoing]
) -> list[int]:
    """Put values that need no number: by the shortcut if possible, and otherwise as usual."""
    connection = stores.with_shortcut(store_name)
    if connection is None:
        return await bridge.run(_put(store_name, ticket, request, values, []))
    versions = await _try_shortcut(connection, ticket, request, values)
    if versions is not None:
        await asyncio.sleep(0)  # or a loop of puts would starve the caller's other tasks
        return versions
    try:
        return await bridge.run(_put(store_name, ticket, request, values, []))
    except BaseException as error:
        connection.settle_doubt(ticket, error)
        raise


async def _try_shortcut(
    connection: Connection, ticket: int, request: Put, values: list[Outgoing]
) -> list[int] | None:
    """Commit small values from the calling thread. Return None if that did not surely happen."""
    if len(values) > MAX_SHORTCUT_KEYS or not connection.jobs.isdisjoint(ended_jobs):
        return None
    started = time.monotonic()
    upload = Upload(connection, request.writer.rank, values, [True] * len(values))
    if not upload.fits_inline or upload.needs_staging:
        return None
    stored = await upload.write_inline()
    request.definitions = _new_schemas(connection, values)
    commit = Commit(ticket, stored, request, seconds=time.monotonic() - started)
    versions = connection.commit_by_shortcut(commit)
    if versions is not None and connection.generations:
        keys = [value.item.key for value in values]
        if any(pair in connection.generations for pair in zip(keys, versions, strict=True)):
            bridge.post(_forget_generations, connection, values, versions)
    return versions


async def abort(store_name: str, notices: list[Abort]) -> None:
    """Report failed puts to the controller, in order with the rank's other parts.

    The notices are still sent if the caller is cancelled or `ABORT_SECONDS` pass.
    """
    if not is_key(store_name):
        return
    sending: list[asyncio.Task[None]] = []

    def send() -> None:
        for notice in notices:
            sending.append(bridge.spawn(_abort(store_name, notice)))

    bridge.post(send)
    await bridge.run(asyncio.wait(sending, timeout=ABORT_SECONDS), cancellable=False)


async def _begin(
    store_name: str,
    ticket: int,
    request: Put,
    values: list[Outgoing],
    cut_short: _Begun | None = None,
) -> _Begun:
    """Have the store number a put, after this process's earlier puts.

    `cut_short` is given when the same put had been numbered by a store that has since stopped.
    """
    store_name = check_store_name(store_name)
    async with begin_order[store_name]:
        if cut_short is not None and not take_back(cut_short.notes):
            raise UnavailableError(
                f"{store_label(store_name)} stopped during this put, and a later put of the same "
                "key has overtaken it. Put the value again on every rank, with a higher version=."
            )
        while True:
            connection = None
            try:
                connection = await find(store_name)
                return await _number(connection, ticket, request, values)
            except StoreError as error:
                if _can_start_over(error, values):
                    continue
                # Record the failure here, as the rank's next put may reach a store before the abort
                # does.
                is_unheard = not connection or isinstance(error, UnavailableError | DeadlineError)
                if request.meshes is not None and is_unheard:
                    keys = [item.key for item in request.items]
                    note_failed(store_name, b"", request.writer, keys)
                raise


async def _number(
    connection: Connection, ticket: int, request: Put, values: list[Outgoing]
) -> _Begun:
    store_name, secret = connection.address.name, connection.address.secret
    _report_ended_jobs(connection)
    connection.jobs.add(request.writer.job)
    request.origins = origins_of(store_name, secret, request)
    numbered = await _call_with_schemas(connection, Begin(ticket, request), request, values)
    notes = note_begun(store_name, secret, request, numbered)
    if numbered.notice:
        logger.warning(numbered.notice)
    return _Begun(connection, numbered.wanted, notes)


def _can_start_over(error: StoreError, values: list[Outgoing]) -> bool:
    """Whether the put may be repeated in the successor of a store that has stopped.

    A checkpoint load may not. Its other parts may have gone to the old store, so it would appear to
    succeed although its version could never be complete.
    """
    return isinstance(error, RestartError) and all(value.feed is None for value in values)


def end_job(connection: Connection, job: str) -> None:
    """Tell the controller that a job is over although this process lives on.

    The controller may then drop the versions that the job left pending.
    """
    connection.jobs.discard(job)
    connection.tell(EndJob(job))


def _report_ended_jobs(connection: Connection) -> None:
    """Call `end_job` for each process group that has been destroyed since it last put."""
    if connection.jobs and connection.is_linked:
        for job in connection.jobs & ended_jobs:
            end_job(connection, job)


async def _put(
    store_name: str,
    ticket: int,
    request: Put,
    values: list[Outgoing],
    beginning: list[asyncio.Task[_Begun]],
) -> list[int]:
    """Write and commit, and start again in the successor if the store stops meanwhile.

    `beginning` holds the task that numbers the put. It is empty for a put that needs none.
    """
    while True:
        begun = await asyncio.shield(beginning[0]) if beginning else None
        try:
            return await _write(store_name, ticket, request, values, begun)
        except RestartError as error:
            if not _can_start_over(error, values):
                raise
        if begun is not None:
            beginning[0] = bridge.spawn(_begin(store_name, ticket, request, values, begun))


async def _write(
    store_name: str, ticket: int, request: Put, values: list[Outgoing], begun: _Begun | None
) -> list[int]:
    """Upload the bytes and commit them, with retries if a volume is lost or full."""
    started = time.monotonic()
    if begun:
        connection, wanted, _ = begun
    else:
        connection, wanted = await connection_to(store_name), [True] * len(values)
        _report_ended_jobs(connection)
    upload, deadline = Upload(connection, request.writer.rank, values, wanted), None
    has_made_room = False
    is_inline = begun is None and upload.fits_inline
    # A value that was not numbered is a version by itself, with no replica to compare.
    is_compared = begun is not None and any(value.compared for value in values)
    digests: list[Digests] | None = None if is_compared else []
    connection.open_tickets.add(ticket)
    try:
        while True:
            commit = None
            try:
                if digests is None:
                    stored, digests = await _write_and_hash(upload, values)
                elif is_inline:
                    connection.want_shortcut()
                    stored = await upload.write_inline()
                else:
                    stored = await upload.write()
                commit = Commit(ticket, stored, seconds=time.monotonic() - started, digests=digests)
                commit.put = None if begun else request
                return await _commit(connection, commit, values)
            except (BrokenLinkError, VolumeLostError):  # retry on the volumes that remain
                is_inline = False
                deadline = deadline or connection.deadline()
                if asyncio.get_running_loop().time() > deadline:
                    raise
            except StoreFullError:
                if is_inline:
                    is_inline = False
                    upload.pause_inline()
                    continue
                upload.release(discard=True)  # a commit that was refused has taken no extent
                if has_made_room:
                    raise
                has_made_room = True
                await connection.call(MakeRoom())
                continue
            finally:
                # Once a commit may have been sent, only the controller may free the extents.
                upload.release(discard=commit is None)
            await asyncio.sleep(RETRY_SECONDS)
            await connection.refresh_volumes()
    finally:
        connection.open_tickets.discard(ticket)


async def _write_and_hash(
    upload: Upload, values: list[Outgoing]
) -> tuple[list[StoredBytes | None], list[Digests]]:
    """Do both at once, so that the hash can use the cores that the copy leaves idle."""
    stored: list[StoredBytes | None] = []
    digests: list[Digests] = []

    async def write() -> None:
        stored.extend(await upload.write())

    async def hash_all() -> None:
        digests.extend(await digests_of([value.compared for value in values], values[0].streams))

    await together(write(), hash_all())
    return stored, digests


async def _commit(connection: Connection, commit: Commit, values: list[Outgoing]) -> list[int]:
    if commit.put is None:
        versions = await connection.call(commit)
    else:
        versions = await _call_with_schemas(connection, commit, commit.put, values)
    if connection.generations:
        _forget_generations(connection, values, versions)
    return versions


def _forget_generations(
    connection: Connection, values: list[Outgoing], versions: list[int]
) -> None:
    """If a wait saw one of these numbers before the key was deleted, that record is out of date."""
    for value, version in zip(values, versions, strict=True):
        connection.generations.pop((value.item.key, version), None)


async def _abort(store_name: str, notice: Abort) -> None:
    store_name = check_store_name(store_name)
    async with begin_order[store_name]:
        try:
            connection = await find(store_name)
        except StoreError:  # no store runs, so only its successor needs to know
            if notice.is_part:
                note_failed(store_name, b"", notice.writer, notice.keys)
            return
        if notice.is_part:
            note_failed(store_name, connection.address.secret, notice.writer, notice.keys)
        await connection.notify(notice, ABORT_SECONDS)


async def _call_with_schemas(
    connection: Connection, request: Request[Reply], put: Put, values: list[Outgoing]
) -> Reply:
    """Send a request with its new, small schemas. Send them all if the controller lacks one."""
    put.definitions = _new_schemas(connection, values)
    try:
        return await connection.call(request)
    except UnknownSchemaError:
        schemas = {value.schema.digest: value.schema.encoded for value in values}
        put.definitions = list(schemas.values())
        return await connection.call(request)


def _new_schemas(connection: Connection, values: list[Outgoing]) -> list[bytes]:
    """Return the small schemas that have not been sent yet, and count all as sent."""
    sent = connection.sent_schemas
    if len(sent) > MAX_SENT_SCHEMAS:
        sent.clear()
    definitions = []
    for value in values:
        if value.schema.digest not in sent:
            sent.add(value.schema.digest)
            if len(value.schema.encoded) <= EAGER_SCHEMA_BYTES:
                definitions.append(value.schema.encoded)
    return definitions
