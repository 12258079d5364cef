"""Errors in the command line's own words and exit codes."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from meshstore_core.errors import InvalidValueError, StoreError

from .output import complain, printable

_ADVICE = {
    "allow_pickle=True": "--allow-pickle",
    "ts.keys()": "`meshstore ls`",
    "ts.stat": "`meshstore stat`",
    "await ts.wait(key)": "wait for them",
}


def report(error: StoreError) -> None:
    complain(_reworded(str(error)))


def warn(text: str) -> None:
    complain(f"warning: {_reworded(text)}")


def _reworded(text: str) -> str:
    for in_python, here in _ADVICE.items():
        text = text.replace(in_python, here)
    return text


@contextmanager
def checking_flags() -> Iterator[None]:
    """What the library refuses here is a wrong command line."""
    try:
        yield
    except InvalidValueError as error:
        raise typer.BadParameter(printable(str(error))) from None
