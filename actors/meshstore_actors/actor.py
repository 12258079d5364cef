"""What the service's Monarch actors have in common."""

import asyncio
import functools
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import uvloop
from monarch import config
from monarch.actor import Port, concurrent_endpoint, context

from meshstore_core.errors import InvalidValueError, error_to_data
from meshstore_core.messages.records import Address
from meshstore_core.messages.requests import Outcome
from meshstore_core.net import interfaces, sockets, tls
from meshstore_core.net.interfaces import Interface


def guarded_endpoint(method: Callable[..., Awaitable[Any]]) -> Any:
    """An endpoint that runs beside others and that no caller can harm. Call it through `ask`.

    Monarch fails an actor whose reply cannot be delivered or whose exception cannot be pickled,
    so replies are best effort and errors travel as data.
    """

    async def respond(self: Any, port: Port[Outcome[Any]], *args: Any) -> None:
        port.return_undeliverable = False
        try:
            outcome: Outcome[Any] = Outcome(await method(self, *args))
        except Exception as error:
            outcome = Outcome(None, error_to_data(error))
        port.send(outcome)

    functools.update_wrapper(respond, method, assigned=("__name__", "__qualname__", "__doc__"))
    del respond.__wrapped__  # type: ignore[attr-defined]  # Monarch must see the port parameter
    return concurrent_endpoint(respond, explicit_response_port=True)


def use_uvloop() -> None:
    """The bootstrap of the service's own processes."""
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())


def monarch_place() -> tuple[str, str | None]:
    """Monarch's scheme here, and the address at which other hosts reach it, if they do."""
    return interfaces.monarch_place(context().actor_instance.actor_id.addr)


def own_interface(given: Interface | None, store: Address) -> Interface | None:
    """Unless told otherwise, the service listens exactly as widely as the job that placed it."""
    interface = given
    if interface is None:
        host, bind = monarch_place()[1], interfaces.VARIABLES.bind
        if host and not os.environ.get(bind) and not sockets.is_own_address(host):
            raise InvalidValueError(
                f"Monarch reaches this host through {host}, which is no address of its own, as "
                "after monarch.actor.attach(). The store's connections cannot take that way. Run "
                "`meshstore serve` inside the cluster and call ts.connect in the actors; or, if "
                f"the hosts can reach each other, set {bind} here to this host's address."
            )
        interface = interfaces.from_environment(host)
    if interface is not None and tls.is_on() != store.controller.is_tls:
        has = "has" if tls.is_on() else "has no"
        raise InvalidValueError(
            f"host {socket.gethostname()} ({interface.advertise}) {has} TLS certificates, unlike "
            f"the process that started the store; set {tls.VARIABLES} on every host or on none"
        )
    return interface


def outlast_pauses() -> None:
    """Keep Monarch from ending this driver's processes while it is stopped, as by a debugger.

    Monarch takes a minute's silence for a driver's death. The setting holds for the whole job, so
    this is for jobs whose processes are all the driver's children, which end with it in any case.
    """
    # A value in Monarch's environment variable takes precedence over this one in any case.
    if config.get_global_config()["mesh_orphan_timeout"] == "1m":
        config.configure(mesh_orphan_timeout="1year")
