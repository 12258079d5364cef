"""Decides, on its own host, whether a silent service process must make way for another."""

import asyncio
import contextlib
import os
import signal
import time
from pathlib import Path

from meshstore_core.messages.records import Endpoint
from meshstore_core.net import sockets
from meshstore_core.net.link import BrokenLinkError, Link

ANSWER_SECONDS = 1.0
# A stopped process will not answer. One that runs may only be busy, or starved of CPU.
HUNG_SECONDS = 30.0


async def fence(endpoint: Endpoint, secret: bytes, reported_pid: int) -> bool:
    """False if the process answers. True once it is dead, by itself or killed from here.

    `reported_pid` is what the process gave as its pid, or 0. It is used only where the kernel does
    not tell, and must be of this process's pid namespace.
    """
    started, pid = time.monotonic(), 0
    while True:
        try:
            with sockets.dial(endpoint.unix) as connection:
                pid = sockets.peer_pid(connection)  # and so no other process's by now
                if pid == os.getpid():  # gVisor gives the asker's own
                    pid = reported_pid
        except ConnectionRefusedError:
            return True
        except BlockingIOError:  # its backlog is full
            pass
        with contextlib.suppress(BrokenLinkError):
            (await Link.open("a suspect", endpoint, secret, ANSWER_SECONDS)).close()
            return False
        if pid and (_is_stopped(pid) or time.monotonic() - started > HUNG_SECONDS):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(0.05)


def _is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"
    except OSError:
        return False
