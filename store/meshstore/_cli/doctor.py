"""`meshstore doctor`: checks whether this machine can run a store, and says what to fix."""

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
from meshstore_core.addresses import store_label
from meshstore_core.copying import engine
from meshstore_core.copying.methods import best_method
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
    """Check this machine's package versions, transports and memory.

    Each problem comes with advice. The exit code is 1 if a store could not run here.
    """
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
            (*finding[:2], f"{finding.found}. {finding.fix}" if finding.fix else finding.found)
            for finding in findings
        )
        print_table(["Check", "Status", "Found"], rows)
    raise typer.Exit(1 if any(finding.status == "error" for finding in findings) else 0)


def _finding(check: str, is_ok: bool, seen: str, fix: str) -> Finding:
    """Return an "ok" finding, or else a warning with its `fix`."""
    return Finding(check, "ok", seen) if is_ok else Finding(check, "warning", seen, fix)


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
                yield _finding(required.name, is_allowed, version, f"It is not supported. {fix}")


def _torch_internals() -> Iterator[Finding]:
    """Check that torch has the private names that meshstore uses.

    That takes an import of torch, which is slow, so it is skipped for the tested releases.
    """
    with contextlib.suppress(metadata.PackageNotFoundError):
        if Version(metadata.version("torch")).release[:2] in TESTED_TORCH:
            return
    check = "Torch's internals"
    try:
        missing = _evaluate_in_subprocess("meshstore._tensors.dtensor.private", "missing")
    except ChildProcessError as error:
        yield Finding(check, "error", str(error), "Install a torch that has torch.distributed")
        return
    for name, feature in missing.items():
        yield Finding(
            check, "warning", f"torch has no {name}, which turns off {feature}", "Upgrade meshstore"
        )
    if not missing:
        yield Finding(check, "ok", "all that meshstore uses are present")


def _evaluate_in_subprocess(module: str, expression: str) -> Any:
    """Evaluate `module.expression` in a new process, and return its result through JSON.

    Native libraries may crash or print on the wrong machine, which must not spoil the report.
    """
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
        seen = "not compiled, so copies fall back to NumPy and are much slower"
        fix = "Install meshstore from a wheel, or again with a C compiler and Python's headers"
        return Finding("Copy kernel", "warning", seen, fix)
    return Finding("Copy kernel", "ok", f"compiled; large copies use {best_method().description}")


def _transports() -> Iterator[Finding]:
    try:
        file = SharedFile(PAGE)
        has_huge_pages = file.fault_in([(0, PAGE)])
        kept = file.give_back([(0, PAGE)])
        os.close(file.fd)
    except OSError as error:
        yield Finding(
            "SharedMemory",
            "error",
            str(error),
            "Allow memfd_create and mmap in the sandbox or container",
        )
    else:
        yield Finding("SharedMemory", "ok", "usable")
        fix = (
            "The first put into new memory is slower. Huge pages need Linux 6.1 or later, and "
            "/sys/kernel/mm/transparent_hugepage/shmem_enabled not set to deny"
        )
        yield _finding("Huge pages", has_huge_pages, "usable" if has_huge_pages else "none", fix)
        fix = (
            "A volume keeps all the memory that it has ever used, up to its capacity. Set "
            "capacity= to what this host can spare"
        )
        yield _finding(
            "Freed memory",
            not kept,
            "not returned to the system" if kept else "returned to the system",
            fix,
        )
    yield Finding("Stream, MonarchRPC", "ok", "usable")
    devices = _rdma_devices()
    route = (
        f"on {', '.join(devices)}" if devices else "over TCP only, as no RDMA device can be opened"
    )
    yield _nixl(route)
    yield Finding("MonarchRDMA", "ok", f"usable {route}", _how_to_turn_on("MonarchRDMA"))


def _nixl(route: str) -> Finding:
    if nixl.installed_build() is None:
        return Finding(
            "NIXL", "ok", "not installed", f"Run: pip install nixl. {_how_to_turn_on('NIXL')}"
        )
    try:
        build = _evaluate_in_subprocess(nixl.__name__, "probe()")
    except ChildProcessError as error:
        fix = "Stream is used in its place. Set UCX_LOG_LEVEL=info to see why"
        return Finding("NIXL", "warning", f"installed, but it does not start: {error}", fix)
    return Finding("NIXL", "ok", f"{build} is usable {route}", _how_to_turn_on("NIXL"))


def _how_to_turn_on(name: str) -> str:
    strategy = f"ts.LocalRankStrategy(ts.TransportType.{name})"
    return f"To turn it on: `meshstore serve --transport {name}`, or {strategy}"


def _rdma_devices(root: Path = Path("/")) -> list[str]:
    """Return the RDMA devices that this process may open.

    In a container, /sys lists the host's devices even if they cannot be used.
    """
    return sorted(
        (entry / "ibdev").read_text().strip()
        for entry in root.glob("sys/class/infiniband_verbs/uverbs*")
        if os.access(root / "dev/infiniband" / entry.name, os.R_OK | os.W_OK)
    )


def _memory() -> Iterator[Finding]:
    total, spare = host.total_memory(), host.available_memory()
    share = size(host.default_capacity(1))
    seen = f"{size(spare)} free of {size(total)}; volumes share {share} by default"
    yield _finding(
        "Memory",
        spare >= MIN_SPARE_BYTES,
        seen,
        "Free some memory, or raise the container's limit",
    )
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    fix = f"The controller needs one for each client. Raise `ulimit -n` to {MIN_OPEN_FILES}"
    yield _finding("Open files", files >= MIN_OPEN_FILES, f"at most {files:,}", fix)
    space = resource.getrlimit(resource.RLIMIT_AS)[0]
    is_unlimited = space == resource.RLIM_INFINITY
    fix = "Each volume maps four times its capacity. Raise `ulimit -v`, or lower capacity="
    yield _finding("Address space", is_unlimited, "unlimited" if is_unlimited else size(space), fix)


def _stores() -> Finding:
    try:
        names = [store_label(address.name) for address in addresses.running()]
    except StoreError as error:
        return Finding("Running stores", "error", str(error))
    return Finding("Running stores", "ok", ", ".join(names) or "none")
