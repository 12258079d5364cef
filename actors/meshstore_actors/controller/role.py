"""The controller's role, whose only job is to start a `ControllerService`."""

import errno
import gc
import os
import socket

from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Address, Endpoint, Settings
from meshstore_core.net.interfaces import Interface, cannot_listen

from ..role import Role
from .service import ControllerService


class Controller(Role):
    async def start(
        self,
        address: Address,
        given: Interface | None,
        port: int,
        settings: Settings,
        journal: list[str],
        restarts: int,
    ) -> tuple[Endpoint, int]:
        """Start serving, and return the endpoint and the pid. A `port` of 0 means any."""
        # Collect rarely: the catalog is many small objects, and makes almost no cycles.
        gc.set_threshold(100_000, 20, 20)
        interface = self.own_interface(given)
        self._service = service = ControllerService(address, settings, journal)
        if settings.metrics_port is not None:
            try:
                ip = interface.bind if interface else "127.0.0.1"
                service.serve_metrics(ip, settings.metrics_port, restarts)
            except OSError as error:
                if not restarts:  # a store that is running matters more than its metrics
                    raise InvalidValueError(
                        f"cannot serve metrics on metrics_port={settings.metrics_port}: {error}"
                    ) from None
        # Take the TCP port before opening the Unix socket. Once that socket answers, the supervisor
        # considers this controller healthy. A restarted one must keep its port, as clients have it
        # in their addresses.
        listening = interface and _listen(interface, port, may_move=not restarts)
        endpoint = await service.start(address.controller.unix)
        if interface and listening:
            is_tls = address.controller.is_tls
            endpoint = service.server.open_to_hosts(listening, interface.advertise, is_tls)
        return endpoint, os.getpid()


def _listen(interface: Interface, port: int, may_move: bool) -> socket.socket:
    if port:
        try:
            return interface.listen(port)
        except OSError as error:
            if not may_move or error.errno != errno.EADDRINUSE:
                raise cannot_listen(interface.bind, port, error) from None
    return interface.listen_on_free_port()
