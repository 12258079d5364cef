"""Before a process that does not answer is replaced, it is killed, so that it cannot come back."""

import asyncio
import os
import subprocess
import sys

from meshstore_actors.fencing import fence
from meshstore_core import host
from meshstore_core.messages.records import Endpoint
from meshstore_core.net import sockets

FROZEN = """
import signal, socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind("\\0" + sys.argv[1])
listener.listen(4096)
signal.raise_signal(signal.SIGSTOP)
"""


async def test_fencing_kills_the_frozen_process_where_the_kernel_names_the_asker(monkeypatch):
    """As gVisor's `SO_PEERCRED` may."""
    endpoint, kill, killed = Endpoint(host.domain(), sockets.new_unix_name()), os.kill, set()

    def kill_others(pid, number):
        assert pid != os.getpid()
        killed.add(pid)
        kill(pid, number)

    monkeypatch.setattr(sockets, "peer_pid", lambda _: os.getpid())
    monkeypatch.setattr(os, "kill", kill_others)
    with subprocess.Popen([sys.executable, "-c", FROZEN, endpoint.unix]) as frozen:
        try:
            os.waitid(os.P_PID, frozen.pid, os.WSTOPPED)
            assert await asyncio.wait_for(fence(endpoint, b"secret", frozen.pid), 20)
            assert killed == {frozen.pid}
        finally:
            frozen.kill()
