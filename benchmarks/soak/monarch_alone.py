"""A Monarch driver with no meshstore in it, which replaces a process for each line it reads.

Monarch keeps some memory in the driver for every process that it has ever spawned. The soak has
this one replace as many as the store did, and counts only the difference as a leak.
"""

import asyncio
import contextlib
import os
import signal
import sys

from monarch.actor import Actor, endpoint, get_or_spawn_controller, this_host


def set_up():
    """The store's processes have a bootstrap, for which Monarch spawns one more actor."""


class Worker(Actor):
    @endpoint
    async def pid(self):
        return os.getpid()


class Owner(Actor):
    """Takes its workers' faults, as the store's supervisor does."""

    def __init__(self):
        self.procs = self.worker = self.pid = None

    def __supervise__(self, failure):
        return True

    def _handle_undeliverable_message(self, message):
        return True

    @endpoint
    async def replace(self):
        old = self.procs
        if old is not None:
            os.kill(self.pid, signal.SIGKILL)
        self.procs = this_host().spawn_procs(name="worker", bootstrap=set_up)
        self.worker = self.procs.spawn("worker", Worker)
        self.pid = await self.worker.pid.call_one()
        if old is not None:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(old.stop().as_asyncio(), 5)


def main():
    owner = get_or_spawn_controller("owner", Owner).get()
    owner.replace.call_one().get()
    print("ready", flush=True)
    for _ in sys.stdin:
        owner.replace.call_one().get()
        print("replaced", flush=True)


if __name__ == "__main__":
    main()
