"""Runs scripts in processes forked from one that has imported torch, which saves seconds each."""

import atexit
import functools
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path


class Script:
    """A running script. Its standard output and error go to the file `log`."""

    def __init__(self, path, *args, log, env=None, cwd=None):
        self.log = Path(log)
        self.log.touch()
        argv = [str(each) for each in (path, *args)]
        self.pid = _ask(
            "start", argv, {**os.environ, **(env or {})}, str(log), str(cwd or Path.cwd())
        )
        self.code = None

    def poll(self):
        if self.code is None:
            self.code = _ask("poll", self.pid)
        return self.code

    def wait(self, seconds=200):
        deadline = time.monotonic() + seconds
        while self.poll() is None:
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(self.output)
            time.sleep(0.02)
        return self.code

    def kill(self, number=signal.SIGKILL):
        if self.poll() is None:
            os.kill(self.pid, number)

    @property
    def output(self):
        return self.log.read_text()


def _ask(*request):
    server = _server()
    print(json.dumps(request), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


@functools.cache
def _server():
    pipe = subprocess.PIPE
    server = subprocess.Popen([sys.executable, __file__], stdin=pipe, stdout=pipe, text=True)
    atexit.register(server.communicate)
    return server


def _serve():
    """Returns only in a child, with the script that it is to run."""
    import torch._dynamo  # as the first optimizer does
    import torch.distributed.fsdp  # noqa: F401

    for line in sys.stdin:
        verb, *details = json.loads(line)
        if verb == "poll":
            pid, status = os.waitpid(details[0], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            return details
        print(json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    import tempfile

    sys.argv, environment, log, folder = _serve()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    runpy.run_path(sys.argv[0], run_name="__main__")
