"""Checks that a store outlasts a stopped driver, and does not outlast a killed one.

    python benchmarks/stopped_driver.py [--seconds 150] [--tries 10]

The tries run side by side. Half of the drivers are `meshstore serve`, and half are programs that
call `ts.initialize`. Monarch looks for orphans once a minute, so a pause must be over two minutes
to show anything.
"""

import argparse
import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import meshstore as ts

PROGRAM = """
import asyncio, pathlib, signal, sys
import meshstore as ts

asyncio.run(ts.initialize(capacity="64MiB"))
pathlib.Path(sys.argv[1]).write_text(asyncio.run(ts.address()))
print("The store is ready.", flush=True)
while True:
    signal.pause()
"""
BEFORE_SECONDS = 25  # Monarch watches a process only from its first keepalive on
AFTER_SECONDS = 70  # until Monarch has looked for orphans once more
END_SECONDS = 60
VALUE = torch.arange(1_000_000)


def start(number, file):
    serve = ["-m", "meshstore", "serve", "--capacity=64MiB", f"--name=try-{number}"]
    words = ["-c", PROGRAM, file] if number % 2 else [*serve, f"--address-file={file}"]
    return subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, text=True)


def family_of(pid):
    listed = [each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children")]
    return {pid, *(p for child in " ".join(listed).split() for p in family_of(int(child)))}


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


async def is_whole(name, family):
    try:
        await ts.put("new", VALUE + 1, name)
        found = await ts.get_batch(["old", "new"], name)
    except ts.StoreError as error:
        print(f"{name}: {error}")
        return False
    has_both = torch.equal(found["old"], VALUE) and torch.equal(found["new"], VALUE + 1)
    return has_both and all(map(is_alive, family))


async def heals(name):
    """Whether the driver still replaces a volume."""
    [old] = (await ts.usage(store_name=name)).volumes
    os.kill(old.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(END_SECONDS):
            while [v.pid for v in (await ts.usage(store_name=name)).volumes] in ([], [old.pid]):
                await asyncio.sleep(0.2)
            return True
    return False


async def check(seconds, tries, folder, cleanup):
    drivers = {}
    for number in range(tries):
        name, file = f"try-{number}", folder / str(number)
        driver = drivers[name] = cleanup.enter_context(start(number, file))
        cleanup.callback(driver.kill)
        if "is ready" not in driver.stdout.readline():
            sys.exit("A store did not start.")
        await ts.connect(file, store_name=name)
        await ts.put("old", VALUE, name)
    families = {name: family_of(driver.pid) for name, driver in drivers.items()}
    await asyncio.sleep(BEFORE_SECONDS)
    counts = []

    def report(what, results):
        counts.append(sum(results))
        print(f"{what}: {counts[-1]} of {tries}", flush=True)

    for number, pause, what in [
        (signal.SIGSTOP, seconds, f"Whole after {seconds:g} s with the driver stopped"),
        (signal.SIGCONT, AFTER_SECONDS, f"Whole {AFTER_SECONDS} s after it went on"),
    ]:
        for driver in drivers.values():
            driver.send_signal(number)
        await asyncio.sleep(pause)
        report(what, await asyncio.gather(*map(is_whole, families, families.values())))
    if min(counts) < tries:
        return False
    report("Still replace a volume that dies", [await heals(name) for name in drivers])

    last = [family_of(driver.pid) for driver in drivers.values()]
    for driver in drivers.values():
        driver.kill()
    deadline = time.monotonic() + END_SECONDS
    while any(is_alive(pid) for each in last for pid in each) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    report("No process left by a killed driver", [not any(map(is_alive, each)) for each in last])
    return min(counts) == tries


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--tries", type=int, default=10)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        os.environ["TMPDIR"] = tempfile.tempdir = folder  # killed processes leave sockets there
        has_passed = asyncio.run(check(flags.seconds, flags.tries, Path(folder), cleanup))
    sys.exit(0 if has_passed else "FAILED")


if __name__ == "__main__":
    main()
