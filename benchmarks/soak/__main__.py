"""Sharded traffic under seeded random faults, with every read checked: `make soak`.

Exits 1 on a wrong read, a lost version, growing memory, a fault that does not heal, or a service
process that is replaced without cause. The seed fixes the faults and meshes, not their timing.
"""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from statistics import median

from served import VOLUMES, serving
from traffic import COUNTS, KEYS, READERS, WRITERS, Client, acknowledged, forking

import meshstore as ts

TARGETS = {"volume": 4, "controller": 3, "writer": 2, "reader": 2}  # and their weights
FREEZE_SHARE = 0.08
HEAL_SECONDS = 90
ALLOWED_GROWTH = 1.1
# Each replaced volume starts empty, so the arenas swing by half within a few faults.
MIN_ARENA_MINUTES = 2
NOISE_MEGABYTES = {"reserved": 32, "volumes": 8, "controller": 8, "supervisor": 8}


class UnhealedError(Exception):
    pass


class Soak:
    def __init__(self, store, seed):
        self.store, self.random = store, random.Random(seed)
        self.clients = [Client(store.address, "writer", n) for n in range(WRITERS)]
        self.clients += [Client(store.address, "reader", n) for n in range(READERS)]
        self.faults, self.memory, self.false_alarms = Counter(), [], 0
        self.pids = store.pids()

    def run(self, seconds, has_faults):
        for client in self.clients:
            client.start(self.random.random())
        until("the first puts", lambda: all(acknowledged))
        started = reported = time.monotonic()
        while (now := time.monotonic()) < started + seconds:
            if has_faults:
                self.inject()
            self.wait_for_progress()
            time.sleep(self.random.uniform(0, 0.5))
            pids, self.pids = self.pids, self.store.pids()
            self.false_alarms += len(pids - self.pids)
            self.memory.append(self.store.megabytes())
            if now - reported > seconds / 20:
                reported = now
                figures = {"faults": self.faults.total(), **self.counts()}
                print(f"{now - started:4.0f} s  {row(figures)} | MB: {row(self.memory[-1])}")

    def inject(self):
        [target] = self.random.choices(list(TARGETS), TARGETS.values())
        is_freeze = self.random.random() < FREEZE_SHARE
        self.faults[f"{target} {'frozen' if is_freeze else 'killed'}"] += 1
        if target in ("writer", "reader"):
            client = self.random.choice([each for each in self.clients if each.kind == target])
            return self.freeze(client) if is_freeze else self.restart(client)
        pid = self.store.controller()
        if target == "volume":
            pid = self.random.choice(self.store.volumes())
        os.kill(pid, signal.SIGSTOP if is_freeze else signal.SIGKILL)
        until(f"a new {target}", lambda: len(self.store.pids() - {pid}) == VOLUMES + 1)
        until("the copies", lambda: all(map(self.store.has_all_copies, KEYS)))
        pids, self.pids = self.pids, self.store.pids()
        self.false_alarms += len(pids - self.pids - {pid})

    def freeze(self, client):
        os.kill(client.process.pid, signal.SIGSTOP)
        time.sleep(self.random.uniform(1, 5))
        client.tally.freezes += 1
        os.kill(client.process.pid, signal.SIGCONT)

    def restart(self, client):
        client.kill()
        client.start(self.random.random())

    def wait_for_progress(self):
        before = [(client.tally, client.tally.steps) for client in self.clients]
        until("a step by each client", lambda: all(tally.steps > n for tally, n in before))

    def counts(self):
        return {name: sum(getattr(each.tally, name) for each in self.clients) for name in COUNTS}

    def report(self, minutes):
        """Prints the figures, and returns what is wrong with them."""
        counts = {**self.counts(), "false_alarms": self.false_alarms}
        print(f"\nOperations: {row(counts)}")
        print(f"Faults: {self.faults.total()}  {row(dict(sorted(self.faults.items())))}")
        print(f"Longest stall: {max(each.tally.longest_call for each in self.clients):.2f} s")
        wrong = [name for name in ("wrong_reads", "lost_versions", "false_alarms") if counts[name]]
        if not self.memory:
            return wrong
        print("Memory in MB, the median of each quarter of the run:")
        size = len(self.memory)
        quarters = [self.memory[n * size // 4 : -(-(n + 1) * size // 4)] for n in range(4)]
        for name, noise in NOISE_MEGABYTES.items():
            medians = [median(sample[name] for sample in quarter) for quarter in quarters]
            print(f"  {name:<11}", *(f"{each:7.1f}" for each in medians))
            if name == "reserved" and minutes < MIN_ARENA_MINUTES:
                print("    (not judged: the run is too short)")
            elif medians[3] > medians[1] * ALLOWED_GROWTH + noise:  # the first one warms up
                wrong.append(f"growing memory ({name})")
        return wrong


def until(what, is_done):
    deadline, error = time.monotonic() + HEAL_SECONDS, None
    while time.monotonic() < deadline:
        try:
            if is_done():
                return
        except (ts.StoreError, OSError) as caught:
            error = caught
        time.sleep(0.05)
    raise UnhealedError(f"waited {HEAL_SECONDS} s for {what}; the last error was {error!r}")


def row(figures):
    return "  ".join(f"{name} {value:,.0f}" for name, value in figures.items())


def spin(parent):
    while os.getppid() == parent:
        sum(range(1_000_000))


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--busy", action="store_true", help="no faults; four busy loops a core")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    ts.put_state_dict  # noqa: B018 - imported once here, not in every fork
    with serving() as store:
        soak, wrong = Soak(store, options.seed), []
        for _ in range(4 * len(os.sched_getaffinity(0)) * options.busy):
            forking.Process(target=spin, args=[os.getpid()], daemon=True).start()
        try:
            soak.run(options.minutes * 60, has_faults=not options.busy)
        except UnhealedError as error:
            wrong.append(str(error))
        finally:
            for client in soak.clients:
                client.kill()
            wrong += soak.report(options.minutes)
    print(f"FAILED: {', '.join(wrong)}" if wrong else "Passed.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
