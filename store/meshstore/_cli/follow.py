"""`meshstore follow`: keeps a `vllm serve` at the newest version of a key.

The weights never pass through this process. It pins a version, and tells the server over HTTP to
read that version from the store. The server is paused during the update.

The invariant: the server is resumed only while its weights are one whole version. After an update
that failed halfway it stays paused, until a later update succeeds.
"""

import asyncio
import http.client
import json
import signal
import time
import urllib.error
import urllib.parse
import urllib.request
from enum import StrEnum
from typing import Annotated, Any

import typer

from meshstore._api import keys, lifecycle
from meshstore._arguments import check_key, check_seconds
from meshstore._tensors.client import bridge
from meshstore._tensors.client.following import Mark, Watcher
from meshstore.integrations.vllm import UNCHANGED
from meshstore_core.errors import StoreError, UnavailableError

from .connecting import StoreAddress, StoreName, on_store
from .output import checking_flags, print_line, warn

CHECK_SECONDS = 2.0  # between checks of whether the server has restarted
RETRY_SECONDS = 0.5
REQUEST_SECONDS = 3600.0  # a pause waits for the longest generation

_SETUP_ADVICE = (
    "Start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config "
    '\'{"backend": "meshstore"}\', in an environment that has meshstore installed.'
)


class InFlight(StrEnum):
    WAIT = "wait"
    ABORT = "abort"
    KEEP = "keep"


class _RefusedError(StoreError):
    """The server answered with an error."""


