"""The stores that this process drives, by name.

A store of children is kept on a thread of this module's. A store of Monarch actors is kept on the
loop of the actor in `job.py`, which lives in the driver too. Both kinds are listed here, so the
actors of a Monarch job also find a store that was started before that job.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from meshstore_core.addresses import store_label
from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Address

from .processes import Placed, StoreProcesses

Result = TypeVar("Result")

stores: dict[str, StoreProcesses] = {}

_loop: asyncio.AbstractEventLoop | None = None
_lock = threading.Lock()
_inherited: list[object] = []  # a parent process's objects, kept so that they are never finalized


async def start(store: StoreProcesses, volumes: Placed) -> Address:
    """Start a store's processes, and keep them on the running loop. A failure stops them all."""
    name = store.address.name
    if stores.setdefault(name, store) is not store:
        raise InvalidValueError(
            f"{store_label(name)} is already running. Use it as it is, or pass another store_name. "
            "To replace it and drop its data, call ts.shutdown on it first."
        )
    try:
        await store.start(volumes)
    except BaseException:
        # If it was shut down meanwhile, it is stopped already and a new store may have its name.
        store.check_not_ending()
        del stores[name]
        await store.stop()
        raise
    return store.address


async def stop(name: str) -> None:
    store = stores.pop(name, None)
    if store is None:
        return
    if store.is_of_children:
        await asyncio.shield(on_own_thread(store.stop()))
    else:
        await store.stop()


def addresses() -> list[Address]:
    return [store.address for store in list(stores.values()) if store.is_ready]


def on_own_thread(coroutine: Coroutine[Any, Any, Result]) -> asyncio.Future[Result]:
    """Run a coroutine on a thread that lasts as long as the process, and so as its children do."""
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.SelectorEventLoop()  # uvloop may crash a process that is exiting
            name = "meshstore-supervisor"
            threading.Thread(target=_loop.run_forever, name=name, daemon=True).start()
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _loop))


def _after_fork() -> None:
    global _loop, _lock
    _inherited.append((_loop, dict(stores)))
    stores.clear()
    _loop, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
