"""Runs a role in a Monarch actor, which may be on any host of the job."""

import asyncio
import contextlib
import functools
import os
import pickle
from collections.abc import Awaitable, Callable
from typing import Any

import uvloop
from monarch import config
from monarch._rust_bindings.monarch_hyperactor.host_mesh import BootstrapCommand
from monarch._src.actor.proc_mesh import _get_bootstrap_args
from monarch.actor import Actor, HostMesh, Port, concurrent_endpoint, context, this_host

from meshstore_core.errors import UnavailableError, error_to_data
from meshstore_core.handover import Recipient, seal
from meshstore_core.messages.records import Address
from meshstore_core.messages.requests import Outcome, ask
from meshstore_core.net import interfaces
from meshstore_core.signals import JOB_SIGNALS

from .role import Role, prepare_process

SHELL = "/bin/sh"
STOP_SECONDS = 5.0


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


class RoleActor(Actor):
    def __init__(self, role: type[Role]) -> None:
        self._role = role(*monarch_place())
        self._recipient = Recipient()

    @guarded_endpoint
    async def greet(self, own: "RoleActor") -> bytes:
        """Take this actor's own handle, and return the key to seal an address for."""
        self._role.reference = pickle.dumps(own)
        return self._recipient.public_key

    @guarded_endpoint
    async def call(self, method: str, *args: object) -> object:
        return await getattr(self._role, method)(*args)

    @guarded_endpoint
    async def call_with_address(self, method: str, sealed: bytes, *args: object) -> object:
        return await getattr(self._role, method)(self._recipient.open(sealed), *args)


class ActorProcess:
    """One actor in a proc mesh of its own, so that it can be replaced alone. See `role.Process`."""

    def __init__(self, name: str, role: type[Role], on: HostMesh | None) -> None:
        on = this_host() if on is None else on
        self._procs = on.spawn_procs(
            name=name, bootstrap=_bootstrap, bootstrap_command=shielded_command(on)
        )
        self._actor: Any = self._procs.spawn(name, RoleActor, role)
        # A call that reaches a stopped actor would fail the caller, so `stop` goes after it.
        self._calling = asyncio.Lock()
        self._is_stopping = False

    async def call(self, method: str, address: Address, *args: object) -> Any:
        sealed = seal(address, await ask(self._actor.greet, self._actor))
        async with self._calling:
            if self._is_stopping:
                raise UnavailableError("the process was stopped while it started")
            return await ask(self._actor.call_with_address, method, sealed, *args)

    async def stop(self) -> None:
        self._is_stopping = True
        with contextlib.suppress(TimeoutError):  # by then the call has long been delivered
            async with asyncio.timeout(STOP_SECONDS), self._calling:
                pass
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._procs.stop().as_asyncio(), STOP_SECONDS)


def _bootstrap() -> None:
    prepare_process()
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


def outlast_pauses() -> None:
    """Keep Monarch from ending the job's processes while the driver is paused, as in a debugger.

    Monarch assumes that a driver has died after a minute of silence. The setting applies to the
    whole job, so call this only where all its processes are children of the driver, which end with
    it in any case.
    """
    # A value in Monarch's environment variable takes precedence over this one in any case.
    if config.get_global_config()["mesh_orphan_timeout"] == "1m":
        config.configure(mesh_orphan_timeout="1year")
