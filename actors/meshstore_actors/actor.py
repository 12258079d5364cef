"""What the service's Monarch actors have in common."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any

import uvloop
from monarch import config
from monarch._rust_bindings.monarch_hyperactor.host_mesh import BootstrapCommand
from monarch._src.actor.proc_mesh import _get_bootstrap_args
from monarch.actor import HostMesh, Port, concurrent_endpoint, context, this_host

from meshstore_core.errors import InvalidValueError, error_to_data
from meshstore_core.messages.requests import Outcome
from meshstore_core.net import interfaces, sockets
from meshstore_core.net.interfaces import Interface
from meshstore_core.signals import JOB_SIGNALS

SHELL = "/bin/sh"


def guarded_endpoint(method: Callable[..., Awaitable[Any]]) -> Any:
    """Make a concurrent Monarch endpoint that cannot fail its actor. Call it through `ask`.

    Monarch fails an actor whose reply cannot be delivered, or whose exception cannot be pickled. So
    this drops undeliverable replies, and sends errors as data.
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
    """Install uvloop. Monarch calls this as each of the service's processes starts."""
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())


def shielded_command(on: HostMesh) -> BootstrapCommand | None:
    """Return Monarch's command for a process, changed to ignore `JOB_SIGNALS` while Python starts.

    It is None, for Monarch's own, on any other host: the path of its Python is not known here.
    """
    here = this_host().flatten("rank").slice(rank=0)
    if not os.path.exists(SHELL) or on not in (here, this_host()):
        return None
    program, arguments, environment = _get_bootstrap_args()
    numbers = " ".join(str(number.value) for number in JOB_SIGNALS)
    script = f'trap "" {numbers}; exec "$0" "$@"'
    return BootstrapCommand(SHELL, None, ["-c", script, program, *(arguments or ())], environment)


def monarch_place() -> tuple[str, str | None]:
    """Return Monarch's transport here, and this host's address in it (None for "ipc")."""
    return interfaces.monarch_place(context().actor_instance.actor_id.addr)


def own_interface(given: Interface | None) -> Interface | None:
    """Return where this process listens for other hosts, or None if it serves only its own.

    Unless `given` or the environment says otherwise, the service listens on the address that
    Monarch uses. It is then reachable from just where the job that started it is.
    """
    interface = given
    if interface is None:
        host, bind = monarch_place()[1], interfaces.VARIABLES.bind
        if host and not os.environ.get(bind) and not sockets.is_own_address(host):
            raise InvalidValueError(
                f"Monarch reaches this host through {host}, which is not one of its own addresses. "
                "That happens after monarch.actor.attach(), and the store's sockets cannot use "
                "that route. Run `meshstore serve` inside the cluster and call ts.connect in the "
                f"actors. Or, if the hosts can reach each other directly, set {bind} here to this "
                "host's address."
            )
        interface = interfaces.from_environment(host)
    return interface


def outlast_pauses() -> None:
    """Keep Monarch from ending the job's processes while the driver is paused, as in a debugger.

    Monarch assumes that a driver has died after a minute of silence. The setting applies to the
    whole job, so call this only where all its processes are children of the driver, which end with
    it in any case.
    """
    # A value in Monarch's environment variable takes precedence over this one in any case.
    if config.get_global_config()["mesh_orphan_timeout"] == "1m":
        config.configure(mesh_orphan_timeout="1year")
