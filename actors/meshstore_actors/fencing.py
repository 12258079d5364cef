"""Makes sure that a silent service process is dead before another takes its role.

From another host, a dead process looks the same as a cut link, and replacing a live volume would
throw its data away. So the check runs on the silent process's own host, over its Unix socket. A
process that answers is left alone. One that is stopped or hung is killed, so that it cannot wake up
beside its successor.
"""

import asyncio
import contextlib
import os
import signal
import time

from meshstore_core.host import process_stat
from meshstore_core.messages.records import Endpoint
from meshstore_core.net import sockets
from meshstore_core.net.link import BrokenLinkError, Link

ANSWER_SECONDS = 1.0
# A stopped process is killed at once. A running one may only be busy or short of CPU, so it gets
# this long to answer.
HUNG_SECONDS = 30.0


async def fence(endpoint: Endpoint, secret: bytes, reported_pid: int) -> bool:
    """Return False if the process answers, or True once it is dead. Kill it if need be.

    `reported_pid` is the pid that the process gave for itself, or 0. It is used only where the
    kernel does not tell the pid of a socket's peer, and must belong to this process's pid
    namespace.
    """
    started, pid = time.monotonic(), 0
    while True:
        try:
            with sockets.dial(endpoint.unix) as connection:
                pid = sockets.peer_pid(connection)  # it listens, so its pid has not been reused
                if pid == os.getpid():  # gVisor reports the caller's own pid
                    pid = reported_pid
        except ConnectionRefusedError:
            return True
        except BlockingIOError:  # its backlog is full
            pass
        with contextlib.suppress(BrokenLinkError):
            (await Link.open("a silent process", endpoint, secret, ANSWER_SECONDS)).close()
            return False
        if pid and (_is_stopped(pid) or time.monotonic() - started > HUNG_SECONDS):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(0.05)


def _is_stopped(pid: int) -> bool:
    state, _ = process_stat(pid)
    return state == "T"
