"""The put path: number the part, write its bytes into a volume, commit with one message."""

import asyncio
import time
import warnings
from collections import OrderedDict
from typing import NamedTuple

import xxhash

from meshstore_core.errors import (
    DeadlineError,
    StoreError,
    StoreFullError,
    UnavailableError,
    UnknownSchemaError,
    VolumeLostError,
)
from meshstore_core.messages.records import Writer
from meshstore_core.messages.requests import Reply, Request
from meshstore_core.messages.to_controller import (
    AFTER_FAILURE,
    Abort,
    Begin,
    Commit,
    EndJob,
    MakeRoom,
    Numbered,
    Origins,
    Put,
)
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.regions import Shape

from .._arguments import check_store_name, is_key
from .._client import bridge, stores
from .._client.connection import RETRY_SECONDS, Connection, RestartError
from .._client.stores import begin_order, connection_to, find
from .._dtensor.jobs import ended_jobs
from .upload import Outgoing, Upload

ABORT_SECONDS = 2.0
EAGER_SCHEMA_BYTES = 4096  # a larger schema is sent only if the controller asks, as few ranks must
MAX_SENT_SCHEMAS = 65_536


class _Begun(NamedTuple):
    """A put that a store has numbered."""

    connection: Connection
    wanted: list[bool]
    notes: "Notes"


async def put(store_name: str, ticket: int, request: Put, values: list[Outgoing]) -> list[int]:
    """May be awaited from any loop, like `abort`."""
    begun: list[asyncio.Task[_Begun]] = []
    if request.meshes is not None or request.version is not None:
        # A task of its own: a cancelled part must still be counted, or the next takes its place.
        bridge.post(lambda: begun.append(bridge.spawn(_begin(store_name, ticket, request, values))))
        if bridge.is_here():  # `run` would start at once, ahead of that post
            await asyncio.sleep(0)
    return await bridge.run(_put(store_name, ticket, request, values, begun))


async def abort(store_name: str, notices: list[Abort]) -> None:
    """Notices take their turn among the rank's parts, even if the caller has stopped waiting."""
    if not is_key(store_name):
        return
    sending: list[asyncio.Task[None]] = []
    bridge.post(lambda: sending.extend(bridge.spawn(_abort(store_name, each)) for each in notices))
    await bridge.run(asyncio.wait(sending, timeout=ABORT_SECONDS), cancellable=False)


async def _begin(
    store_name: str,
    ticket: int,
    request: Put,
    values: list[Outgoing],
    cut_short: _Begun | None = None,
) -> _Begun:
    """`cut_short` is the same put in a store that has stopped."""
    store_name = check_store_name(store_name)
    async with begin_order[store_name]:
        if cut_short is not None and not take_back(cut_short.notes):
            raise UnavailableError(
                f"store {store_name!r} stopped during this put, and a later put of the same key "
                "has overtaken it. Pass a higher version= on every rank."
            )
        while True:
            connection = None
            try:
                connection = await find(store_name)
                return await _number(connection, ticket, request, values)
            except StoreError as error:
                if _can_start_over(error, values):
                    continue
                # Now, as the rank's next put may find a store before its abort does.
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
    notes = [] if request.meshes is None else note_begun(store_name, secret, request, numbered)
    if numbered.warning:
        warnings.warn(numbered.warning, RuntimeWarning, 1)
    return _Begun(connection, numbered.wanted, notes)


def _can_start_over(error: StoreError, values: list[Outgoing]) -> bool:
    """Not a load: its other parts may be in the old store, and it would seem to have worked."""
    return isinstance(error, RestartError) and all(value.feed is None for value in values)


def end_job(connection: Connection, job: str) -> None:
    """From the client's loop: let what a job left pending give way, though this process lives."""
    connection.jobs.discard(job)
    connection.tell(EndJob(job))


def _report_ended_jobs(connection: Connection) -> None:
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
    """Runs from the start again on the successor of a store that stops under it."""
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
    started = time.monotonic()
    if begun:
        connection, wanted, _ = begun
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
    if connection.generations:  # these numbers are now known in the key's present generation
        for value, version in zip(values, versions, strict=True):
            connection.generations.pop((value.item.key, version), None)
    return versions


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


# Where this process's ranks stand in each key, for the store that may succeed this one.
#
# Parts without `version=` are matched by count, and only the store counts. If it restarts after
# rank 0 has put step 2 and before rank 1 has, its successor would pair rank 0's step 3 with rank
# 1's
# step 2. So a rank's first part in a new store says which version it last began in the old one, and
# the store matches only ranks that say the same. A part that the restart cut short is taken back,
# and put again in the new store.
#
# Everything here runs on the client's loop.


MAX_REMEMBERED = 65_536  # pairs of a rank and a key; those put longest ago are forgotten


class _Step(NamedTuple):
    secret: bytes  # of the store that counted it
    generation: int
    version: int  # or AFTER_FAILURE

    def origin(self) -> int:
        if self.version == AFTER_FAILURE:
            return AFTER_FAILURE
        return xxhash.xxh3_64_intdigest(repr(self).encode()) >> 1 | 1


# By meshes. An explicit version or a failure holds for all meshes, and is under None.
_Steps = dict[tuple[Shape, ...] | None, _Step]
_Name = tuple[str, Writer, str]  # of a store, a rank and a key
_steps: OrderedDict[_Name, _Steps] = OrderedDict()

Notes = list[tuple[_Name, _Steps, _Steps]]  # what one part changed: from what, and to what


def origins_of(store_name: str, secret: bytes, put: Put) -> Origins | None:
    """None unless `put` is the rank's first part of some key in this store."""
    if put.meshes is None:
        return None
    found = []
    for item in put.items:
        steps = _steps.get((store_name, put.writer, item.key))
        step = steps and (steps.get(put.meshes) or steps.get(None))
        found.append(step.origin() if step and step.secret != secret else 0)
    return Origins(found, stores.is_foreign(store_name)) if any(found) else None


def note_begun(store_name: str, secret: bytes, put: Put, numbered: Numbered) -> Notes:
    if not put.writer.job:
        return []  # its parts always carry a version
    meshes = put.meshes if put.version is None else None
    return [
        _note((store_name, put.writer, item.key), meshes, _Step(secret, generation, version))
        for item, generation, version in zip(
            put.items, numbered.generations, numbered.versions, strict=True
        )
    ]


def take_back(notes: Notes) -> bool:
    """Stand where the rank stood before a part. False if it has put or failed on a key since."""
    if any(_steps.get(name) is not after for name, _, after in notes):
        return False
    for name, before, _ in notes:
        _steps[name] = before
    return True


def note_failed(store_name: str, secret: bytes, writer: Writer, keys: list[str]) -> None:
    """`secret` is that of the store which is being told, or empty if there is none."""
    if writer.job and stores.was_found(store_name):  # before the first store, no rank can have put
        for key in keys:
            _note((store_name, writer, key), None, _Step(secret, 0, AFTER_FAILURE))


def _note(
    name: _Name, meshes: tuple[Shape, ...] | None, step: _Step
) -> tuple[_Name, _Steps, _Steps]:
    before = _steps.pop(name, {})
    after = _steps[name] = {None: step} if meshes is None else {**before, meshes: step}
    if len(_steps) > MAX_REMEMBERED:
        _steps.popitem(last=False)
    return name, before, after
