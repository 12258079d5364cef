"""How a command reaches a running store."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer

from meshstore_actors import addresses

from .._api.lifecycle import connect
from .._arguments import DEFAULT_STORE

Result = TypeVar("Result")

StoreName = Annotated[
    str | None,
    typer.Option(
        "--store", help="The name of this user's store on this host, if there are several."
    ),
]
StoreAddress = Annotated[
    str | None,
    typer.Option("--address", envvar="MESHSTORE_ADDRESS", help="An address file, or its text."),
]


def on_store(
    name: str | None, address: str | None, action: Callable[[str], Awaitable[Result]]
) -> Result:
    """Connect, and run `action` with the store's name."""
    if name is None:
        running = [] if address else addresses.running()
        name = running[0].name if len(running) == 1 else DEFAULT_STORE

    async def run() -> Result:
        await connect(address, store_name=name)
        return await action(name)

    return asyncio.run(run())
