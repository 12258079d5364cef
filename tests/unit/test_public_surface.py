"""What a release offers stays offered. Run this file to print today's list.

Lines may be added to the fixture. Changing or removing one breaks somebody's program.
"""

import dataclasses
import enum
import inspect
from importlib import import_module
from pathlib import Path

import typer

import meshstore as ts
from meshstore._cli.app import app

RELEASED = Path(__file__).parents[1] / "fixtures" / "public-surface.txt"
MODULES = ["", ".dcp", ".logging", ".spmd", ".strategy", ".transport", ".transport.types", ".utils"]
RESULTS = [ts.Stat, ts.EntryStat, ts.PendingStat, ts.Usage, ts.VolumeUsage, ts.Plan, ts.Transfer]
RESULTS += [ts.ShardStat]


def parameters(name, function):
    """The positional ones in one line, as their order counts; each other in its own."""
    found = inspect.signature(function).parameters.values()
    bare = [(each.kind, str(each.replace(annotation=each.empty))) for each in found]
    keyword = inspect.Parameter.KEYWORD_ONLY
    yield f"{name}({', '.join(text for kind, text in bare if kind is not keyword)})"
    yield from (f"{name}(*, {text})" for kind, text in bare if kind is keyword)


def attributes(kind):
    is_dataclass = dataclasses.is_dataclass(kind)
    fields = [each.name for each in dataclasses.fields(kind)] if is_dataclass else []
    names = {*fields, *vars(kind)}
    return (f"{kind.__name__}.{name}" for name in names if not name.startswith("_"))


def describe(name, value):
    if value in RESULTS:
        return
    if not callable(value):
        yield f"{name} = {value!r}"
    elif not isinstance(value, type):
        yield from parameters(name, value)
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member}" for member in value.__members__)
    elif issubclass(value, Exception):
        bases = value.__mro__[1:-3]
        yield from (f"{name} derives from {base.__name__}" for base in bases)
    else:
        yield from parameters(name, value)
        yield from attributes(value)


def commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        prefix = f"$ meshstore {name}".strip()
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield " ".join([prefix, *(each.name.upper() for each in arguments)])
        for each in command.params:
            yield from (f"{prefix} {flag}" for flag in each.opts if flag.startswith("-"))


def surface():
    lines = {*commands(), *(line for kind in RESULTS for line in attributes(kind))}
    for module in (import_module("meshstore" + name) for name in MODULES):
        for name in module.__all__:
            lines |= {f"{module.__name__}.{name}", *describe(name, getattr(module, name))}
    return lines | set(blocking_surface())


def blocking_surface():
    """The rest of `meshstore.sync` is checked to equal `meshstore`, in test_sync.py."""
    module = import_module("meshstore.sync")
    for name in set(module.__all__) - set(ts.__all__):
        value = getattr(module, name)
        yield from (f"meshstore.sync.{name}", *describe(name, value))
        for method, function in inspect.getmembers(value, inspect.isfunction):
            if isinstance(value, type) and not method.startswith("_"):
                yield from parameters(f"{name}.{method}", function)


def test_nothing_that_was_released_has_changed():
    assert sorted(set(RELEASED.read_text().splitlines()) - surface()) == []


def test_nothing_becomes_public_unnoticed():
    assert sorted(surface() - set(RELEASED.read_text().splitlines())) == []


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
