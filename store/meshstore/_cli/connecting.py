"""The `--store` and `--address` options, and how a command connects to the store they name."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer

from meshstore._api.lifecycle import connect
from meshstore._arguments import DEFAULT_STORE
from meshstore_core import addresses

Result = TypeVar("Result")

ADDRESS_VARIABLE = "MESHSTORE_ADDRESS"


def refuse_address_text(given: str | None) -> str | None:
    if given is not None and addresses.SCHEME in given:
        raise typer.BadParameter(
            "an address's text holds the store's secret, and other users can read a command line. "
            f"Pass the path of a file with that text, or put the text in ${ADDRESS_VARIABLE}."
        )
    return given


StoreName = Annotated[
    str | None,
    typer.Option(
        "--store",
        help="The name of one of your stores on this host. Needed only if several are running.",
    ),
]
StoreAddress = Annotated[
    str | None,
    typer.Option(
        "--address",
        callback=refuse_address_text,
        help="The store's address file. With neither this nor --store, "
        "$MESHSTORE_ADDRESS is used if it is set.",
    ),
]


def on_store(
    name: str | None, address: str | None, action: Callable[[str], Awaitable[Result]]
) -> Result:
    """Connect to a store, and run `action` with its name.

    With neither option it uses `MESHSTORE_ADDRESS`, or else this user's only store on this host. If
    there are several it refuses, because a command such as `rm` must not guess.
    """
    if name is not None and address is not None:
        raise typer.BadParameter("pass either --store or --address, not both", param_hint="--store")
    if name is None and address is None:
        address = os.environ.get(ADDRESS_VARIABLE) or None
    if address is not None:
        parsed = addresses.parse(address)
        name = parsed.name
        if addresses.file_named_by(address) is None:  # a pipe can be read only once
            address = addresses.to_text(parsed)
    elif name is None:
        name = _only_store()

    async def run() -> Result:
        await connect(address, store_name=name)
        return await action(name)

    return asyncio.run(run())


def _only_store() -> str:
    names = sorted({running.name for running in addresses.running()})
    if len(names) > 1:
        raise typer.BadParameter(
            f"several stores are running; choose one of {names}", param_hint="--store"
        )
    return names[0] if names else DEFAULT_STORE
