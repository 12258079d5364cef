"""Monarch processes for rows and references. Imports no torch, which would slow their start."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from statistics import median

from monarch.actor import Actor, ActorError, ProcMesh, endpoint, this_host

from .rows import WrongValuesError
from .timing import Stopwatch, Yardstick


class _Idle(Actor):
    @endpoint
    async def nothing(self) -> None:
        pass


@asynccontextmanager
async def spawned(count: int) -> AsyncIterator[ProcMesh]:
    procs = this_host().spawn_procs({"gpus": count})
    try:
        await procs.initialized
        yield procs
    except ActorError as error:
        if isinstance(error.exception, WrongValuesError):
            raise error.exception from None
        raise
    finally:
        await procs.stop()


@asynccontextmanager
async def empty_call(burst: int) -> AsyncIterator[Yardstick]:
    """The "call" reference. A sample is the median of `burst` calls to another process.

    The first call after other work is slow, which alone would flatter the store.
    """
    async with spawned(1) as procs:
        idle = procs.spawn("idle", _Idle)

        async def one_call() -> float:
            with Stopwatch() as watch:
                await idle.nothing.call_one()
            return watch.seconds

        async def calls() -> float:
            return median([await one_call() for _ in range(burst)])

        yield Yardstick("call", calls)


def empty_spawn(count: int) -> Yardstick:
    async def spawn() -> float:
        async with AsyncExitStack() as running:
            with Stopwatch() as watch:
                await running.enter_async_context(spawned(count))
        return watch.seconds

    return Yardstick("spawn", spawn)
