"""Prints tables, progress bars, JSON and errors.

Keys and names come from a store or a file and may hold anything. They are always shown as plain
text, never as Rich markup or terminal escape codes.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Annotated

import typer
from rich import box, filesize
from rich.console import Console, Group
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn
from rich.table import Table
from rich.text import Text

from meshstore_core.errors import InvalidValueError, StoreError
from meshstore_core.messages.records import HolderStat

MAX_LAID_OUT_ROWS = 1000

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot move the cursor or hide text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # so that lines are not wrapped in a pipe
    return console


def print_line(text: str) -> None:
    console().print(printable(text), soft_wrap=True)


def print_json(data: dict[str, object]) -> None:
    print(json.dumps(data, indent=2))


def size(nbytes: float) -> str:
    return filesize.decimal(int(nbytes))


def duration(seconds: float) -> str:
    return str(timedelta(seconds=max(round(seconds), 0)))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_error(text: str) -> None:
    console(stderr=True).print(f"meshstore: {printable(text)}", style="red", soft_wrap=True)


def print_table(columns: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table. A long one is tab-separated, since Rich takes a millisecond for each row."""
    listed = list(rows)
    if len(listed) <= MAX_LAID_OUT_ROWS:
        return console().print(table(columns, listed))
    for row in ([title.lstrip(">") for title in columns], *listed):
        print("\t".join(map(_cell, row)))


def table(columns: list[str], rows: Iterable[Iterable[object]]) -> Table:
    """Build a Rich table. A column whose title starts with ">" is right-aligned."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in columns:
        made.add_column(
            title.lstrip(">"), justify="right" if ">" in title else "left", overflow="fold"
        )
    for row in rows:
        made.add_row(*(Text(_cell(value)) for value in row))
    return made


def first_rows(columns: list[str], rows: list[list[object]], most: int) -> Group:
    """Build a section with the start of a table, which is empty if there are no rows."""
    section = Group("", table(columns, rows[:most])) if rows else Group()
    if len(rows) > most:
        section.renderables.append(f"and {len(rows) - most:,} more, which --json lists")
    return section


def holders_table(holders: list[HolderStat], most: int) -> Group:
    """Build one row for all who hold the same version, with the one that is longest behind."""
    groups: dict[object, list[HolderStat]] = {}
    for holder in holders:  # the store lists those first
        likeness = holder.key, holder.kind, holder.version, holder.behind_seconds > 0
        groups.setdefault(likeness, []).append(holder)
    rows: list[list[object]] = []
    for first, *others in groups.values():
        process = f"{first.process} and {len(others):,} more" if others else first.process
        held = duration(first.held_seconds)
        behind = duration(first.behind_seconds) if first.behind_seconds else ""
        rows.append([first.key, first.kind, process, first.version, first.newest, held, behind])
    columns = ["Key", "Held by", "Process", ">Version", ">Newest", ">For", ">Behind for"]
    return first_rows(columns, rows, most)


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))


@contextmanager
def progress_bar(action: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """Show a bar on stderr if that is a terminal. Yields a function that adds bytes to it."""
    errors = console(stderr=True)
    columns = (action, BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=errors, disable=not errors.is_terminal) as bar:
        task = bar.add_task(action, total=total)
        yield lambda nbytes: bar.advance(task, nbytes)


# The library's messages give advice for Python callers. These are the command line's equivalents.
_ADVICE = {
    "allow_pickle=True": "--allow-pickle",
    "ts.keys()": "`meshstore ls`",
    "ts.stat": "`meshstore stat`",
    "await ts.wait(key)": "wait for them",
}


def report(error: StoreError) -> None:
    print_error(_reworded(str(error)))


def warn(text: str) -> None:
    print_error(f"warning: {_reworded(text)}")


def _reworded(text: str) -> str:
    for in_python, here in _ADVICE.items():
        text = text.replace(in_python, here)
    return text


@contextmanager
def checking_flags() -> Iterator[None]:
    """Report a value that the library refuses in this block as a usage error, with exit code 2."""
    try:
        yield
    except InvalidValueError as error:
        raise typer.BadParameter(printable(str(error))) from None
