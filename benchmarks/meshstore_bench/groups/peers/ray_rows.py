"""Ray's object store."""

import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from ...rows import Result, Row, Skipped, WrongValuesError
from ...setup import Setup, Store
from ...timing import Stopwatch, Trial, Yardstick, interleave
from ...values import check, distinct_values

# By default Ray probes an outside address to learn its own, and reports its use.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class _Ray:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def yardstick(self, *commands: str) -> Yardstick:
        """Times the last of the commands."""

        async def trial() -> float:
            assert self._process.stdin and self._process.stdout
            for command in commands:
                print(command, file=self._process.stdin, flush=True)
                if not (reply := self._process.stdout.readline()):
                    raise WrongValuesError(f"Ray's process ended at {command!r}")
            return float(reply)

        return Yardstick("Ray", trial)


@contextmanager
def _started(nbytes: int) -> Iterator[_Ray]:
    command = [sys.executable, "-W", "ignore", "-m", f"{__package__}.ray_process", str(nbytes)]
    if (
        shutil.which("unshare")
        and not subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode
    ):
        command = [*_ISOLATED, *command]
    pipes = subprocess.PIPE
    with subprocess.Popen(
        command, env=os.environ | _ON_LOOPBACK, stdin=pipes, stdout=pipes, text=True
    ) as process:
        yield _Ray(process)


async def measure(setup: Setup) -> AsyncIterator[Result]:
    if not find_spec("ray"):
        yield Skipped("Ray", "it is not installed; pip install ray")
        return
    sources = {"large": distinct_values(setup.nbytes), "small": distinct_values(4096)}
    destination = torch.zeros_like(sources["large"])

    async def put(store: Store, size: str) -> float:
        sources[size].add_(1)
        with Stopwatch() as watch:
            await store.put(size, sources[size])
        return watch.seconds

    async def first_put() -> float:
        async with setup.store() as fresh:
            return await put(fresh, "large")

    async def get(size: str, into: torch.Tensor | None) -> float:
        if into is not None:
            into.zero_()
        with Stopwatch() as watch:
            arrived = await store.get(size, into)
        check(arrived, sources[size], "a tensor")
        return watch.seconds

    async def view() -> float:
        viewing: Any = store.view
        with Stopwatch() as watch:
            async with viewing("large") as arrived:
                pass
        check(arrived, sources["large"], "a view")
        return watch.seconds

    with _started(setup.nbytes) as ray:
        fresh = ray.yardstick("start large", "put large")
        samples, reference = await interleave(first_put, fresh, setup.slow_rounds, warm_ups=0)
        yield Row(f"First put of {setup.size}", samples, setup.nbytes, reference, target=1)
        async with setup.store() as store:
            rows: list[tuple[str, Trial, str, int]] = [
                (f"Put {setup.size}", partial(put, store, "large"), "put large", setup.nbytes),
                (
                    f"Get {setup.size} into a tensor",
                    partial(get, "large", destination),
                    "fill large",
                    setup.nbytes,
                ),
                *([] if setup.lacks("view") else [(f"View {setup.size}", view, "view large", 0)]),
                ("Put 4 KiB", partial(put, store, "small"), "put small", 4096),
                ("Get 4 KiB", partial(get, "small", None), "view small", 4096),
            ]
            for workload, trial, command, nbytes in rows:
                rounds = setup.rounds * (20 if nbytes == 4096 else 1)
                samples, reference = await interleave(trial, ray.yardstick(command), rounds)
                yield Row(workload, samples, nbytes, reference, target=1)
