"""Python processes that are forked from one which has imported torch. That saves seconds each.

Use a real `subprocess` where a test is about what a new interpreter imports.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

_asking = threading.Lock()


class Python(subprocess.Popen):
    """As `Popen([sys.executable, *args])` for a script, in a session of its own.

    `netns` names a network namespace for it to run in. `preload` names further modules to import
    before the fork.
    """

    def __init__(self, *args, env=None, netns=None, preload=(), **options):
        self._netns, self._preload = netns, preload
        super().__init__([str(each) for each in args], env=os.environ | (env or {}), **options)

    def _execute_child(self, args, _exe, _pre, _close, _pass, cwd, env, _a, _b, _shell, *pipes):
        theirs = pipes[0], pipes[3], pipes[5]
        fds = [standard if fd == -1 else fd for standard, fd in enumerate(theirs)]
        request = "start", args, dict(env), os.fspath(cwd or Path.cwd()), self._netns
        self.pid = _ask(self._preload, request, fds)
        self._child_created = True
        self._close_pipe_fds(*pipes[:6])

    def _try_wait(self, flags):
        while not (found := _ask(self._preload, ("poll", self.pid)))[0] and not flags:
            time.sleep(0.01)
        return found

    def _internal_poll(self, _deadstate=None):
        if self.returncode is None and _deadstate is None:
            pid, status = self._try_wait(os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def __del__(self):
        pass  # the server reaps it


class Script(Python):
    """A `Python` whose standard output and error go to the file `log`."""

    def __init__(self, *args, log, **options):
        self._log = Path(log)
        with self._log.open("w") as file:
            super().__init__(*args, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)

    def wait(self, timeout=200):
        try:
            return super().wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise TimeoutError(self.output) from None

    @property
    def output(self):
        return self._log.read_text()


def _ask(preload, request, fds=()):
    with _asking:
        socket.send_fds(_server(preload), [pickle.dumps(request)], fds)
        return pickle.loads(_server(preload).recv(4096))


@functools.cache
def _server(preload):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno()), *preload]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    atexit.register(lambda: (process.kill(), process.wait()))
    return ours


def _serve(connection):
    """Fork a child for each request. This returns only in a child, with what it is to run."""
    import torch._dynamo  # as the first optimizer does
    import torch.distributed.fsdp  # noqa: F401

    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()  # a child that scanned what was imported would copy every page of it
    while (message := socket.recv_fds(connection, 1 << 20, 3))[0]:
        verb, *details = pickle.loads(message[0])
        if verb == "poll":
            answer = os.waitpid(details[0], os.WNOHANG)
        elif not (answer := os.fork()):
            for standard, fd in enumerate(message[1]):
                os.dup2(fd, standard)
        for fd in message[1]:
            os.close(fd)
        if answer == 0:
            connection.close()
            return details
        connection.send(pickle.dumps(answer))
    os._exit(0)


if __name__ == "__main__":
    sys.argv, environment, folder, netns = _serve(socket.socket(fileno=int(sys.argv[1])))
    os.setsid()
    if netns is not None:
        with open(f"/run/netns/{netns}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    # The inherited streams remember what the server's descriptors could do, such as seek.
    sys.stdin, sys.stdout, sys.stderr = (
        open(fd, mode, 1, closefd=False)  # noqa: SIM115
        for fd, mode in enumerate("rww")
    )
    runpy.run_path(sys.argv[0], run_name="__main__")
