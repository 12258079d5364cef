"""What the controller and a volume have in common, whichever way their process was started."""

import os
from typing import Any, Protocol

from meshstore_core import host, signals, workers
from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Address
from meshstore_core.net import interfaces, sockets
from meshstore_core.net.interfaces import Interface


class Role:
    """The one object in a service process. The arguments say where Monarch listens, if it runs."""

    def __init__(self, monarch_scheme: str = "ipc", monarch_host: str | None = None) -> None:
        self.monarch_scheme = monarch_scheme
        self.reference = b""  # the pickled handle of the actor that holds this, if one does
        self._monarch_host = monarch_host

    def own_interface(self, given: Interface | None) -> Interface | None:
        """Return where this process listens for other hosts, or None if it serves only its own.

        Unless `given` or the environment says otherwise, that is the address that Monarch uses.
        The process is then reachable from just where the job that started it is.
        """
        if given is not None:
            return given
        default, bind = self._monarch_host, interfaces.VARIABLES.bind
        if default and not os.environ.get(bind) and not sockets.is_own_address(default):
            raise InvalidValueError(
                f"Monarch reaches this host through {default}, which is not one of its own "
                "addresses. That happens after monarch.actor.attach(), and the store's sockets "
                "cannot use that route. Run `meshstore serve` inside the cluster and call "
                "ts.connect in the actors. Or, if the hosts can reach each other directly, set "
                f"{bind} here to this host's address."
            )
        return interfaces.from_environment(default)


class Process(Protocol):
    """The driver's handle of a process that plays one role: a `Child` or an `ActorProcess`."""

    async def call(self, method: str, address: Address, *args: object) -> Any:
        """Await one of the role's methods there. Make one call at a time."""

    async def stop(self) -> None: ...


def prepare_process() -> None:
    signals.ignore_job_signals()
    host.use_the_jobs_cpus()
    workers.fit_to_cpus()
