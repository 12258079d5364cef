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
from msgspec.structs import replace

from meshstore._api.lifecycle import stop_started
from meshstore._api.settings import check_monarch_scheme, checked_settings, checked_timeout
from meshstore._arguments import DEFAULT_STORE, check_key, check_store_name
from meshstore._process import open_monarch
from meshstore._tensors.client.joined import Joined
from meshstore.strategy import LocalRankStrategy
from meshstore.transport import TransportType
from meshstore_core import addresses
from meshstore_core.addresses import store_label
from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Address
from meshstore_core.net import interfaces, sockets
from meshstore_core.net.interfaces import FLAGS, VARIABLES, Interface
from meshstore_core.storage.access import checked_place

from .connecting import ADDRESS_VARIABLE, refuse_address_text
from .output import checking_flags, count, print_error, print_line


class Scheme(StrEnum):
    ipc = "ipc"
    tcp = "tcp"
    tls = "tls"


Volumes = Annotated[
    int, typer.Option(min=1, help="How many volumes to run on this host. Each is a process.")
]
Monarch = Annotated[
    Scheme,
    typer.Option(
        help="Monarch's own transport. Use tcp or tls only if the MonarchRPC or MonarchRDMA "
        "transport must work between hosts. tcp is neither encrypted nor authenticated, and tls "
        "needs Monarch's certificates."
    ),
]
Advertise = Annotated[
    str | None,
    typer.Option(
        metavar="HOST",
        envvar=VARIABLES.advertise,
        help="The name or address that other hosts connect to, if it differs from --bind.",
    ),
]
Ports = Annotated[
    str | None,
    typer.Option(
        metavar="FIRST-LAST",
        envvar=VARIABLES.ports,
        help="Listen only on ports in this range. Each process takes one. By default, any free "
        "port is used.",
    ),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FOLDER_OR_URL",
        help="Let these volumes save and load below this folder or bucket's URL, with this "
        "process's rights and cloud keys, for anyone who has the secret. May be repeated. "
        "Elsewhere the client moves the bytes itself, which is slower.",
    ),
]


def serve(
    name: Annotated[
        str,
        typer.Option(help="The store's name, if it is not the default one.", show_default=False),
    ] = DEFAULT_STORE,
    volumes: Volumes = 1,
    bind: Annotated[
        str | None,
        typer.Option(
            metavar="IP",
            envvar=VARIABLES.bind,
            help="Accept connections from other hosts at this address of this host.",
        ),
    ] = None,
    advertise: Advertise = None,
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, help="The controller's port, which needs --bind. 0 picks a free one."
        ),
    ] = 0,
    ports: Ports = None,
    address_file: Annotated[
        Path | None,
        typer.Option(
            help="Also write the store's address to this file. It holds the store's secret, so "
            "keep it private."
        ),
    ] = None,
    capacity: Annotated[
        str | None,
        typer.Option(
            help='The most that each volume may store, such as "8GiB". By default the volumes '
            "share 75% of the memory of this host or container."
        ),
    ] = None,
    reserve: Annotated[
        str,
        typer.Option(
            help='Memory for each volume to fault in at the start and keep, such as "2GiB". It '
            "makes the first put as fast as later ones."
        ),
    ] = "0",
    replicas: Annotated[
        int,
        typer.Option(
            min=1, help="How many copies of each value to keep, on different hosts where possible."
        ),
    ] = 1,
    timeout: Annotated[
        float, typer.Option(help="Fail a call after this many seconds without progress.")
    ] = 60.0,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            help="Serve Prometheus metrics on this port. They name keys only with "
            "MESHSTORE_METRICS_KEYS=1."
        ),
    ] = None,
    transport: Annotated[
        TransportType,
        typer.Option(
            case_sensitive=False,
            help="How clients move data. Unset uses shared memory on the same host, and "
            "Stream between hosts.",
        ),
    ] = TransportType.Unset,
    monarch: Monarch = Scheme.ipc,
    allow: Allow = None,
) -> None:
    """Run a store until it is interrupted.

    Jobs join it with ts.connect(), and it keeps their data when they end. Without --bind, only
    processes on this host can reach it.
    """
    with checking_flags():
        settings = checked_settings(
            LocalRankStrategy(transport), capacity, reserve, replicas, metrics_port
        )
        settings = replace(settings, is_standing=True)
        allowed = tuple(map(checked_place, allow or ()))
        name = check_store_name(check_key(name, "--name"))
        seconds = checked_timeout(timeout)
        copy = address_file and _checked_address_file(address_file)
        if port and bind is None:
            raise typer.BadParameter("a port needs --bind", param_hint="--port")
        interface = interfaces.checked_interface(bind, advertise, ports, None, FLAGS)
        if interface and port:
            interfaces.check_free(interface, port)
        _prepare_process(monarch, interface)
    if name in (running.name for running in addresses.running()):
        print_error(
            f"{store_label(name)} already runs on this host, so jobs must connect to this one by "
            "its address. To avoid that, choose another --name."
        )
    if replicas > volumes:
        print_error(
            f"{count(volumes, 'volume')} cannot hold {replicas} copies of each value. Raise "
            "--volumes, or add volumes with `meshstore worker`."
        )
    from meshstore_actors import launch

    async def run() -> None:
        stopped = _until_signalled()
        placed = await launch.place(volumes, None, None, interface, allowed)
        address = await launch.start(name, settings, seconds, placed, interface, port)
        cleanup = contextlib.ExitStack()
        try:
            if copy is not None:
                _write_address_file(copy, address)
                cleanup.callback(_remove_address_file, copy, address)
            where = copy or addresses.file_of(address)
            called = "The store" if name == DEFAULT_STORE else f"Store {name!r}"
            print_line(f"{called} is ready. Its address is in {where}")
            await stopped.wait()
        finally:
            await stop_started(name)
            cleanup.close()

    asyncio.run(run())


