"""Gets between two hosts, which are network namespaces, beside other ways over the same link.

The store does not encrypt, as those ways do not, except in the rows that say so.
Every get reads a version that its host has not seen. Nothing else runs in this process
meanwhile, so it waits for the others by blocking.
"""

import json
import subprocess
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from meshstore_core import nixl

from ... import llama
from ...namespaces import Host, Network
from ...rows import Reference, Result, Row, Skipped, WrongValuesError
from ...setup import Setup

READERS = 4
TCP_TARGET = 1.17  # 85% of its speed, rounded down
MANY_WRITERS = 256
MANY_WRITERS_TARGET = 1.25
ONCE_TARGET = 1.05  # the same bytes, and each reader's own requests
DELTA_TARGET = 1 / 20
ENCRYPTED_TARGET = 1.6
NOT_ENCRYPTED = {"MESHSTORE_ENCRYPT": "0"}
UCX_OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}


async def measure(setup: Setup) -> AsyncIterator[Result]:
    workload = f"Get {setup.size} between hosts"
    if setup.module != "meshstore":
        yield Skipped(workload, f"{setup.module} has no standing store")
        return
    with TemporaryDirectory(prefix="meshstore-bench-") as folder, closing(Network(2)) as network:
        try:
            network.build()
        except (OSError, subprocess.CalledProcessError) as error:
            why = getattr(error, "stderr", b"").decode().strip() or error
            yield Skipped(workload, f"network namespaces need root and iproute2 ({why})")
            return
        with ExitStack() as services:
            for row in _NetworkRun(setup, network, Path(folder), services).rows():
                yield row


class _Peer:
    """A process that runs the methods of a class in `peer`, one for each line that it is sent."""

    def __init__(self, host: Host, role: str, nbytes: int, folder: Path, **env: str) -> None:
        # Whatever Monarch logs goes away with the folder.
        env |= {"TMPDIR": str(folder), "MONARCH_FILE_LOG": "error"}
        self._process = host.start("-m", __name__, role, nbytes, env=env)

    def tell(self, *command: object) -> None:
        print(json.dumps(command), file=self._process.stdin, flush=True)

    def answer(self) -> Any:
        result, wrong = json.loads(_next_line(self._process))
        if wrong:
            raise WrongValuesError(wrong)
        return result

    def ask(self, *command: object) -> Any:
        self.tell(*command)
        return self.answer()

    def end(self) -> None:
        self._process.kill()
        self._process.wait()