class _NoAnswerError(UnavailableError):
    """The server is down, or went down during a request."""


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
    it. Start the server with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend":
    "meshstore"}'.

    The server is sent the store's address, which holds its secret, so use a trusted network.
    """
    with checking_flags():
        server = _VllmServer(vllm, in_flight, check_seconds("--timeout", timeout))
        wanted = {"key": check_key(key), "entry": entry}
    on_store(store, address, lambda name: _follow(name, wanted, server))


async def _follow(store_name: str, wanted: dict[str, Any], server: "_VllmServer") -> None:
    # The first signal lets an update finish, so that the server is not left paused. A second one
    # ends the process at once.
    stopping = asyncio.Event()

    def stop(number: int) -> None:
        stopping.set()
        asyncio.get_running_loop().remove_signal_handler(number)
        signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    key, seen = wanted["key"], None
    watcher = Watcher(store_name, key)
    while not stopping.is_set():
        try:
            if not await asyncio.to_thread(server.has_our_version):
                seen = None
            if (pinned := await bridge.run(watcher.pin_next(seen, CHECK_SECONDS))) is not None:
                try:
                    seen = await _update(store_name, wanted, server, watcher, pinned.mark)
                finally:
                    await bridge.run(pinned.release(), cancellable=False)
        except _NoAnswerError as error:
            seen = None
            server.tolerate_outage(error)
            await asyncio.sleep(RETRY_SECONDS)
    if server.has_mixed_weights:
        raise StoreError(
            f"{server.url} is left paused, as its last update failed halfway. Run "
            "`meshstore follow` again to give it a whole version."
        )


async def _update(
    store_name: str, wanted: dict[str, Any], server: "_VllmServer", watcher: Watcher, mark: Mark
) -> Mark | None:
    """Have the server load one version. Return the mark to wait beyond, or None for any version."""
    key, started = wanted["key"], time.monotonic()
    try:
        address = await lifecycle.address(store_name=store_name)
        await asyncio.to_thread(server.update, address, wanted | {"version": mark.version})
    except _NoAnswerError:
        raise
    except StoreError as error:
        # After a rollback, a number means two versions until the older one's last pin goes.
        has_two_meanings = f"version {mark.version} is ambiguous" in str(error)
        is_in_store = not has_two_meanings and await bridge.run(watcher.has(mark))
        if is_in_store and await _is_readable(store_name, key, mark.version):
            left = " The server is left paused." if server.has_mixed_weights else ""
            raise StoreError(f"{error}{left}") from None
        warn(f"version {mark.version} of {key} cannot be read, so waiting for a readable one")
        await asyncio.sleep(RETRY_SECONDS)
        return mark if is_in_store else None
    print_line(
        f"{server.url} has version {mark.version} of {key} ({time.monotonic() - started:.2f} s)"
    )
    return mark


async def _is_readable(store_name: str, key: str, version: int) -> bool:
    try:
        return not (await keys.stat(key, version=version, store_name=store_name)).lost
    except StoreError:
        return False


class _VllmServer:
    """A client for vLLM's weight-update routes. Its methods block."""

    def __init__(self, url: str, in_flight: InFlight, timeout: float) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.netloc:
            raise typer.BadParameter("write it as http://HOST:PORT", param_hint="--vllm")
        self.url = url.rstrip("/").removesuffix("/v1")
        self.has_mixed_weights = False
        self._in_flight = in_flight
        self._timeout = timeout
        self._silent_since: float | None = None
        self._version: str | None = None
        self._address: str | None = None
        # Proxies are bypassed, because one of the requests holds the store's secret.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def has_our_version(self) -> bool:
        """Return False if the server has restarted, or another client has updated it."""
        found = self._request("/weight_info", seconds=max(self._timeout, CHECK_SECONDS))
        if self._version is None or found.get("weight_version") == self._version:
            return True
        self._version = None
        return False

    def update(self, address: str, wanted: dict[str, Any]) -> None:
        """Pause the server, have it read the version that `wanted` names, and resume it."""
        if address != self._address or self._version is None:
            self._request("/init_weight_transfer_engine", {"init_info": {"address": address}})
            self._address = address
        # A server that is already paused may have been left with mixed weights by an earlier run.
        was_paused = self._request("/is_paused").get("is_paused")
        self.has_mixed_weights |= bool(was_paused)
        self._request(f"/pause?mode={self._in_flight}", {})
        had_mixed_weights = self.has_mixed_weights
        try:
            self._start()
            self.has_mixed_weights, self._version = True, None
            self._request("/update_weights", {"update_info": wanted})
        except _RefusedError as error:
            self.has_mixed_weights = had_mixed_weights or (
                self.has_mixed_weights and UNCHANGED not in str(error)
            )
            if not self.has_mixed_weights:
                self._request("/resume", {})
            raise
        self._request("/finish_weight_update", {"weight_version": str(wanted["version"])})
        self.has_mixed_weights, self._version = False, str(wanted["version"])
        self._request("/resume", {})

    def tolerate_outage(self, error: _NoAnswerError) -> None:
        """Warn at the start of an outage, and raise once it has lasted for `--timeout`."""
        self._version = None
        if self._silent_since is None:
            self._silent_since = time.monotonic()
            warn(f"{error}; trying again for {self._timeout:g} s")
        if time.monotonic() - self._silent_since >= self._timeout:
            raise UnavailableError(f"{error}. Giving up; --timeout sets how long to wait.")

    def _start(self) -> None:
        try:
            self._request("/start_weight_update", {})
        except _RefusedError as error:
            # If an earlier run was killed during an update, this one continues that update.
            if "already active" not in str(error):
                raise

    def _request(self, route: str, body: object = None, seconds: float = REQUEST_SECONDS) -> Any:
        """Send a GET, or a POST if there is a `body`, and return the JSON reply."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": "application/json"}
        )
        try:
            with self._opener.open(request, timeout=seconds) as response:
                text = response.read()
        except urllib.error.HTTPError as error:
            raise _RefusedError(self._refusal(route, error)) from None
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise _NoAnswerError(f"{self.url} does not answer: {reason}") from None
        self._silent_since = None
        if not isinstance(found := _parsed(text), dict):
            raise _RefusedError(f"{self.url} is not a vLLM server: {route} returned {text[:80]!r}")
        return found

    def _refusal(self, route: str, error: urllib.error.HTTPError) -> str:
        detail = _parsed(text := error.read())
        for field in ("error", "message", "detail"):
            detail = detail.get(field, detail) if isinstance(detail, dict) else detail
        reason = str(detail or text.decode(errors="replace")[:200] or error.reason)
        is_set_up_wrongly = error.code == 404 or "not configured" in reason or "init_info" in reason
        advice = f" {_SETUP_ADVICE}" if is_set_up_wrongly else ""
        return f"{self.url} refused {route} ({error.code}): {reason.rstrip('.')}.{advice}"


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