def worker(
    address: Annotated[
        str | None,
        typer.Argument(
            callback=refuse_address_text,
            help="The store's address file, or a copy of it. By default, $MESHSTORE_ADDRESS.",
        ),
    ] = None,
    volumes: Volumes = 1,
    bind: Annotated[
        str | None,
        typer.Option(
            metavar="IP",
            envvar=VARIABLES.bind,
            help="The address of this host to listen on. By default, the one from which it reaches "
            "the store.",
        ),
    ] = None,
    advertise: Advertise = None,
    ports: Ports = None,
    monarch: Monarch = Scheme.ipc,
    allow: Allow = None,
) -> None:
    """Add this host's memory to a running store.

    It runs until it is interrupted or the store stops. If ADDRESS is a file, and a restarted store
    promptly writes its new address to that file, the worker joins the new store.
    """
    address = address or os.environ.get(ADDRESS_VARIABLE)
    if not address:
        raise typer.BadParameter(f"pass the store's address file, or set {ADDRESS_VARIABLE}")
    joined = Joined.by_address(address)
    addresses.check_protocol(joined.address)
    tcp = joined.address.controller.tcp
    with checking_flags():
        allowed = tuple(map(checked_place, allow or ()))
        default = sockets.route_to(*tcp)[0] if tcp and not bind else None
        interface = interfaces.checked_interface(bind, advertise, ports, default, FLAGS)
        _prepare_process(monarch, interface)
    from meshstore_actors import launch

    async def run() -> None:
        stopping = asyncio.create_task(_until_signalled().wait())
        while not stopping.done():
            store = joined.address
            placed = await launch.place(volumes, None, None, interface, allowed)
            await launch.extend(store, placed, None)
            try:
                print_line(f"Joined {store_label(store.name)} with {count(volumes, 'volume')}.")
                outliving = asyncio.create_task(launch.outlive(store, joined.move_on))
                await asyncio.wait([stopping, outliving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await stop_started(store.name)
            if not (outliving.done() and outliving.result()):
                return

    asyncio.run(run())


def _prepare_process(scheme: Scheme, interface: Interface | None) -> None:
    """Raise the limit on open files, and open Monarch to the network if `--monarch` asks."""
    sockets.raise_limit()
    if scheme is Scheme.ipc:
        return
    if interface is None:
        raise typer.BadParameter(f"{scheme} needs --bind", param_hint="--monarch")
    if interfaces.is_wildcard(interface.bind):
        raise typer.BadParameter(
            "Monarch tells other hosts the address that it listens on, so --bind must be one "
            "address of this host and not a wildcard",
            param_hint="--monarch",
        )
    check_monarch_scheme(scheme.value)
    open_monarch(scheme.value, interface.bind)
    from meshstore_actors import launch

    launch.outlast_pauses()


def _until_signalled() -> asyncio.Event:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    return stopped


def _checked_address_file(given: Path) -> Path:
    """Check that `--address-file` can be written, and holds nothing but an earlier address."""
    path = Path(os.path.expanduser(given))
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.exists() and not (path.is_file() and _start_of(path) in ("", addresses.SCHEME)):
            raise InvalidValueError(
                f"{path} exists and is not an address file; choose another path"
            )
    except OSError as error:
        raise InvalidValueError(f"cannot write {path}: {error.strerror}") from None
    return path


def _start_of(path: Path) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(addresses.SCHEME))


def _write_address_file(path: Path, address: Address) -> None:
    """Write the address atomically. It holds the store's secret, so only this user may read it."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            fd, draft = tempfile.mkstemp(dir=folder)  # with mode 0600
            with open(fd, "w") as file:
                file.write(addresses.to_text(address) + "\n")
            os.replace(draft, path)
    except OSError as error:
        raise InvalidValueError(f"cannot write {path}: {error.strerror}") from None


def _remove_address_file(path: Path, address: Address) -> None:
    with contextlib.suppress(OSError, InvalidValueError):
        if addresses.parse(str(path)) == address:  # a newer store may have written its own
            path.unlink()
