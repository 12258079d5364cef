"""Runs a role in a child of the driver, which is how a store runs outside a Monarch job.

Any Monarch driver listens on abstract Unix sockets that admit every user of its host, and unpickles
what arrives there. No setting closes them. So meshstore starts no Monarch where it can do without.
A child takes its orders over a socket pair, which has no name that another process could dial.
"""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import weakref
from typing import Any

import uvloop

from meshstore_core import signals
from meshstore_core.errors import UnavailableError, error_from_data, error_to_data
from meshstore_core.messages.records import Address
from meshstore_core.messages.requests import Outcome

from .role import Role, prepare_process

LENGTH_BYTES = 4
REAP_SECONDS = 0.005


class Child:
    """Starts the process, which is killed when the calling *thread* ends. See `role.Process`."""

    def __init__(self, name: str, role: type[Role], on: None = None) -> None:
        self._name, self._role = name, role
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        weakref.finalize(self, self._socket.close).atexit = False  # a call may outlast `stop`
        program = f"from {__name__} import main; main({theirs.fileno()}, {os.getpid()})"
        import_path = os.pathsep.join(map(os.fspath, sys.path))
        with theirs, signals.job_signals_deferred():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, name],  # the name is for `ps`
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": import_path},
                process_group=0,  # so that Ctrl-Z, or a debugger, stops only the driver
            )

    async def call(self, method: str, address: Address, *args: object) -> Any:
        try:
            await _send(self._socket, (self._role, method, (address, *args)))
            outcome: Outcome[Any] = await _receive(self._socket)
        except ConnectionError:
            raise UnavailableError(
                f"the process {self._name} has ended. Its error is on standard error, unless it "
                "was killed."
            ) from None
        if outcome.error is not None:
            raise error_from_data(*outcome.error)
        return outcome.value

    async def stop(self) -> None:
        self._process.kill()
        while self._process.poll() is None:
            await asyncio.sleep(REAP_SECONDS)


def main(fd: int, driver_pid: int) -> None:
    # The socket's closing would not do, as the driver's forked children keep it open.
    signals.end_with_parent(driver_pid)
    prepare_process()
    os.set_inheritable(fd, False)
    orders = socket.socket(fileno=fd)
    orders.setblocking(False)
    uvloop.run(_obey(orders))


async def _obey(orders: socket.socket) -> None:
    played: Role | None = None
    try:
        while True:
            role, method, args = await _receive(orders)
            played = played or role()
            try:
                outcome = Outcome(await getattr(played, method)(*args))
            except Exception as error:
                outcome = Outcome(None, error_to_data(error))
            await _send(orders, outcome)
    except ConnectionError:
        os._exit(0)


async def _send(pair: socket.socket, message: object) -> None:
    pickled = pickle.dumps(message)
    framed = len(pickled).to_bytes(LENGTH_BYTES) + pickled
    await asyncio.get_running_loop().sock_sendall(pair, framed)


async def _receive(pair: socket.socket) -> Any:
    size = int.from_bytes(await _read(pair, LENGTH_BYTES))
    return pickle.loads(await _read(pair, size))


async def _read(pair: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(pair, size - len(data))
        if not more:
            raise ConnectionResetError
        data += more
    return data
