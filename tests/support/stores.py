"""Short questions to a running store, and waits until it has reached some state."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import meshstore as ts
from meshstore_core import addresses
from meshstore_core.net import sockets
from support.waiting import eventually

# The `store` fixture runs a test once on each of these.
TRANSPORTS = os.environ.get("MESHSTORE_TEST_TRANSPORTS", "").split() or [
    "SharedMemory",
    "Stream",
    "MonarchRDMA",
    "MonarchRPC",
]


def run_in_new_loop(coroutine):
    """As `asyncio.run`, for a fixture that a test may ask for while its own loop is running."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


async def used_bytes(store):
    """The bytes that values take, over all volumes."""
    return (await ts.usage(store_name=store)).used_bytes


async def volume_pids(store):
    """The pid of each volume that is up, in order of rank."""
    return [volume.pid for volume in (await ts.usage(store_name=store)).volumes]


async def transports(store):
    """The name of the transport by which this process reaches each volume."""
    return [volume.transport for volume in (await ts.usage(store_name=store)).volumes]


async def controller_pid(store):
    """The pid of the controller, which must be on this host."""
    address = addresses.parse(await ts.address(store_name=store))
    with sockets.dial(address.controller.unix) as connection:
        return sockets.peer_pid(connection)


async def steps_in(store, key, **options):
    """The distinct elements of a tensor that its writers fill with the number of their step."""
    return (await ts.get(key, store_name=store, **options)).unique().tolist()


async def uses(store, nbytes):
    """Wait until the store's values take exactly `nbytes`, as memory is freed in the background."""

    async def has_that_size():
        return await used_bytes(store) == nbytes

    await eventually(has_that_size, 15)


async def settled(store, count, nbytes, without=None):
    """Wait until `count` volumes hold `nbytes` in all, and return their usage.

    `without` is the pid of a volume that must have been replaced by then.
    """
    volumes = []

    async def is_settled():
        volumes[:] = (await ts.usage(store_name=store)).volumes
        return (
            len(volumes) == count
            and without not in [volume.pid for volume in volumes]
            and sum(volume.used_bytes for volume in volumes) == nbytes
        )

    try:
        await eventually(is_settled, 90)
    except TimeoutError as error:
        error.add_note(f"The volumes were: {volumes}")
        raise
    return volumes
