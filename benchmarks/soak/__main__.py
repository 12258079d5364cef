"""Sharded traffic under seeded random faults, with every read checked: `make soak`.

Exits 1 on a wrong read, a lost version, a failed drill, growing memory, a fault that does not heal,
or a service process that is replaced without cause. The driver may grow by what Monarch alone keeps
for as many processes. The seed fixes the faults and meshes, not their timing.
"""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from statistics import median

import torch
from drills import BrokenPromiseError, Drills
from served import FLAGS, VOLUMES, Served, UnhealedError, monarch_alone, serving, until
from traffic import COUNTS, KEYS, READERS, WRITERS, SoakClient, acknowledged, forking

import meshstore as ts

TARGETS = {"volume": 4, "controller": 3, "writer": 2, "reader": 2}  # and their weights
DRILLS = {Drills.volume_lost: 3, Drills.job_died: 2, Drills.store_restarted: 2}
DRILL_SHARE = 0.2
FREEZE_SHARE = 0.08
ALLOWED_GROWTH = 1.1
# Each replaced volume starts empty, so the arenas swing by half within a few faults.
MIN_ARENA_MINUTES = 2
NOISE_MEGABYTES = {"reserved": 32, "volumes": 8, "controller": 8, "supervisor": 8}


class Soak:
    def __init__(self, store, monarch, drills, seed):
        self.store, self.monarch, self.drills = store, monarch, drills
        self.random = random.Random(seed)
        self.clients = [SoakClient(store.address, "writer", n) for n in range(WRITERS)]
        self.clients += [SoakClient(store.address, "reader", n) for n in range(READERS)]
        self.faults, self.memory, self.false_alarms = Counter(), [], 0
        self.pids = store.pids()

    def run(self, seconds, has_faults):
        for client in self.clients:
            client.start(self.random.random())
        until("the first puts", lambda: all(acknowledged))
        started = reported = time.monotonic()
        while (now := time.monotonic()) < started + seconds:
            if has_faults:
                self.drill() if self.random.random() < DRILL_SHARE else self.inject()
            self.wait_for_progress()
            time.sleep(self.random.uniform(0, 0.5))
            pids, self.pids = self.pids, self.store.pids()
            self.false_alarms += len(pids - self.pids)
            self.memory.append(self.store.megabytes() | self.monarch.megabytes())
            if now - reported > seconds / 20:
                reported = now
                figures = {"faults": self.faults.total(), **self.counts()}
                print(f"{now - started:4.0f} s  {row(figures)} | MB: {row(self.memory[-1])}")

    def drill(self):
        [drill] = self.random.choices(list(DRILLS), DRILLS.values())
        name = f"{drill.__name__.replace('_', ' ')} in a step"
        self.faults[name] += 1
        try:
            drill(self.drills)
        except ts.StoreError as error:
            raise BrokenPromiseError(f"{name}: {error!r}") from error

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
        self.monarch.replace_a_process()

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
        medians = {
            name: [median(sample[name] for sample in quarter) for quarter in quarters]
            for name in self.memory[0]
        }
        for name, (first, second, third, last) in medians.items():
            print(f"  {name:<13} {first:7.1f} {second:7.1f} {third:7.1f} {last:7.1f}")
            allowed = second * ALLOWED_GROWTH  # the first quarter warms up
            if name == "supervisor":
                monarch = medians["Monarch alone"]
                allowed = second + max(monarch[3] - monarch[1], 0) * ALLOWED_GROWTH
            if name == "reserved" and minutes < MIN_ARENA_MINUTES:
                print("    (not judged: the run is too short)")
            elif name in NOISE_MEGABYTES and last > allowed + NOISE_MEGABYTES[name]:
                wrong.append(f"growing memory ({name})")
        return wrong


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
    torch.set_num_threads(1)  # the drills use torch here, and OpenMP does not survive a fork
    with (
        serving(*FLAGS) as started,
        monarch_alone() as monarch,
        Drills(random.Random(options.seed)) as drills,
    ):
        soak, wrong = Soak(Served(*started), monarch, drills, options.seed), []
        for _ in range(4 * len(os.sched_getaffinity(0)) * options.busy):
            forking.Process(target=spin, args=[os.getpid()], daemon=True).start()
        try:
            soak.run(options.minutes * 60, has_faults=not options.busy)
        except (UnhealedError, BrokenPromiseError) as error:
            wrong.append(str(error))
        finally:
            for client in soak.clients:
                client.kill()
            wrong += soak.report(options.minutes)
    print(f"FAILED: {', '.join(wrong)}" if wrong else "Passed.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
