"""Accepts connections, and bounds what those that have not yet proved themselves can take.

An event loop's own server accepts without limit, and shows a TLS connection only once its handshake
is over. Here at most `MAX_UNPROVED` are in a handshake at a time. Further ones wait in the kernel's
backlog, so a crowd of real clients is slowed and never turned away.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from . import open_files

logger = logging.getLogger("meshstore")

MAX_UNPROVED = 256
PAUSE_SECONDS = 0.01
# Counted in pauses, not seconds, so that a stall of this process's own blames nobody.
STUCK_PAUSES = 100
SPARE_FILES = 32  # for the process's own use, once clients have taken all the others


class Listener:
    def __init__(
        self, listening: socket.socket, admit: Callable[[socket.socket], Coroutine[Any, Any, None]]
    ) -> None:
        """`admit` owns a connection, and ends once that has proved itself or been closed."""
        self._socket = listening
        self._admit = admit
        self._loop = asyncio.get_running_loop()
        self._unproved: set[asyncio.Task[None]] = set()
        self._pauses = 0  # since the last connection was accepted
        self._file_limit = open_files.raise_limit()
        self._has_warned = False
        listening.setblocking(False)
        self._resume()

    def _accept(self) -> None:
        for _ in range(MAX_UNPROVED):
            if len(self._unproved) >= MAX_UNPROVED:
                if self._pauses > STUCK_PAUSES:
                    # Not one has got through, so these are no crowd. They make way for the next.
                    for task in self._unproved:
                        task.cancel()
                return self._pause()
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                return
            except OSError:  # out of files or memory, or that peer has gone already
                return self._pause()
            if connection.fileno() >= self._file_limit - SPARE_FILES:
                self._turn_away(connection)
                continue
            self._pauses = 0
            task = self._loop.create_task(self._admit(connection))
            self._unproved.add(task)
            task.add_done_callback(self._unproved.discard)

    def _turn_away(self, connection: socket.socket) -> None:
        connection.close()
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "turning clients away at the hard limit of %d open files; raise `ulimit -Hn` "
                "where the store is started",
                self._file_limit,
            )

    def _pause(self) -> None:
        self._pauses += 1
        self._loop.remove_reader(self._socket)
        self._loop.call_later(PAUSE_SECONDS, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._socket, self._accept)
