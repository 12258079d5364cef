"""The put path: number the part, write its bytes into a volume, commit with one message."""

import asyncio
import contextlib
import time

from meshstore_core.errors import UnavailableError, UnknownSchemaError, VolumeLostError
from meshstore_core.messages.requests import Reply, Request
from meshstore_core.messages.to_controller import Abort, Begin, Commit, Put
from meshstore_core.net.link import BrokenLinkError

from .._client import bridge
from .._client.connection import RETRY_SECONDS, Connection
from .._client.stores import connection_to, find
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
    return await bridge.run(_put(store_name, ticket, request, values, begun))


async def abort(store_name: str, notices: list[Abort]) -> None:
    """Notices take their turn among the rank's parts, even if the caller has stopped waiting."""
    sending: list[asyncio.Task[None]] = []
    bridge.post(lambda: sending.extend(bridge.spawn(_abort(store_name, each)) for each in notices))
    await bridge.run(asyncio.wait(sending, timeout=ABORT_SECONDS), cancellable=False)


async def _begin(
    store_name: str, ticket: int, request: Put, values: list[Outgoing]
) -> tuple[Connection, list[bool]]:
    connection = await find(store_name)
    async with connection.begin_order:  # a rank's n-th call must be counted n-th
        numbered = await _call_with_schemas(connection, Begin(ticket, request), request, values)
    return connection, numbered.wanted


async def _put(
    store_name: str, ticket: int, request: Put, values: list[Outgoing], begun: list[_Begun]
) -> list[int]:
    started = time.monotonic()
    if begun:
        connection, wanted = await asyncio.shield(begun[0])
    else:
        connection, wanted = await connection_to(store_name), [True] * len(values)
    upload, deadline = Upload(connection, request.writer.rank, values, wanted), None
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
    with contextlib.suppress(UnavailableError):  # where no store runs there is nothing to undo
        connection = await find(store_name)
        async with connection.begin_order:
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
