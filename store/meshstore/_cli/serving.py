"""`meshstore serve` and `meshstore worker`: a store that outlives the jobs that use it."""

import asyncio
import contextlib
import os
import signal
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from meshstore_core import addresses
from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Address
from meshstore_core.net import interfaces, sockets
from meshstore_core.net.interfaces import FLAGS, VARIABLES, Interface

from .._api.settings import check_monarch_scheme, checked_settings, checked_timeout
from .._arguments import DEFAULT_STORE, check_key, check_store_name
from .._client.joined import Joined
from .._process import open_monarch
from ..strategy import LocalRankStrategy
from ..transport import TransportType
from .output import checking_flags, complain, count, say


class Scheme(StrEnum):
    ipc = "ipc"
    tcp = "tcp"
    tls = "tls"


Volumes = Annotated[int, typer.Option(min=1, help="How many volumes this host runs.")]
Monarch = Annotated[
    Scheme,
    typer.Option(help="Open Monarch itself to the network, as MonarchRPC and MonarchRDMA need."),
]
Advertise = Annotated[
    str | None,
    typer.Option(
        metavar="HOST",
        envvar=VARIABLES.advertise,
        help="What other hosts dial, if not the --bind address.",
    ),
]
Ports = Annotated[
    str | None,
    typer.Option(
        metavar="FIRST-LAST",
        envvar=VARIABLES.ports,
        help="Listen only on these, one for each process. By default, on any.",
    ),
]


def serve(
    name: Annotated[str, typer.Option(help="The store's name.")] = DEFAULT_STORE,
    volumes: Volumes = 1,
    bind: Annotated[
        str | None,
        typer.Option(
            metavar="IP", envvar=VARIABLES.bind, help="Let other hosts in, at this address."
        ),
    ] = None,
    advertise: Advertise = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The controller's; 0 is any.")] = 0,
    ports: Ports = None,
    address_file: Annotated[
        Path | None, typer.Option(help="Also write the address, with its secret, here.")
    ] = None,
    capacity: Annotated[str | None, typer.Option(help='Per volume, as "8GiB".')] = None,
    reserve: Annotated[str, typer.Option(help="Per volume, to fault in now.")] = "0",
    replicas: Annotated[int, typer.Option(min=1, help="Copies of each value.")] = 1,
    timeout: Annotated[float, typer.Option(help="Seconds without progress for a call.")] = 60.0,
    metrics_port: Annotated[int | None, typer.Option(help="Serve Prometheus metrics here.")] = None,
    transport: Annotated[TransportType, typer.Option(case_sensitive=False)] = TransportType.Unset,
    monarch: Monarch = Scheme.ipc,
) -> None:
    """Run a store until interrupted. Jobs reach it with ts.connect."""
    with checking_flags():
        settings = checked_settings(
            LocalRankStrategy(transport), capacity, reserve, replicas, metrics_port
        )
        name = check_store_name(check_key(name, "--name"))
        seconds = checked_timeout(timeout)
        copy = address_file and checked_address_file(address_file)
        if port and bind is None:
            raise typer.BadParameter("a port needs --bind", param_hint="--port")
        interface = interfaces.checked_interface(bind, advertise, ports, None, FLAGS)
        if interface and port:
            interfaces.check_free(interface, port)
        _prepare(monarch, interface)
    if name in (each.name for each in addresses.running()):
        complain(f"another store here is named {name!r}, so only its address will find this one")
    if replicas > volumes:
        complain(f"until workers join, {count(volumes, 'volume')} cannot hold {replicas} copies")
    from meshstore_actors import launch

    launch.outlast_pauses()

    async def run() -> None:
        stopped = _until_signalled()
        placed = await launch.place(volumes, None, None, interface)
        address = await launch.start(name, settings, seconds, placed, interface, port)
        cleanup = contextlib.ExitStack()
        try:
            if copy is not None:
                write_secret(copy, address)
                cleanup.callback(remove_secret, copy, address)
            where = copy or addresses.file_of(address)
            say(f"Store {name!r} is ready. Its address is in {where}")
            await stopped.wait()
        finally:
            await launch.stop(name)
            cleanup.close()

    asyncio.run(run())


def worker(
    address: Annotated[
        str, typer.Argument(help="A copy of the store's address file, or its text.")
    ],
    volumes: Volumes = 1,
    bind: Annotated[
        str | None,
        typer.Option(
            metavar="IP", envvar=VARIABLES.bind, help="By default, the one on the way to the store."
        ),
    ] = None,
    advertise: Advertise = None,
    ports: Ports = None,
    monarch: Monarch = Scheme.ipc,
) -> None:
    """Add this host's memory to a store. Runs until interrupted, or until the store stops.

    It joins a store that restarts at once, if it was given an address file which that writes too.
    """
    joined = Joined.by_address(address)
    addresses.check_protocol(joined.address)
    tcp = joined.address.controller.tcp
    with checking_flags():
        default = sockets.route_to(*tcp)[0] if tcp and not bind else None
        interface = interfaces.checked_interface(bind, advertise, ports, default, FLAGS)
        _prepare(monarch, interface)
    from meshstore_actors import launch

    launch.outlast_pauses()

    async def run() -> None:
        stopping = asyncio.create_task(_until_signalled().wait())
        while not stopping.done():
            store = joined.address
            await launch.extend(store, await launch.place(volumes, None, None, interface), None)
            try:
                say(f"Joined store {store.name!r} with {count(volumes, 'volume')}.")
                outliving = asyncio.create_task(launch.outlive(store, joined.move_on))
                await asyncio.wait([stopping, outliving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await launch.stop(store.name)
            if not (outliving.done() and outliving.result()):
                return

    asyncio.run(run())


def _prepare(scheme: Scheme, interface: Interface | None) -> None:
    """Set this process up to be a driver."""
    sockets.raise_limit()
    if scheme is Scheme.ipc:
        return
    if interface is None:
        raise typer.BadParameter(f"{scheme} needs --bind", param_hint="--monarch")
    if interfaces.is_wildcard(interface.bind):
        raise typer.BadParameter(
            "Monarch tells others the address that it listens on, so --bind must name one",
            param_hint="--monarch",
        )
    check_monarch_scheme(scheme.value)
    open_monarch(scheme.value, interface.bind)


def _until_signalled() -> asyncio.Event:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    return stopped


# `serve --address-file`: a copy of the address, which holds the store's secret.


def checked_address_file(given: Path) -> Path:
    """Only an earlier address is ever replaced."""
    path = Path(os.path.expanduser(given))
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.exists() and not (path.is_file() and _start_of(path) in ("", addresses.SCHEME)):
            raise InvalidValueError(f"{path} exists and is no address file; name another")
    except OSError as error:
        raise InvalidValueError(f"cannot write {path}: {error.strerror}") from None
    return path


def _start_of(path: Path) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(addresses.SCHEME))


def write_secret(path: Path, address: Address) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            fd, draft = tempfile.mkstemp(dir=folder)  # this user's alone
            with open(fd, "w") as file:
                file.write(addresses.to_text(address) + "\n")
            os.replace(draft, path)
    except OSError as error:
        raise InvalidValueError(f"cannot write {path}: {error.strerror}") from None


def remove_secret(path: Path, address: Address) -> None:
    with contextlib.suppress(OSError, InvalidValueError):
        if addresses.parse(str(path)) == address:  # a successor may have put its own there
            path.unlink()