class _NetworkRun:
    def __init__(self, setup: Setup, network: Network, folder: Path, services: ExitStack) -> None:
        self.setup, self.folder, self.services = setup, folder, services
        self.there, self.here = network.hosts
        self.address = str(folder / "address")
        self.version = 0
        self.writer = _Peer(self.there, "WriterHost", setup.nbytes, folder)
        self.readers = [
            _Peer(self.here, "ReaderHost", setup.nbytes, folder) for _ in range(READERS)
        ]
        self.reader = self.readers[0]

    def rows(self) -> Iterator[Result]:
        flags = f"--bind={self.there.ip}", f"--address-file={self.address}"
        _start(self.services, self.there, "serve", *flags, **NOT_ENCRYPTED)
        _ask_all([self.writer, *self.readers], "connect", self.address)
        yield from self._other_ways()
        self.writer.tell("hold_model", MANY_WRITERS)
        self.reader.ask("hold_model")
        self.writer.answer()
        yield from self._gets("no volume here")
        with ExitStack() as others:  # they take a third of the run's memory, so they end early
            yield from self._beside_stream(others)
        _start(self.services, self.here, "worker", self.address)
        yield from self._gets("host cache")
        yield from self._deltas()

    def _other_ways(self) -> Iterator[Row]:
        rendezvous, nbytes = str(self.folder / "gloo"), self.setup.nbytes
        self.reader.ask("dial", self.here.ip, *self.writer.ask("listen", self.there.ip))
        self.writer.tell("join_gloo", rendezvous, 0)
        self.reader.ask("join_gloo", rendezvous, 1)
        self.writer.answer()
        trials = [partial(self._send, way) for way in ("tcp", "gloo", "monarch")]
        tcp, gloo, monarch = _in_turn(trials, self.setup.slow_rounds, warm_ups=1)
        yield Row(f"Send {self.setup.size} between hosts, raw TCP", tcp, nbytes)
        yield Row("  by gloo send/recv", gloo, nbytes, Reference("TCP", tcp))
        yield Row("  by Monarch calls", monarch, nbytes, Reference("TCP", tcp))

    def _gets(self, route: str) -> Iterator[Row]:
        trials: list[Callable[[], float]] = [
            partial(self._send, "tcp"),
            lambda: self._get("whole", [self.reader])[0],
            lambda: self._get("sharded", [self.reader])[0],
        ]
        tcp, plain, resharded = _in_turn(trials, (self.setup.rounds + 1) // 2, warm_ups=2)
        nbytes, reference = self.setup.nbytes, Reference("TCP", tcp)
        yield Row(f"Get between hosts, {route}", plain, nbytes, reference, TCP_TARGET)
        yield Row("  Shard(0) on 4 as 4 column slices", resharded, nbytes, reference, TCP_TARGET)
        yield self._many_writers()
        one, many = (self._get("whole", self.readers[:count])[1] for count in (1, READERS))
        yield Row("  on the wire, 1 reader", [one], 0, Reference("size", [nbytes / 1e6]), unit="MB")
        target = ONCE_TARGET if route == "host cache" else None
        once = Reference("reader", [one])
        yield Row(f"  on the wire, {READERS} readers", [many], 0, once, target, unit="MB")

    def _beside_stream(self, others: ExitStack) -> Iterator[Result]:
        """The same gets from a store that encrypts, and from one with NIXL, over the same TCP."""
        stream, encrypted, size = "Stream (not encrypted)", "Stream (encrypted)", self.setup.size
        pairs = {stream: (self.writer, self.reader)}
        pairs[encrypted] = self._another_store(others, "Stream", {"MESHSTORE_ENCRYPT": "1"})
        if nixl.installed_build():
            pairs["NIXL"] = self._another_store(others, "NIXL", UCX_OVER_TCP)
        else:
            yield Skipped("Get between hosts by NIXL", "it needs the nixl extra")

        def get(layout: str, writer: _Peer, reader: _Peer) -> float:
            return self._get(layout, [reader], writer)[0]

        cases = [(name, layout) for name in pairs for layout in ("whole", "sharded")]
        trials = [partial(get, layout, *pairs[name]) for name, layout in cases]
        seconds = dict(zip(cases, _in_turn(trials, self.setup.slow_rounds, 2), strict=True))
        for name, layout in cases:
            if pairs[name][1].ask("transport") != name.split()[0]:
                raise WrongValuesError(f"{name} fell back to another transport")
            workload = f"Get {size} by {name}, measured over TCP"
            yield Row(
                workload if layout == "whole" else "  Shard(0) on 4 as 4 column slices",
                seconds[name, layout],
                self.setup.nbytes,
                None if name == stream else Reference("not encrypted", seconds[stream, layout]),
                ENCRYPTED_TARGET if name == encrypted else None,
            )

    def _another_store(
        self, cleanup: ExitStack, transport: str, env: dict[str, str]
    ) -> tuple[_Peer, _Peer]:
        """With a writer and a reader of its own, as UCX is set for a whole process."""
        address, nbytes = f"{self.address}-{transport}", self.setup.nbytes
        writer = _Peer(self.there, "WriterHost", nbytes, self.folder, **env)
        reader = _Peer(self.here, "ReaderHost", nbytes, self.folder, **env)
        flags = f"--bind={self.there.ip}", f"--address-file={address}", f"--name={transport}"
        _start(cleanup, self.there, "serve", *flags, f"--transport={transport}", **env)
        cleanup.callback(writer.end)
        cleanup.callback(reader.end)
        _ask_all([writer, reader], "connect", address)
        return writer, reader

    def _many_writers(self) -> Row:
        nbytes = llama.size(llama.entries(self.setup.nbytes), llama.TENSOR_PARALLEL)

        def get() -> float:
            self.reader.ask("expect_model")
            self.writer.ask("put_model")
            return float(self.reader.ask("get_model"))

        trials: list[Callable[[], float]] = [partial(self._send, "tcp", nbytes), get]
        tcp, seconds = _in_turn(trials, (self.setup.rounds + 1) // 2, warm_ups=3)
        workload = f"  {nbytes / 1e6:,.0f} MB as 1 of 8 TP ranks, from {MANY_WRITERS} FSDP ranks"
        return Row(workload, seconds, nbytes, Reference("TCP", tcp), MANY_WRITERS_TARGET)

    def _deltas(self) -> Iterator[Row]:
        def train() -> None:
            self.version += 1
            _ask_all([self.writer, self.reader], "train", self.version)

        def get(key: str) -> tuple[float, float]:
            self.writer.ask("put_weights", key, key == "delta")
            return self._read([self.reader], "get_weights", key)

        trials: list[Callable[[], Any]] = [train, partial(get, "full"), partial(get, "delta")]
        _, full, delta = _in_turn(trials, self.setup.slow_rounds, warm_ups=2)
        (full_seconds, full_wire), (seconds, wire) = (
            map(list, zip(*each, strict=True)) for each in (full, delta)
        )
        workload = "Get with delta=True, 1% of bf16 changed"
        yield Row(workload, seconds, self.setup.nbytes, Reference("full", full_seconds))
        yield Row("  on the wire", wire, 0, Reference("full", full_wire), DELTA_TARGET, unit="MB")

    def _send(self, way: str, *nbytes: int) -> float:
        self.reader.ask("clear")
        self.writer.tell(f"send_{way}", *nbytes)
        seconds = self.reader.ask(f"receive_{way}", *nbytes)
        self.writer.answer()
        self.reader.ask("check", *nbytes)
        return float(seconds)

    def _get(
        self, layout: str, readers: list[_Peer], writer: _Peer | None = None
    ) -> tuple[float, float]:
        self.version, writer = self.version + 1, writer or self.writer
        _ask_all([writer, *readers], "advance", self.version)
        writer.ask(f"put_{layout}")
        return self._read(readers, f"get_{layout}")

    def _read(self, readers: list[_Peer], method: str, *args: object) -> tuple[float, float]:
        """Seconds, and megabytes on the wire both ways. Nobody clears or checks meanwhile."""
        _ask_all(readers, "clear")
        before = sum(self.here.wire_bytes())
        seconds = max(_ask_all(readers, method, *args))
        megabytes = (sum(self.here.wire_bytes()) - before) / 1e6
        _ask_all(readers, "check_columns" if method == "get_sharded" else "check")
        return seconds, megabytes


def _start(cleanup: ExitStack, host: Host, *command: str, **env: str) -> None:
    process = host.start("-m", "meshstore", *command, env=env)
    cleanup.callback(process.wait)
    cleanup.callback(process.terminate)
    _next_line(process)  # it is ready


def _ask_all(peers: list[_Peer], *command: object) -> list[Any]:
    for peer in peers:
        peer.tell(*command)
    return [peer.answer() for peer in peers]


def _in_turn(trials: Sequence[Callable[[], Any]], rounds: int, warm_ups: int) -> list[list[Any]]:
    """Each trial's samples. They alternate, so that a noisy machine slows all alike."""
    taken = [[trial() for trial in trials] for _ in range(warm_ups + rounds)]
    return [list(samples) for samples in zip(*taken[warm_ups:], strict=True)]


def _next_line(process: "subprocess.Popen[str]") -> str:
    if process.stdout and (line := process.stdout.readline()):
        return str(line)
    raise subprocess.CalledProcessError(process.wait(), process.args)
