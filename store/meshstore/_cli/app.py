"""Puts the commands together."""

import io
import sys

import typer

from meshstore_actors.protocol.errors import StoreError

from . import checkpoints, run, serving
from .output import console, printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
for _command in (
    checkpoints.inspect,
    checkpoints.verify,
    checkpoints.convert,
    checkpoints.diff,
    serving.serve,
    serving.worker,
):
    app.command()(_command)


@app.callback()
def _meshstore() -> None:
    """A distributed tensor store for PyTorch."""


def main() -> None:
    """Exits with 1 when the store or a file refuses, and with 2 on a wrong command line."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a name may not fit the locale
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="meshstore")
    except StoreError as error:
        console(stderr=True).print(
            f"meshstore: {printable(str(error))}", style="red", soft_wrap=True
        )
        sys.exit(1)
