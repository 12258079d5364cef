"""Runs the `>>>` examples in the public docstrings, and checks that each docstring is complete.

An example may use `await` and `async with` at its top level, as in `python -m asyncio`. It finds:

- `torch` and `ts` imported. For the names that only `meshstore.sync` has, `ts` is that module.
- An empty folder as its working directory.
- An empty store of the default name, unless it calls `initialize` and so starts its own.
- A gloo process group of one rank, if it uses `dist.` or `init_device_mesh`.
- torchrun's variables for a job of one rank, if it uses `spmd`.
"""

import ast
import asyncio
import doctest
import enum
import inspect
import logging
import re
import socket
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

import meshstore
import meshstore.sync
from meshstore._tensors.client import bridge
from meshstore._tensors.client.queries import listing

pytestmark = pytest.mark.default_settings

SUBMODULES = ["dcp", "logging", "spmd", "strategy", "transport", "transport.types", "utils", "sync"]
MODULES = [meshstore, *(import_module(f"meshstore.{name}") for name in SUBMODULES)]

# Users only receive these, so the example is in the function that returns them.
RESULTS = {
    "EntryStat",
    "PendingStat",
    "Plan",
    "ShardStat",
    "Stat",
    "Transfer",
    "Usage",
    "VolumeUsage",
}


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
    # Those that leave the default store running come first, so that it starts only once.
    return sorted(
        (each for each in parsed if each.examples),
        key=lambda each: (starts_its_own_store(each), uses(each, r"\.shutdown\(\)")),
    )


def sections(documented):
    """The text under each Google-style heading of a docstring, such as "Args"."""
    text = inspect.cleandoc(documented.__doc__ or "")
    return dict(re.findall(r"^(\w+):\n((?:(?: .*)?(?:\n|$))*)", text, re.MULTILINE))


def described(documented):
    """The names that have an entry under Args or Attributes."""
    found = sections(documented)
    text = found.get("Args", "") + found.get("Attributes", "")
    return set(re.findall(r"^    \**(\w+):", text, re.MULTILINE))


def parameters(documented):
    """A function's parameters, an enum's members, or the fields or parameters of a class."""
    if isinstance(documented, property):
        return set()
    if isinstance(documented, enum.EnumType):
        return set(documented.__members__)
    if isinstance(documented, type) and issubclass(documented, Exception):
        return set(inspect.get_annotations(documented))
    return set(inspect.signature(documented).parameters) - {"self"}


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
        rows = bridge.call(listing(meshstore.DEFAULT_TORCHSTORE_NAME, None, None))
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
def launcher(example, monkeypatch):
    if uses(example, "spmd"):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        place = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}
        for name, value in (place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}).items():
            monkeypatch.setenv(name, str(value))


@pytest.fixture
def shared_checkpointer_store(example, monkeypatch):
    """Only the class's own example starts a store, since that takes seconds."""
    if example.name != "meshstore.sync.Checkpointer":
        shared = partial(meshstore.sync.Checkpointer, store_name=meshstore.DEFAULT_TORCHSTORE_NAME)
        monkeypatch.setattr(meshstore.sync, "Checkpointer", shared)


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


@pytest.mark.filterwarnings("ignore:torch.distributed is .* single process")  # DCP's, with no group
@pytest.mark.usefixtures(
    "default_store", "process_group", "launcher", "restored_logging", "top_level_await"
)
@pytest.mark.usefixtures("shared_checkpointer_store")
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


@pytest.mark.parametrize("name", public_names())
def test_a_public_name_describes_its_parameters_and_has_an_example(name):
    documented = public_names()[name]
    assert documented.__doc__
    assert described(documented) == parameters(documented)
    is_error = isinstance(documented, type) and issubclass(documented, Exception)
    if not is_error and documented.__name__ not in RESULTS:
        assert ">>>" in sections(documented).get("Example", "")


@pytest.mark.parametrize("name", public_methods())
def test_a_public_method_describes_its_parameters(name):
    method = public_methods()[name]
    assert method.__doc__
    if not name.startswith("meshstore.dcp."):  # DCP calls these, and defines their parameters
        assert described(method) == parameters(method)
