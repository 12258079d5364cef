"""Has a `vllm serve` read a version from its store. `meshstore follow` and TRL's mixin use this.

Neither the weights nor the store's address pass through here. The server finds the store itself,
and is told only the version's key and `Mark`.

The invariant: a server is resumed only while all its engines hold one whole version, and only if
the pause was ours. So all engines check a version before any loads it. From then until all have
it, the server's `weight_version` is "updating". That tells a later client that the pause is not an
operator's, and that it may end the pause with an update of its own.
"""

import http.client
import json
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from meshstore._tensors.client.following import Mark
from meshstore_core.errors import InvalidValueError, StoreError, UnavailableError

UPDATING = "updating"
RETRY_SECONDS = 0.5
REQUEST_SECONDS = 3600.0  # a pause waits for the longest generation

SETUP_ADVICE = (
    "Start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config "
    '\'{"backend": "meshstore"}\', in an environment that has meshstore installed.'
)


class RefusedError(StoreError):
    """The server answered with an error."""


class NoAnswerError(UnavailableError):
    """The server is down, or went down during a request."""


class Server:
    """A client for vLLM's weight-update routes. Its methods block.

    Args:
        url: Where the server listens.
        timeout: How many seconds the server may be silent, as while it restarts.
        in_flight: vLLM's mode of pausing, which says what becomes of running requests.

    Attributes:
        is_left_paused: Whether an update was last seen to be unfinished.
    """

    def __init__(self, url: str, timeout: float, in_flight: str = "wait") -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.netloc:
            raise InvalidValueError("write the vLLM server's URL as http://HOST:PORT")
        self.url = url.rstrip("/").removesuffix("/v1")
        self.is_left_paused = False
        self._timeout = timeout
        self._in_flight = in_flight
        self._silent_since: float | None = None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def has(self, mark: Mark) -> bool:
        """Whether the server still has this version. After a restart it does not."""
        return self._version() == str(mark.version)

    def is_held(self) -> bool:
        """Whether its operator has paused the server or put it to sleep."""
        return self._version() != UPDATING and self._request("/is_sleeping")["is_sleeping"]

    def update(self, key: str, mark: Mark, entry: str | None = None) -> bool:
        """Give the server a version. Return False, with nothing done, if the server is held."""
        wanted = {"key": key, "version": mark.version, "entry": entry, "mark": mark.to_text()}
        if self.is_held():
            return False
        try:
            self._request("/init_weight_transfer_engine", {"init_info": {"check": wanted}})
            if self.is_held():  # the check may have taken a while
                return False
            self._request("/update_weight_version", {"new_version": UPDATING})
            self.is_left_paused = True
            self._request(f"/pause?mode={self._in_flight}", {})  # it also empties the prefix cache
            self._request("/start_weight_update", {})
            self._request("/update_weights", {"update_info": wanted})
        except RefusedError as error:
            if self.is_held():  # which raises if the cause is that its engine has died
                return False
            if self.is_left_paused:
                raise RefusedError(f"{error} The server is left paused.") from None
            raise
        self._request("/finish_weight_update", {"weight_version": str(mark.version)})
        self._request("/resume", {})
        self.is_left_paused = False
        return True

    def tolerate_outage(self, error: NoAnswerError) -> bool:
        """Wait a moment, or raise after `timeout` of silence. Return whether it is new."""
        has_begun = self._silent_since is None
        self._silent_since = self._silent_since or time.monotonic()
        if time.monotonic() - self._silent_since >= self._timeout:
            raise UnavailableError(f"{error}. Giving up after {self._timeout:g} s.")
        time.sleep(RETRY_SECONDS)
        return has_begun

    def _version(self) -> object:
        # An engine answers between its steps, which include another client's update.
        seconds = min(max(self._timeout, 2), REQUEST_SECONDS)
        version = self._request("/weight_info", seconds=seconds).get("weight_version")
        self.is_left_paused = version == UPDATING
        return version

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
            # The routes that only ask fail when the engine has died and its server is ending.
            is_dying = body is None and error.code >= 500
            kind = NoAnswerError if is_dying else RefusedError
            raise kind(self._refusal(route, error)) from None
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise NoAnswerError(f"{self.url} does not answer: {reason}") from None
        self._silent_since = None
        reply = _parsed(text)
        if not isinstance(reply, dict):
            raise RefusedError(f"{self.url} is not a vLLM server: {route} returned {text[:80]!r}")
        return reply

    def _refusal(self, route: str, error: urllib.error.HTTPError) -> str:
        text = error.read()
        detail = _parsed(text)
        for field in ("error", "message", "detail"):
            if isinstance(detail, dict):
                detail = detail.get(field, detail)
        reason = str(detail or text.decode(errors="replace")[:200] or error.reason)
        message = f"{self.url} refused {route} ({error.code}): {reason.rstrip('.')}."
        if error.code == 404 or "not configured" in reason or "Invalid init_info" in reason:
            return f"{message} {SETUP_ADVICE}"
        return message


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
