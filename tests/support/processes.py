"""Finding, measuring, stopping and limiting the processes that a test has started."""

import contextlib
import os
import resource
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import pytest

from support.waiting import eventually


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


def is_alive(pid):
    """Whether a process exists and is no zombie."""
    return _state(Path(f"/proc/{pid}/stat")) not in (None, "Z")


def memory_kib(pid, field="RssAnon"):
    """One figure from a process's /proc/PID/status: by default, its private memory."""
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def mapped_arenas(pid="self"):
    """The inodes of the volumes' memory that a process maps."""
    with open(f"/proc/{pid}/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:meshstore" in line}


def kill_together(pids):
    """Kill processes as a power cut would."""
    for signal in (SIGSTOP, SIGKILL):  # so that none tidies up after another
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal)


async def suspend(pid):
    """Stop a process, and wait for each of its threads, as the last may still answer a call."""
    os.kill(pid, SIGSTOP)
    threads = list(Path(f"/proc/{pid}/task").glob("*/stat"))
    await eventually(lambda: all(_state(thread) in (None, "T") for thread in threads))


def _state(stat_file):
    """The kernel's letter for the state of a process or thread, or None if it has gone."""
    try:
        return stat_file.read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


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
