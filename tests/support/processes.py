"""Finding, stopping and limiting the processes that a test has started."""

import asyncio
import contextlib
import os
import resource
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import pytest


def parents():
    """The parent's pid of every live process, by its own pid."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                found[int(path.parent.name)] = int(parent)
    return found


def tree_of(root):
    """The pids of `root` and of all its live descendants, with parents before their children."""
    tree, known = [root], parents()
    for member in tree:
        tree += [pid for pid, parent in known.items() if parent == member]
    return tree


def kill_together(pids):
    """Kill processes as a power cut would."""
    for signal in (SIGSTOP, SIGKILL):  # so that none tidies up after another
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal)


async def suspend(pid):
    """Stop a process, and wait for each of its threads, as the last may still answer a call."""
    os.kill(pid, SIGSTOP)
    for thread in Path(f"/proc/{pid}/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            while thread.read_text().rpartition(")")[2].split()[0] != "T":
                await asyncio.sleep(0.001)


def file_limit(soft, hard):
    """A function that sets the limits on open files, for use as a `preexec_fn`."""
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def soft_limit(files):
    """Lower the soft limit on open files, for this process and those that it starts meanwhile."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    if before[1] < 10_000:
        pytest.skip("needs a hard limit of 10,000 open files")
    file_limit(files, before[1])()
    try:
        yield
    finally:
        file_limit(*before)()
