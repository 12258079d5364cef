"""`meshstore doctor`."""

import contextlib
import json
import os
import platform
import resource
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import typer
from packaging.requirements import Requirement
from packaging.version import Version

from meshstore_core import addresses, host, nixl
from meshstore_core.copying import engine
from meshstore_core.errors import StoreError
from meshstore_core.memory import PAGE, SharedFile

from .output import Json, print_json, print_table, size

MIN_OPEN_FILES = 4096
MIN_SPARE_BYTES = 1 << 30
PROBE_SECONDS = 120
TESTED_TORCH = ((2, 11), (2, 13), (2, 16))


class Finding(NamedTuple):
    check: str
    status: str  # "ok", "warning" or "error"
    found: str
    fix: str = ""


def doctor(as_json: Json = False) -> None:
    """Check this machine: versions, transports and memory. Exits 1 if a store could not run."""
    findings = [
        *_versions(),
        *_torch_internals(),
        _copy_kernel(),
        *_transports(),
        *_memory(),
        _stores(),
    ]
    if as_json:
        print_json({"findings": [finding._asdict() for finding in findings]})
    else:
        rows = (
            (*each[:2], f"{each.found}. {each.fix}" if each.fix else each.found)
            for each in findings
        )
        print_table(["Check", "Status", "Found"], rows)
    raise typer.Exit(1 if any(finding.status == "error" for finding in findings) else 0)


def _judge(check: str, is_ok: bool, found: str, fix: str, otherwise: str = "warning") -> Finding:
    return Finding(check, "ok", found) if is_ok else Finding(check, otherwise, found, fix)


def _versions() -> Iterator[Finding]:
    yield Finding("meshstore", "ok", metadata.version("meshstore"))
    yield Finding("Python", "ok", f"{platform.python_version()} on Linux {platform.release()}")
    for required in map(Requirement, metadata.requires("meshstore") or ()):
        if required.name in ("torch", "torchmonarch"):
            fix = f"Run: pip install '{required}'"
            try:
                version = metadata.version(required.name)
            except metadata.PackageNotFoundError:
                yield Finding(required.name, "error", "not installed", fix)
            else:
                is_allowed = required.specifier.contains(version, prereleases=True)
                yield _judge(required.name, is_allowed, version, f"It is not supported. {fix}")


def _torch_internals() -> Iterator[Finding]:
    """For a release of torch that is new to us. Importing it to find out takes seconds."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        if Version(metadata.version("torch")).release[:2] in TESTED_TORCH:
            return
    check = "Torch's internals"
    try:
        missing = _ask_a_process("meshstore._dtensor.private", "missing")
    except ChildProcessError as error:
        yield Finding(check, "error", str(error), "Install a torch that has torch.distributed")
        return
    for name, feature in missing.items():
        yield Finding(
            check, "warning", f"no {name}, which turns off {feature}", "Upgrade meshstore"
        )
    if not missing:
        yield Finding(check, "ok", "all that meshstore uses are there")


def _ask_a_process(module: str, expression: str) -> Any:
    """Evaluate something that may crash or print, as native libraries do on the wrong machine."""
    program = f"import json, {module} as it; print(); print(json.dumps(it.{expression}))"
    try:
        done = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ChildProcessError(f"no answer in {PROBE_SECONDS} s") from None
    answers = [line for line in done.stdout.splitlines() if line.startswith(("{", '"'))]
    if done.returncode or not answers:
        last = done.stderr.strip().rpartition("\n")[2]
        raise ChildProcessError(last or f"exit code {done.returncode}")
    return json.loads(answers[-1])


def _copy_kernel() -> Finding:
    if not engine.IS_COMPILED:
        found = "not compiled, so a much slower NumPy runner copies instead"
        fix = "Install a C compiler and Python's headers, then reinstall meshstore"
        return Finding("Copy kernel", "warning", found, fix)
    streams = engine.BEST_METHOD is engine.Method.STREAMED
    return Finding("Copy kernel", "ok", f"compiled; {'streaming' if streams else 'plain'} stores")


def _transports() -> Iterator[Finding]:
    try:
        file = SharedFile(PAGE)
        has_huge_pages = file.fault_in([(0, PAGE)])
        kept = file.give_back([(0, PAGE)])
        os.close(file.fd)
    except OSError as error:
        yield Finding("SharedMemory", "error", str(error), "Allow memfd_create and mmap")
    else:
        yield Finding("SharedMemory", "ok", "usable")
        fix = "First puts are slower. They take Linux 6.1, with shmem_enabled not set to deny"
        yield _judge("Huge pages", has_huge_pages, "usable" if has_huge_pages else "none", fix)
        fix = "A volume keeps all that it has ever used, up to its capacity; set capacity="
        yield _judge("Freed memory", not kept, "not taken back" if kept else "taken back", fix)
    yield Finding("Stream, MonarchRPC", "ok", "usable")
    devices = _rdma_devices()
    way = (
        f"on {', '.join(devices)}" if devices else "over TCP only, as no RDMA device can be opened"
    )
    yield _nixl(way)
    yield Finding("MonarchRDMA", "ok", f"usable {way}", _turn_on("MonarchRDMA"))


def _nixl(way: str) -> Finding:
    if nixl.installed_build() is None:
        return Finding("NIXL", "ok", "not installed", f"Run: pip install nixl. {_turn_on('NIXL')}")
    try:
        build = _ask_a_process(nixl.__name__, "probe()")
    except ChildProcessError as error:
        fix = "Stream is used in its place. UCX_LOG_LEVEL=info says more"
        return Finding("NIXL", "warning", f"installed, but it does not start: {error}", fix)
    return Finding("NIXL", "ok", f"{build} is usable {way}", _turn_on("NIXL"))


def _turn_on(name: str) -> str:
    strategy = f"ts.LocalRankStrategy(ts.TransportType.{name})"
    return f"To turn it on: `meshstore serve --transport {name}`, or {strategy}"


def _rdma_devices(root: Path = Path("/")) -> list[str]:
    """Those that this process may open. A container lists its host's in /sys, usable or not."""
    return sorted(
        (entry / "ibdev").read_text().strip()
        for entry in root.glob("sys/class/infiniband_verbs/uverbs*")
        if os.access(root / "dev/infiniband" / entry.name, os.R_OK | os.W_OK)
    )


def _memory() -> Iterator[Finding]:
    total, spare = host.total_memory(), host.available_memory()
    share = size(host.default_capacity(1))
    found = f"{size(spare)} free of {size(total)}; volumes share {share} by default"
    yield _judge(
        "Memory", spare >= MIN_SPARE_BYTES, found, "Free some, or raise the container's limit"
    )
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    fix = f"The controller takes one for each client; raise `ulimit -n` to {MIN_OPEN_FILES}"
    yield _judge("Open files", files >= MIN_OPEN_FILES, f"at most {files:,}", fix)
    space = resource.getrlimit(resource.RLIMIT_AS)[0]
    is_unlimited = space == resource.RLIM_INFINITY
    fix = "Each volume maps four times its capacity; lift `ulimit -v`, or lower capacity="
    yield _judge("Address space", is_unlimited, "unlimited" if is_unlimited else size(space), fix)


def _stores() -> Finding:
    try:
        names = [address.name for address in addresses.running()]
    except StoreError as error:
        return Finding("Running stores", "error", str(error))
    return Finding("Running stores", "ok", ", ".join(names) or "none")
