"""Reading /proc/PID/stat, whose second field is a name that a program may choose."""

import os
import time
from pathlib import Path

import pytest

from meshstore._tensors.checkpoint_files import lease
from meshstore._tensors.dtensor import jobs
from meshstore_actors import fencing


@pytest.mark.parametrize("name", ["a) T (b", "a" + "é" * 8], ids=["brackets", "cut in a letter"])
def test_a_process_may_have_any_name(name):
    comm, pid = Path("/proc/self/comm"), os.getpid()
    usual, start = comm.read_bytes().rstrip(b"\n"), lease._start_of(pid)
    comm.write_bytes(name.encode()[:14])
    try:
        assert lease._start_of(pid) == start != ""
        assert not fencing._is_stopped(pid)
        assert jobs._process_start() < time.time()
    finally:
        comm.write_bytes(usual)
