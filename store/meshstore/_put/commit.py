"""The put path: number the part, write its bytes into a volume, commit with one message."""

import asyncio
import time
import warnings

from meshstore_core.errors import StoreError, StoreFullError, UnknownSchemaError, VolumeLostError
from meshstore_core.messages.requests import Reply, Request
from meshstore_core.messages.to_controller import Abort, Begin, Commit, EndJob, MakeRoom, Put
from meshstore_core.net.link import BrokenLinkError

from .._client import bridge
from .._client.connection import RETRY_SECONDS, Connection
from .._client.stores import connection_to, find
from .._dtensor.jobs import ended_jobs
from . import origins
from .upload import Outgoing, Upload

ABORT_SECONDS = 2.0
EAGER_SCHEMA_BYTES = 4096  # a larger schema is sent only if the controller asks, as few ranks must
MAX_SENT_SCHEMAS = 65_536


_Begun = asyncio.Task[tuple[Connection, list[bool]]]


async def put(store_name: str, ticket: int, request: Put, values: list[Outgoing]) -> list[int]:
    """May be awaited from any loop, like `abort`."""
    begun: list[_Begun] = []
    if request.lane is not None or request.version is not None:
        # A task of its own: a cancelled part must still be counted, or the next takes its place.
        bridge.post(lambda: begun.append(bridge.spawn(_begin(store_name, ticket, request, values))))
        if bridge.is_here():  # `run` would start at once, ahead of that post
            await asyncio.sleep(0)
    return await bridge.run(_put(store_name, ticket, request, values, begun))


async def abort(store_name: str, notices: list[Abort]) -> None:
    """Notices take their turn among the rank's parts, even if the caller has stopped waiting."""
    sending: list[asyncio.Task[None]] = []
    bridge.post(lambda: sending.extend(bridge.spawn(_abort(store_name, each)) for each in notices))
    await bridge.run(asyncio.wait(sending, timeout=ABORT_SECONDS), cancellable=False)


async def _begin(
    store_name: str, ticket: int, request: Put, values: list[Outgoing]
) -> tuple[Connection, list[bool]]:
    try:
        connection = await find(store_name)
    except StoreError:  # now, as the rank's next put may find a store before its abort does
        if request.lane is not None and isinstance(store_name, str):
            origins.note_failed(store_name, b"", request.writer, [i.key for i in request.items])
        raise
    secret = connection.address.secret
    async with connection.begin_order:  # a rank's n-th call must be counted n-th
        _report_ended_jobs(connection)
        connection.jobs.add(request.writer.job)
        request.origins = origins.of(store_name, secret, request)
        numbered = await _call_with_schemas(connection, Begin(ticket, request), request, values)
        if request.lane is not None:
            origins.note_begun(store_name, secret, request, numbered)
    if numbered.warning:
        warnings.warn(numbered.warning, RuntimeWarning, 1)
    return connection, numbered.wanted


def end_job(connection: Connection, job: str) -> None:
    """From the client's loop: let what a job left pending give way, though this process lives."""
    connection.jobs.discard(job)
    connection.tell(EndJob(job))


def _report_ended_jobs(connection: Connection) -> None:
    if connection.jobs and connection.is_linked:
        for job in connection.jobs & ended_jobs:
            end_job(connection, job)


async def _put(
    store_name: str, ticket: int, request: Put, values: list[Outgoing], begun: list[_Begun]
) -> list[int]:
    started = time.monotonic()
    if begun:
        connection, wanted = await asyncio.shield(begun[0])
    else:
        connection, wanted = await connection_to(store_name), [True] * len(values)
        _report_ended_jobs(connection)
    upload, deadline = Upload(connection, request.writer.rank, values, wanted), None
    has_made_room = False
    connection.open_tickets.add(ticket)
    try:
        while True:
            commit = None
            try:
                commit = Commit(ticket, await upload.write(), seconds=time.monotonic() - started)
                commit.put = None if begun else request
                return await _commit(connection, commit, values)
            except (BrokenLinkError, VolumeLostError):  # start over, on the volumes that run
                deadline = deadline or connection.deadline()
                if asyncio.get_running_loop().time() > deadline:
                    raise
            except StoreFullError:
                if has_made_room or commit is not None:
                    raise
                has_made_room = True
                upload.release(discard=True)
                await connection.call(MakeRoom())
                continue
            finally:
                # Once a commit may be on its way, only the controller can free the bytes.
                upload.release(discard=commit is None)
            await asyncio.sleep(RETRY_SECONDS)
            await connection.refresh_volumes()
    finally:
        connection.open_tickets.discard(ticket)


async def _commit(connection: Connection, commit: Commit, values: list[Outgoing]) -> list[int]:
    if commit.put is None:
        versions = await connection.call(commit)
    else:
        versions = await _call_with_schemas(connection, commit, commit.put, values)
    if connection.lives:  # these numbers are now known in the key's present life
        for value, version in zip(values, versions, strict=True):
            connection.lives.pop((value.item.key, version), None)
    return versions


async def _abort(store_name: str, notice: Abort) -> None:
    try:
        connection = await find(store_name)
    except StoreError:  # no store runs, so only its successor needs to know
        if notice.is_part:
            origins.note_failed(store_name, b"", notice.writer, notice.keys)
        return
    async with connection.begin_order:
        if notice.is_part:
            origins.note_failed(store_name, connection.address.secret, notice.writer, notice.keys)
        await connection.notify(notice, ABORT_SECONDS)


async def _call_with_schemas(
    connection: Connection, request: Request[Reply], put: Put, values: list[Outgoing]
) -> Reply:
    schemas = {value.schema.digest: value.schema.encoded for value in values}
    sent = connection.sent_schemas
    if len(sent) > MAX_SENT_SCHEMAS:
        sent.clear()
    put.definitions = [
        encoded
        for digest, encoded in schemas.items()
        if digest not in sent and len(encoded) <= EAGER_SCHEMA_BYTES
    ]
    sent.update(schemas)
    try:
        return await connection.call(request)
    except UnknownSchemaError:
        put.definitions = list(schemas.values())
        return await connection.call(request)
