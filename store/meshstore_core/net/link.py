"""The calling end of a connection. It has many calls in flight, each with a deadline."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import DecodeError, msgpack

from .. import host
from ..errors import DeadlineError, UnavailableError, error_from_data
from ..messages.records import Endpoint
from ..messages.requests import Reply, Request, reply_decoder
from . import sockets
from .frames import Framed, MalformedError, Parser, WrongPeerError, dial_handshake

if TYPE_CHECKING:
    from .tls_transport import TlsLayer

_encode = msgpack.Encoder().encode
_decode_error = msgpack.Decoder(tuple[str, str]).decode


class BrokenLinkError(UnavailableError):
    """The connection closed or could not be made. A request may or may not have arrived."""

    is_refusal = False  # the host answered, and nothing of this store listens there


_CLOSED_AT_ONCE = (
    "it closed the connection at once. It may be at its hard limit of open files (ulimit -Hn), or "
    "it may be stopping."
)

open_links: dict[int, "Link"] = {}  # by descriptor, so that a forked child can drop them


class Link(Framed):
    """A connection to the controller or a volume.

    Attributes:
        peer: What error messages call the other end.
        is_private: Whether only the two ends can read or change what is sent: on a Unix socket, or
            under TLS.
    """

    def __init__(self, peer: str, endpoint: Endpoint, secret: bytes, timeout: float) -> None:
        super().__init__(secret, endpoint.unix)
        self._was_greeted = False
        self.peer = peer
        self.is_private = endpoint.is_tls or endpoint.domain == host.domain()
        self.timeout = timeout
        self.on_close: list[Callable[[], None]] = []
        self._loop = asyncio.get_running_loop()
        self._calls: dict[int, tuple[asyncio.Future[memoryview], memoryview | None]] = {}
        self._tls: TlsLayer | None = None
        self._fd = self._spare_fd = -1
        self._keepers = 0
        self._last_call = 0
        self._last_reply = 0  # the highest call answered
        self._receiving = 0  # the call whose payload is arriving
        self._ready: asyncio.Future[bool] = self._loop.create_future()
        self._lost: asyncio.Future[None] = self._loop.create_future()

    @classmethod
    async def open(cls, peer: str, endpoint: Endpoint, secret: bytes, timeout: float) -> "Link":
        """Connect, and have each end prove itself. Raises `BrokenLinkError`, with the reason."""
        link, is_near = cls(peer, endpoint, secret, timeout), endpoint.domain == host.domain()
        try:
            async with asyncio.timeout(timeout):
                if is_near:
                    dialed = sockets.dial(endpoint.unix)
                    await link._loop.create_unix_connection(lambda: link, sock=dialed)
                else:
                    await link._dial_host(endpoint)
                if not await link._ready:
                    raise link._why_closed()
        except BaseException as error:
            if hasattr(link, "transport"):
                link.close()
            if isinstance(error, OSError):
                reason = str(error) or "no answer"
                broken = BrokenLinkError(f"cannot reach {peer}: {reason}")
                # A TCP port may have passed to another process, which means that ours is gone. The
                # name of a Unix socket is never reused.
                broken.is_refusal = isinstance(error, ConnectionRefusedError) or (
                    isinstance(error, WrongPeerError) and not is_near
                )
                raise broken from None
            raise
        return link

    async def _dial_host(self, endpoint: Endpoint) -> None:
        if endpoint.tcp is None:
            raise OSError(
                "it listens on its own host only; to reach it from here, start it with --bind, "
                "or with MESHSTORE_BIND set"
            )
        dialed = await sockets.dial_host(*endpoint.tcp)
        try:
            if endpoint.is_tls:
                from . import tls_transport

                self._tls = await tls_transport.start(self, dialed, self._secret, is_server=False)
            else:
                await self._loop.create_connection(lambda: self, sock=dialed)
        except (ConnectionResetError, BrokenPipeError):
            raise OSError(_CLOSED_AT_ONCE) from None

    def _why_closed(self) -> OSError:
        """Infer the reason from how far the handshake got, since the server never gives one."""
        if self._was_greeted:
            return WrongPeerError()
        return OSError(_CLOSED_AT_ONCE)

    async def call(
        self,
        request: Request[Reply],
        payload: Sequence[memoryview] = (),
        *,
        into: memoryview | None = None,
        patience: float = 0.0,
    ) -> Reply:
        """Send a request, and return its reply or raise the error that the peer reports.

        The reply's payload is written to `into`, which is not touched once this returns or raises.
        The call fails with `DeadlineError` after the link's timeout plus `patience` seconds, unless
        earlier calls are still being answered.
        """
        if self.closed:
            raise self.broken()
        self._last_call = call = self._last_call + 1
        future: asyncio.Future[memoryview] = self._loop.create_future()
        self._calls[call] = future, into

        timer: asyncio.TimerHandle

        def check(before: int) -> None:
            nonlocal timer
            # Replies to calls ahead of this one in the queue are progress.
            latest = self._last_reply
            if before < latest < call:
                timer = self._loop.call_later(self.timeout, check, latest)
            elif not future.done():
                message = f"{self.peer} did not answer for {self.timeout:g} s"
                future.set_exception(DeadlineError(message))

        timer = self._loop.call_later(self.timeout + patience, check, self._last_reply)
        try:
            self.send(call, _encode(request), payload)
            reply: Reply = reply_decoder(type(request)).decode(await future)
            return reply
        except BaseException:
            if payload and self._tls is not None:
                self._tls.copy_unsent()  # the caller may now free a tensor that the payload lies in
            raise
        finally:
            timer.cancel()
            del self._calls[call]
            if self._receiving == call:
                self.divert_payload()

    def tell(self, request: Request[Any]) -> None:
        """Send a request that gets no reply. It is dropped if the link is closed."""
        self.send(0, _encode(request))

    async def wait_closed(self, seconds: float | None = None) -> None:
        """Return once the link has closed, or after `seconds`."""
        await asyncio.wait([self._lost], timeout=seconds)

    def keep_open(self) -> None:
        """Keep the peer from seeing this link close, until a matching `let_close`."""
        if self.closed or self.transport.is_closing():
            raise self.broken()
        if not self._keepers:
            self._spare_fd = os.dup(self._fd)
            open_links[self._spare_fd] = self
        self._keepers += 1

    def let_close(self) -> None:
        self._keepers -= 1
        if not self._keepers:
            del open_links[self._spare_fd]
            os.close(self._spare_fd)

    def parse(self) -> Parser:
        connection = self.transport.get_extra_info("socket")
        self._fd = connection.fileno()
        open_links[self._fd] = self
        if connection.family != socket.AF_UNIX:
            sockets.watch_link(connection)
        yield from dial_handshake(self, self._note_greeting)
        self._set_ready(True)
        while True:
            call, is_error, message, payload_size = yield from self.read_frame()
            future, into = self._calls.get(call, (None, None))
            if future is not None and not is_error and payload_size != len(into or b""):
                raise MalformedError
            if payload_size:
                self._receiving = call
                yield memoryview(bytearray(payload_size)) if into is None or is_error else into
                self._receiving = 0
            self._last_reply = max(self._last_reply, call)
            if future is None or future.done():
                pass
            elif is_error:
                try:
                    future.set_exception(error_from_data(*_decode_error(message)))
                except DecodeError:
                    raise MalformedError from None
            else:
                future.set_result(message)
            future = into = None  # an idle link must not keep a caller's tensor alive

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        if open_links.get(self._fd) is self:  # the number may be another link's by now
            del open_links[self._fd]
        self._set_ready(False)
        self._lost.set_result(None)
        for future, _ in self._calls.values():
            if not future.done():
                future.set_exception(self.broken())
        while self.on_close:
            self.on_close.pop()()

    def _note_greeting(self) -> None:
        self._was_greeted = True

    def _set_ready(self, is_ready: bool) -> None:
        if not self._ready.done():
            self._ready.set_result(is_ready)

    def broken(self) -> BrokenLinkError:
        return BrokenLinkError(f"the connection to {self.peer} broke")
