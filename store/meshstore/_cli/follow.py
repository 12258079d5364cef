"""`meshstore follow`: keeps a `vllm serve` at the newest version of a key.

The weights never pass through this process. It pins each new version, and has the server read it.
"""

import asyncio
import signal
import time
from enum import StrEnum
from typing import Annotated

import typer

from meshstore._api import keys
from meshstore._arguments import check_key, check_seconds
from meshstore._tensors.client import bridge
from meshstore._tensors.client.following import Mark, Watcher
from meshstore.integrations.vllm.server import RETRY_SECONDS, NoAnswerError, RefusedError, Server
from meshstore_core.errors import StoreError

from .connecting import StoreAddress, StoreName, on_store
from .output import checking_flags, print_line, warn

CHECK_SECONDS = 2.0  # between checks of whether the server has restarted


class InFlight(StrEnum):
    WAIT = "wait"
    ABORT = "abort"
    KEEP = "keep"


def follow(
    key: Annotated[
        str, typer.Argument(help="The key under which the trainer puts its state dict.")
    ],
    vllm: Annotated[
        str, typer.Option(metavar="URL", help="The vLLM server's URL, as http://HOST:PORT.")
    ],
    entry: Annotated[
        str | None, typer.Option(help='Load only this subtree of the state dict, such as "model".')
    ] = None,
    in_flight: Annotated[
        InFlight,
        typer.Option(
            help="What an update does with running requests: wait for them to finish, abort them, "
            "or keep them running on the new weights."
        ),
    ] = InFlight.WAIT,
    timeout: Annotated[
        float, typer.Option(help="Seconds to wait for a server that does not answer.")
    ] = 60.0,
    store: StoreName = None,
    address: StoreAddress = None,
) -> None:
    """Keep a vLLM server at the newest version of a key.

    For each new version, it pauses the server, has it read the weights from the store, and resumes
    it. Start the server with VLLM_SERVER_DEV_MODE=1, --weight-transfer-config '{"backend":
    "meshstore"}', and MESHSTORE_ADDRESS set to the store's address file.
    """
    with checking_flags():
        server = Server(vllm, check_seconds("--timeout", timeout), in_flight)
        key = check_key(key)
    on_store(store, address, lambda name: _Following(name, key, entry, server).run())


class _Following:
    def __init__(self, store_name: str, key: str, entry: str | None, server: Server) -> None:
        self._store_name, self._key, self._entry = store_name, key, entry
        self._server = server
        self._watcher = Watcher(store_name, key)
        self._given: Mark | None = None  # the version that the server has
        self._seen: Mark | None = None  # that one, or a later one that cannot be read
        self._is_held = False

    async def run(self) -> None:
        stopping = _stop_on_signal()
        while not stopping.is_set():
            try:
                await self._step()
            except NoAnswerError as error:
                self._given = self._seen = None
                if await asyncio.to_thread(self._server.tolerate_outage, error):
                    warn(f"{error}; trying again")
        if self._server.is_left_paused:
            raise StoreError(
                f"{self._server.url} is left paused, as its last update failed halfway. Run "
                "`meshstore follow` again to give it a whole version."
            )

    async def _step(self) -> None:
        was_held, self._is_held = self._is_held, await asyncio.to_thread(self._server.is_held)
        if self._is_held:
            if not was_held:
                print_line(f"{self._server.url} is paused or asleep, so waiting for it")
            self._given = self._seen = None  # a deep sleep discards the weights
            await asyncio.sleep(RETRY_SECONDS)
            return
        if self._given is not None and not await asyncio.to_thread(self._server.has, self._given):
            self._given = self._seen = None
        pinned = await bridge.run(self._watcher.pin_next(self._seen, CHECK_SECONDS))
        if pinned is not None:
            try:
                await self._update(pinned.mark)
            finally:
                await bridge.run(pinned.release(), cancellable=False)

    async def _update(self, mark: Mark) -> None:
        what, started = f"version {mark.version} of {self._key}", time.monotonic()
        try:
            if await asyncio.to_thread(self._server.update, self._key, mark, self._entry):
                self._given = self._seen = mark
                print_line(f"{self._server.url} has {what} ({time.monotonic() - started:.2f} s)")
        except RefusedError as error:
            # After a rollback, a number means two versions until the older one's last pin goes.
            has_two_meanings = f"version {mark.version} is ambiguous" in str(error)
            is_in_store = not has_two_meanings and await bridge.run(self._watcher.has(mark))
            if is_in_store and await self._is_readable(mark):
                raise
            warn(f"{what} cannot be read, so waiting for a readable one")
            self._seen = mark if is_in_store else None
            if self._server.is_left_paused:
                self._given = None
            await asyncio.sleep(RETRY_SECONDS)

    async def _is_readable(self, mark: Mark) -> bool:
        try:
            status = await keys.stat(self._key, version=mark.version, store_name=self._store_name)
        except StoreError:
            return False
        return not status.lost


def _stop_on_signal() -> asyncio.Event:
    """The first signal lets an update finish, so the server is not left paused. A second kills."""
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop(number: int) -> None:
        stopping.set()
        loop.remove_signal_handler(number)
        signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, number)
    return stopping
