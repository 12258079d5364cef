"""Forked children, and traps that halt a client at a chosen point of a call."""

import asyncio
import contextlib
import multiprocessing
import os
import signal

import torch

import meshstore as ts
from meshstore._tensors.client.connection import Connection
from meshstore._tensors.transports.base import SharedMemory, Stream
from meshstore_core.copying.plan import Span, contiguous
from meshstore_core.messages.to_controller import Commit, Wait
from support.waiting import eventually

# meshstore imports these on first use. Doing so here saves every forked child the time.
_LOADED = ts.put, ts.view, ts.pin, ts.usage

PUT_POINTS = ["before write", "mid-copy", "before commit", "after commit"]


@contextlib.contextmanager
def forked(function, *args):
    """Runs an async function in a child, which is killed when the block ends."""

    def main():
        torch.set_num_threads(1)  # as DataLoader does: OpenMP does not survive a fork
        asyncio.run(function(*args))

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


async def exit_code(process):
    """Wait for a child from `forked` to end, and return its exit code."""
    await eventually(lambda: process.exitcode is not None)
    return process.exitcode


async def freeze():
    """Stop this process until it is sent SIGCONT."""
    signal.raise_signal(signal.SIGSTOP)


async def frozen(process):
    """Wait until a child from `forked` has stopped."""
    await eventually(lambda: os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG))


def first(side, nbytes):
    """The first `nbytes` of a copy's source or target. In a volume they must be contiguous."""
    return side.part(0, nbytes) if isinstance(side, Span) else contiguous(nbytes)


def set_trap(point, action):
    """Make this process await `action` the first time that one of its calls gets to `point`.

    `point` is one of `PUT_POINTS`, or "waiting" for a `ts.wait` that has sent its request. The two
    points in a copy, "before write" and "mid-copy", catch a get as well as a put.
    """
    originals = []

    async def spring():
        for each in originals:
            setattr(*each)
        await action()

    def around_copy(original):
        async def copy(self, lease, extents, source, target):
            if point == "mid-copy":
                half = source.nbytes // 2
                await original(self, lease, extents, first(source, half), first(target, half))
            await spring()
            await original(self, lease, extents, source, target)

        return copy

    def around_call(original):
        async def call(self, request, **options):
            if point == "before commit" and isinstance(request, Commit):
                await spring()
            if point == "waiting" and isinstance(request, Wait):
                self.tell(request)
                await spring()
            reply = await original(self, request, **options)
            if point == "after commit" and isinstance(request, Commit):
                await spring()
            return reply

        return call

    copies = [(kind, name) for kind in (SharedMemory, Stream) for name in ("read", "write")]
    is_copy = point in ("before write", "mid-copy")
    for owner, name in copies if is_copy else [(Connection, "call")]:
        originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, (around_copy if is_copy else around_call)(getattr(owner, name)))
