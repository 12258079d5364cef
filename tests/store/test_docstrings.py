"""Runs the `>>>` examples in the public docstrings, and compares what they print.

An example may use `await` and `async with` at its top level, as in `python -m asyncio`. It finds:

- `torch` and `ts` imported. For the names that only `meshstore.sync` has, `ts` is that module.
- An empty folder as its working directory.
- An empty store of the default name, unless it calls `initialize` and so starts its own.
- A gloo process group of one rank, if it uses `dist.` or `init_device_mesh`.
"""

import ast
import asyncio
import doctest
import inspect
import logging
import re
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

import meshstore
import meshstore.sync
from meshstore._client import bridge
from meshstore._client.queries import listing

SUBMODULES = ["dcp", "logging", "spmd", "strategy", "transport", "transport.types", "utils", "sync"]
MODULES = [meshstore, *(import_module(f"meshstore.{name}") for name in SUBMODULES)]


def public_names():
    """Each public function and class once, by the first name under which it is exported."""
    found = {"meshstore.StoreActor": meshstore.StoreActor}  # not in `__all__`: it imports Monarch
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            is_blocking_twin = module is meshstore.sync and name in meshstore.__all__
            if callable(value) and not is_blocking_twin and value not in found.values():
                found[f"{module.__name__}.{name}"] = value
    return found


def public_methods():
    """The public methods and properties that those classes define themselves."""
    return {
        f"{owner}.{name}": getattr(kind, name)
        for owner, kind in public_names().items()
        if isinstance(kind, type)
        for name, member in vars(kind).items()
        if not name.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, classmethod | property))
    }


def starts_its_own_store(example):
    return uses(example, r"\.initialize(_spmd)?\(")


def uses(example, pattern):
    return any(re.search(pattern, step.source) for step in example.examples)


def examples():
    documented = {module.__name__: module for module in MODULES} | public_names() | public_methods()
    parse = doctest.DocTestParser().get_doctest
    parsed = [parse(value.__doc__ or "", {}, name, name, 0) for name, value in documented.items()]
    # Those that share a store run in a row, so that it starts only once.
    return sorted((each for each in parsed if each.examples), key=starts_its_own_store)


@pytest.fixture(scope="module")
def stop_the_store_at_the_end():
    yield
    meshstore.sync.shutdown()


@pytest.fixture
def default_store(example, stop_the_store_at_the_end):
    if starts_its_own_store(example):
        meshstore.sync.shutdown()
        yield
        meshstore.sync.shutdown()
        return
    try:
        rows = bridge.block(bridge.run(listing(meshstore.DEFAULT_TORCHSTORE_NAME, None, None)))
    except meshstore.UnavailableError:
        meshstore.sync.initialize()
    else:
        meshstore.sync.delete_batch([row.key for row in rows])
    yield


@pytest.fixture
def process_group(example):
    is_needed = uses(example, r"\bdist\.|init_device_mesh")
    if is_needed:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if is_needed:
        dist.destroy_process_group()


@pytest.fixture
def restored_logging():
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    yield
    root.setLevel(level)
    root.handlers[:] = handlers


@pytest.fixture
def top_level_await(monkeypatch):
    """doctest calls `exec`, which would drop the coroutine that a line with `await` makes."""
    with asyncio.Runner() as runner:

        def execute(code, names):
            if inspect.iscoroutine(result := eval(code, names)):
                runner.run(result)

        monkeypatch.setattr(doctest, "exec", execute, raising=False)
        yield


@pytest.mark.usefixtures("default_store", "process_group", "restored_logging", "top_level_await")
@pytest.mark.parametrize("example", examples(), ids=lambda example: example.name)
def test_the_example_prints_what_it_shows(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ts = meshstore.sync if example.name.startswith("meshstore.sync") else meshstore
    example.globs = {"__name__": "__main__", "torch": torch, "ts": ts}
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    results = runner.run(example, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, report.append)
    if results.failed:
        pytest.fail("".join(report), pytrace=False)
