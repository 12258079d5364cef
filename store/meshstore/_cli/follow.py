"""`meshstore follow`: keeps a `vllm serve` at the newest version of a key.

The weights never pass through this process. It pins a version, and tells the server over HTTP to
read that from the store. The server is paused meanwhile, and is resumed only while its weights are
one whole version.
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

from meshstore_core.errors import StoreError, UnavailableError

from .._api import keys, lifecycle
from .._arguments import check_key, check_seconds
from .._client import bridge
from .._client.following import Mark, Watcher
from .._vllm import UNCHANGED
from .connecting import StoreAddress, StoreName, on_store
from .output import checking_flags, say, warn

CHECK_SECONDS = 2.0  # between looks at whether the server has restarted
RETRY_SECONDS = 0.5
REQUEST_SECONDS = 3600.0  # a pause waits for the longest generation

_SERVER_NEEDS = (
    "Start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config "
    '\'{"backend": "meshstore"}\', where meshstore is installed.'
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
    key: Annotated[str, typer.Argument(help="The state dict that the trainer puts.")],
    vllm: Annotated[str, typer.Option(metavar="URL", help="The server, as http://HOST:PORT.")],
    entry: Annotated[str | None, typer.Option(help="A subtree, such as model.")] = None,
    in_flight: Annotated[
        InFlight, typer.Option(help="What an update does with running requests.")
    ] = InFlight.WAIT,
    timeout: Annotated[
        float, typer.Option(help="Seconds to wait for a server that does not answer.")
    ] = 60.0,
    store: StoreName = None,
    address: StoreAddress = None,
) -> None:
    """Keep a vLLM server at the newest version of a key."""
    with checking_flags():
        server = _Server(vllm, in_flight, check_seconds("--timeout", timeout))
        wanted = {"key": check_key(key), "entry": entry}
    on_store(store, address, lambda name: _follow(name, wanted, server))


async def _follow(store_name: str, wanted: dict[str, Any], server: "_Server") -> None:
    stopping = asyncio.Event()  # not at once, or a signal could leave the server paused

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
            if not await asyncio.to_thread(server.is_as_left):
                seen = None
            if (pinned := await bridge.run(watcher.pin_next(seen, CHECK_SECONDS))) is not None:
                try:
                    seen = await _update(store_name, wanted, server, watcher, pinned.mark)
                finally:
                    await bridge.run(pinned.release(), cancellable=False)
        except _NoAnswerError as error:
            seen = None
            server.bear_with(error)
            await asyncio.sleep(RETRY_SECONDS)
    if server.is_torn:
        raise StoreError(f"{server.url} is left paused, as its last update failed halfway")


async def _update(
    store_name: str, wanted: dict[str, Any], server: "_Server", watcher: Watcher, mark: Mark
) -> Mark | None:
    """Returns the version to wait beyond, or None to take the newest again."""
    key, started = wanted["key"], time.monotonic()
    try:
        address = await lifecycle.address(store_name=store_name)
        await asyncio.to_thread(server.update, address, wanted | {"version": mark.version})
    except _NoAnswerError:
        raise
    except StoreError as error:
        # After a rollback, a number means two versions until the older one's last pin goes.
        is_there = "is ambiguous, as" not in str(error) and await bridge.run(watcher.has(mark))
        if is_there and await _is_readable(store_name, key, mark.version):
            left = " The server is left paused." if server.is_torn else ""
            raise StoreError(f"{error}{left}") from None
        warn(f"version {mark.version} of {key} cannot be read; looking again")
        await asyncio.sleep(RETRY_SECONDS)
        return mark if is_there else None
    say(f"{server.url} has version {mark.version} of {key} ({time.monotonic() - started:.2f} s)")
    return mark


async def _is_readable(store_name: str, key: str, version: int) -> bool:
    try:
        return not (await keys.stat(key, version=version, store_name=store_name)).lost
    except StoreError:
        return False


class _Server:
    """vLLM's routes for weight updates. Its methods block."""

    def __init__(self, url: str, in_flight: InFlight, patience: float) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.netloc:
            raise typer.BadParameter("write it as http://HOST:PORT", param_hint="--vllm")
        self.url = url.rstrip("/").removesuffix("/v1")
        self.is_torn = False
        self._in_flight = in_flight
        self._patience = patience
        self._silent_since: float | None = None
        self._version: str | None = None
        self._address: str | None = None
        # No proxy, as a request holds the store's secret.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_as_left(self) -> bool:
        """False if the server has restarted, or someone else has updated it."""
        found = self._request("/weight_info", seconds=max(self._patience, CHECK_SECONDS))
        if self._version is None or found.get("weight_version") == self._version:
            return True
        self._version = None
        return False

    def update(self, address: str, wanted: dict[str, Any]) -> None:
        if address != self._address or self._version is None:
            self._request("/init_weight_transfer_engine", {"init_info": {"address": address}})
            self._address = address
        was_paused = self._request("/is_paused").get("is_paused")  # by a follower that gave up
        self.is_torn |= bool(was_paused)
        self._request(f"/pause?mode={self._in_flight}", {})
        was_torn = self.is_torn
        try:
            self._start()
            self.is_torn, self._version = True, None
            self._request("/update_weights", {"update_info": wanted})
        except _RefusedError as error:
            self.is_torn = was_torn or (self.is_torn and UNCHANGED not in str(error))
            if not self.is_torn:
                self._request("/resume", {})
            raise
        self._request("/finish_weight_update", {"weight_version": str(wanted["version"])})
        self.is_torn, self._version = False, str(wanted["version"])
        self._request("/resume", {})

    def bear_with(self, error: _NoAnswerError) -> None:
        """Raises once the server has been silent for too long."""
        self._version = None
        if self._silent_since is None:
            self._silent_since = time.monotonic()
            warn(f"{error}; trying again for {self._patience:g} s")
        if time.monotonic() - self._silent_since >= self._patience:
            raise UnavailableError(f"{error}. Giving up; --timeout sets how long to wait.")

    def _start(self) -> None:
        try:
            self._request("/start_weight_update", {})
        except _RefusedError as error:
            if "already active" not in str(error):
                raise  # otherwise a follower was killed in mid-update, and this one takes over

    def _request(self, route: str, body: object = None, seconds: float = REQUEST_SECONDS) -> Any:
        """A GET, or with a body a POST."""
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
            raise _RefusedError(f"{self.url} is no vLLM server: {route} gave {text[:80]!r}")
        return found

    def _refusal(self, route: str, error: urllib.error.HTTPError) -> str:
        detail = _parsed(text := error.read())
        for field in ("error", "message", "detail"):
            detail = detail.get(field, detail) if isinstance(detail, dict) else detail
        reason = str(detail or text.decode(errors="replace")[:200] or error.reason)
        is_set_up_wrongly = error.code == 404 or "not configured" in reason or "init_info" in reason
        advice = f" {_SERVER_NEEDS}" if is_set_up_wrongly else ""
        return f"{self.url} refused {route} ({error.code}): {reason.rstrip('.')}.{advice}"


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
