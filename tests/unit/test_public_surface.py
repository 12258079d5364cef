"""What the manual shows stays offered. Run this file to print the lines that the fixture lacks.

The surface is each name on the API page, what TorchStore's programs import, and each command with
the flags that the manual names. Lines may be added to the fixture. Changing or removing one breaks
somebody's program.
"""

import dataclasses
import enum
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import typer

from meshstore._cli.app import app

ROOT = Path(__file__).parents[2]
RELEASED = set((ROOT / "tests/fixtures/public-surface.txt").read_text().splitlines())
MANUAL = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
API_ENTRY = re.compile(r"^::: (meshstore\S+)\n( +options:\n +members: false)?", re.M)
TORCHSTORE_MODULES = ["logging", "spmd", "strategy", "transport", "transport.types", "utils"]
# Users only receive these, so their constructors may change.
RESULTS = {
    "EntryStat",
    "HolderStat",
    "PendingStat",
    "Plan",
    "ShardStat",
    "Stat",
    "Transfer",
    "Usage",
}
RESULTS |= {"sync.SavedStep", "sync.SaveReport", "VolumeUsage"}


def parameters(name, function):
    """The positional ones in one line, as their order counts, and each other in its own."""
    positional = []
    for parameter in inspect.signature(function).parameters.values():
        text = str(parameter.replace(annotation=parameter.empty))
        if parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name}(*, {text})"
        elif text != "self":
            positional.append(text)
    yield f"{name}({', '.join(positional)})"


def members(name, kind):
    """A class's own methods, and the attributes that are not its constructor's parameters."""
    names = set(vars(kind))
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    if name not in RESULTS:
        names -= set(inspect.signature(kind).parameters)
    for member in names:
        if member.startswith("_") or any(hasattr(base, member) for base in kind.__bases__):
            continue
        if inspect.isfunction(vars(kind).get(member)):
            yield from parameters(f"{name}.{member}", vars(kind)[member])
        else:
            yield f"{name}.{member}"


def describe(name, value, with_members):
    if not callable(value):
        yield f"{name} = {value!r}"
    elif not isinstance(value, type):
        yield from parameters(name, value)
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member}" for member in value.__members__)
    elif issubclass(value, Exception):
        yield from (f"{name} derives from {base.__name__}" for base in value.__bases__)
    else:
        if name not in RESULTS:
            yield from parameters(name, value)
        if with_members:
            yield from members(name, value)


def python_names():
    for path, hides_members in API_ENTRY.findall(MANUAL):
        if path.startswith("meshstore.integrations.") or path == "meshstore.StoreActor":
            continue  # these import their frameworks, and their own tests call them by name
        value = resolve_name(path)
        if not inspect.ismodule(value):
            yield from describe(path.removeprefix("meshstore."), value, not hides_members)
    for name in TORCHSTORE_MODULES:
        yield from (f"{name}.{member}" for member in import_module(f"meshstore.{name}").__all__)


def commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        prefix = f"$ meshstore {name}".strip()
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        yield " ".join([prefix, *(argument.name.upper() for argument in arguments)])
        for param in command.params:
            yield from (f"{prefix} {flag}" for flag in param.opts if flag.startswith("--"))


def documented():
    lines = set(python_names())
    for line in commands():
        flag = line.partition(" --")[2]
        if not flag or re.search(rf"--{flag}(?![\w-])", MANUAL):
            lines.add(line)
    return lines


def test_nothing_that_was_released_has_changed():
    assert sorted(RELEASED - {*python_names(), *commands()}) == []


def test_all_that_the_manual_shows_is_in_the_fixture():
    assert sorted(documented() - RELEASED) == []


if __name__ == "__main__":
    print(*sorted(documented() - RELEASED), sep="\n")
