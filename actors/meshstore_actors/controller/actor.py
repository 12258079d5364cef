"""The controller's Monarch actor."""

import errno
import gc

from monarch.actor import Actor
from msgspec.structs import replace

from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Address, Endpoint, Settings

from ..actor import guarded_endpoint, monarch_interface
from .service import ControllerService


class Controller(Actor):
    @guarded_endpoint
    async def start(
        self, address: Address, settings: Settings, journal: list[str], restarts: int
    ) -> Endpoint:
        # The catalog is many small objects and makes almost no cycles.
        gc.set_threshold(100_000, 20, 20)
        wanted = address.controller
        if wanted.tcp is None and (interface := monarch_interface()[1]):
            wanted = replace(wanted, tcp=(interface, 0))
        self._service = ControllerService(address, settings, journal)
        if settings.metrics_port is not None:
            try:
                ip = wanted.tcp[0] if wanted.tcp else "127.0.0.1"
                self._service.serve_metrics(ip, settings.metrics_port, restarts)
            except OSError as error:
                if not restarts:  # a store that is running matters more than its metrics
                    raise InvalidValueError(
                        f"metrics_port={settings.metrics_port}: {error}"
                    ) from None
        try:
            return await self._service.start(wanted)
        except OSError as error:
            if restarts or error.errno != errno.EADDRINUSE or wanted.tcp is None:
                raise
        return await self._service.start(replace(wanted, tcp=(wanted.tcp[0], 0)))
