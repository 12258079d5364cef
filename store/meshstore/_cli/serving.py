"""`meshstore serve` and `meshstore worker`: a store that outlives the jobs that use it."""

import asyncio
import contextlib
import ipaddress
import signal
import socket
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from meshstore_core import addresses
from meshstore_core.errors import InvalidValueError
from meshstore_core.net import sockets

from .._api.settings import check_certificates, checked_settings, checked_timeout
from .._arguments import DEFAULT_STORE, check_key, check_store_name
from .._process import open_monarch
from ..strategy import LocalRankStrategy
from ..transport import TransportType
from .address_file import checked_address_file, remove_secret, write_secret
from .errors import checking_flags
from .output import complain, count, say


class Scheme(StrEnum):
    ipc = "ipc"
    tcp = "tcp"
    tls = "tls"


Volumes = Annotated[int, typer.Option(min=1, help="How many volumes this host runs.")]
Monarch = Annotated[
    Scheme,
    typer.Option(help="Open Monarch itself to the network, as MonarchRPC and MonarchRDMA need."),
]


def serve(
    name: Annotated[str, typer.Option(help="The store's name.")] = DEFAULT_STORE,
    volumes: Volumes = 1,
    bind: Annotated[
        str | None, typer.Option(metavar="IP", help="Let other hosts in, at this host's address.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The controller's; 0 is any.")] = 0,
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
        ip = None if bind is None else _own_address(bind)
        if ip and port:
            _check_free(ip, port)
        _open_monarch(monarch, ip)
    if name in (each.name for each in addresses.running()):
        complain(f"another store here is named {name!r}, so only its address will find this one")
    if replicas > volumes:
        complain(f"until workers join, {count(volumes, 'volume')} cannot hold {replicas} copies")
    from meshstore_actors import launch

    async def run() -> None:
        stopped = _until_signalled()
        placed = await launch.place(volumes, None, None, ip)
        address = await launch.start(name, settings, seconds, placed, (ip, port) if ip else None)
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
        str | None, typer.Option(metavar="IP", help="By default, the one on the way to the store.")
    ] = None,
    monarch: Monarch = Scheme.ipc,
) -> None:
    """Add this host's memory to a store. Runs until interrupted, or until the store stops."""
    store = addresses.parse(address)
    addresses.check_protocol(store)
    tcp = store.controller.tcp
    with checking_flags():
        ip = _own_address(bind) if bind else sockets.route_to(*tcp) if tcp else None
        _open_monarch(monarch, ip)
    from meshstore_actors import launch

    async def run() -> None:
        stopped = _until_signalled()
        await launch.extend(store, await launch.place(volumes, None, None, ip), None)
        try:
            say(f"Joined store {store.name!r} with {count(volumes, 'volume')}.")
            ends = [stopped.wait(), launch.outlive(store)]
            await asyncio.wait(map(asyncio.create_task, ends), return_when=asyncio.FIRST_COMPLETED)
        finally:
            await launch.stop(store.name)

    asyncio.run(run())


def _open_monarch(scheme: Scheme, ip: str | None) -> None:
    if scheme is not Scheme.ipc:
        if ip is None:
            raise typer.BadParameter(f"{scheme} needs --bind", param_hint="--monarch")
        if scheme is Scheme.tls:
            check_certificates()
        open_monarch(scheme.value, ip)


def _until_signalled() -> asyncio.Event:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    return stopped


def _own_address(bind: str) -> str:
    try:
        ip = str(socket.getaddrinfo(bind, 0, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise InvalidValueError(f"--bind {bind} is no address: {error}") from None
    if ipaddress.ip_address(ip).is_unspecified:
        raise InvalidValueError("--bind is also what other hosts dial, so name this host's address")
    _check_free(ip, 0)
    return ip


def _check_free(ip: str, port: int) -> None:
    try:
        socket.create_server((ip, port), family=sockets.family(ip)).close()
    except OSError as error:
        raise InvalidValueError(f"cannot listen on {ip}:{port}: {error.strerror}") from None
