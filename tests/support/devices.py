"""Processes that have an accelerator: this machine's own, or else the one in `lazy_device.cpp`.

Torch cannot unload a device, and changes some defaults once it has one. So only a `DeviceProcess`
loads the lazy one, and tests send it the functions to run.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import hashlib
import os
import pickle
import subprocess
import sys
import traceback
import types
from pathlib import Path

import torch

from support.forked import Python

SOURCE = Path(__file__).with_name("lazy_device.cpp")
BUILD = SOURCE.parents[2] / "build" / "lazy-device"
IS_REAL = torch.accelerator.is_available()

_library = None


def build():
    """Compile the lazy device, unless that was done for this source and torch. Return its path."""
    home = Path(torch.__file__).parent
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC", str(SOURCE)]
    command += ["-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]
    command += ["-isystem", f"{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
    recipe = repr((command, torch.__version__, SOURCE.read_text()))
    path = BUILD / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            subprocess.run([*command, "-o", BUILD / "partial"], check=True)
            (BUILD / "partial").rename(path)
    return path


class DeviceProcess:
    """A process whose current device is the accelerator's last, so that a fallback to 0 shows."""

    def __init__(self):
        self._process = None
        self._is_busy = False

    def start(self, function, *args):
        """Have the process await an async function of some module."""
        if self._is_busy:  # the last function has hung or crashed it
            self.stop()
        if self._process is None:
            library = [] if IS_REAL else [build()]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = Python(__file__, *library, **pipes)
        self._is_busy = True
        pickle.dump((function, args), self._process.stdin)
        self._process.stdin.flush()

    def error(self):
        """Wait for the function to end. Return an error with its traceback, or None."""
        try:
            error = pickle.load(self._process.stdout)
        except EOFError:
            raise RuntimeError(f"the process ended with {self._process.wait()}") from None
        self._is_busy = False
        return error

    def stop(self):
        if self._process is not None:
            with self._process:
                self._process.kill()
        self._process, self._is_busy = None, False


# For the functions that run there


def device():
    kind = torch.accelerator.current_accelerator().type
    return torch.device(kind, torch.accelerator.current_device_index())


@contextlib.contextmanager
def on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def stall():
    """Keep the current stream busy, so that what is queued next is late. A lazy one always is."""
    if IS_REAL:
        square = torch.zeros(8192, 8192, device=device())
        for _ in range(10):
            square @ square


def counter(name):
    """Read one of the lazy device's counters, such as "pinned bytes" or "peak pinned bytes"."""
    return _library.lazy_counter(name.encode())


@contextlib.contextmanager
def peak_growth(name):
    """Yield a function that says by how much a counter has risen in the block, at most."""
    _library.lazy_reset_peak(name.encode())
    before = counter(name)
    yield lambda: counter(f"peak {name}") - before


def pause(is_paused):
    _library.lazy_pause(is_paused)


def _load(path):
    global _library
    _library = ctypes.CDLL(path)
    _library.lazy_counter.restype = ctypes.c_int64
    module = types.ModuleType("torch.lazy_gpu")
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = lambda seed: None
    module._lazy_init = lambda: None
    module.device_count = lambda: 2
    module.current_device = torch.accelerator.current_device_index
    module.set_device = torch.accelerator.set_device_index
    module.device = lambda where: torch.accelerator.device_index(getattr(where, "index", where))
    torch.utils.rename_privateuse1_backend("lazy_gpu")
    torch._register_device_module("lazy_gpu", module)


def serve(library=None):
    """Run the functions that arrive on standard input, until it closes."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if library is not None:
        _load(library)
    torch.accelerator.set_device_index(torch.accelerator.device_count() - 1)
    while requests.peek(1):
        function, args = pickle.load(requests)
        reply = None
        try:
            asyncio.run(function(*args))
        except AssertionError:
            reply = AssertionError(traceback.format_exc())
        except BaseException:
            reply = RuntimeError(traceback.format_exc())
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    from support import devices  # the module that the functions will import, unlike `__main__`

    devices.serve(*sys.argv[1:])
