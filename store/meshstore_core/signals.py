"""Keeps our own processes alive through the signals that a scheduler sends to a whole job.

Slurm, Kubernetes and LSF signal every process of a job, and the ranks may still need their store to
save. So only a store's driver decides what a signal means. The store's processes end with it.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator

JOB_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2

_PR_SET_PDEATHSIG = 1


def ignore_job_signals() -> None:
    """Ignore them from now on, as this process's children then do. Any thread may call it."""
    for number in JOB_SIGNALS:  # Python's own function works only in the main thread
        ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_IGN))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


@contextlib.contextmanager
def job_signals_deferred() -> Iterator[None]:
    """A process that is started in this block gets none before it calls `ignore_job_signals`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def end_with_parent(parent_pid: int) -> None:
    """Have this process killed when the thread that started it ends, or exit if it has already."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(1)
