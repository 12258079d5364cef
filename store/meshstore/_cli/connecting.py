"""How a command reaches a running store."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer

from meshstore_core import addresses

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
    typer.Option(
        "--address", help="An address file, or its text. With neither flag, $MESHSTORE_ADDRESS."
    ),
]


def on_store(
    name: str | None, address: str | None, action: Callable[[str], Awaitable[Result]]
) -> Result:
    """Connect, and run `action` with the store's name. It never guesses between two stores."""
    if name is not None and address is not None:
        raise typer.BadParameter("pass it or --address, not both", param_hint="--store")
    if name is None and address is None:
        address = os.environ.get("MESHSTORE_ADDRESS") or None
    if address is not None:
        found = addresses.parse(address)
        name = found.name
        if addresses.file_named_by(address) is None:  # a pipe can be read only once
            address = addresses.to_text(found)
    elif name is None:
        name = _only_store()

    async def run() -> Result:
        await connect(address, store_name=name)
        return await action(name)

    return asyncio.run(run())


def _only_store() -> str:
    names = sorted({each.name for each in addresses.running()})
    if len(names) > 1:
        raise typer.BadParameter(f"several stores run; name one of {names}", param_hint="--store")
    return names[0] if names else DEFAULT_STORE
