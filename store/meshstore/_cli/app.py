"""Registers the subcommands, and turns their errors into messages and exit codes."""

import io
import sys
from typing import Annotated

import typer

from meshstore import __version__
from meshstore_bench.command import bench
from meshstore_core.errors import StoreError

from . import checkpoints, doctor, follow, keys, plan, run, serving, top
from .output import print_error, report

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    *(serving.serve, serving.worker, keys.ls, keys.stat, keys.rm, keys.save, keys.load, top.top),
    *(checkpoints.inspect, checkpoints.verify, checkpoints.convert, checkpoints.diff),
    *(follow.follow, plan.plan, doctor.doctor, bench),
):
    app.command()(_command)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command(add_help_option=False, context_settings={"ignore_unknown_options": True})(run.demo)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"meshstore {__version__}")
        raise typer.Exit


@app.callback()
def _meshstore(
    _: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_show_version,
            is_eager=True,
            help="Show meshstore's version and exit.",
        ),
    ] = False,
) -> None:
    """A distributed tensor store for PyTorch.

    Run `meshstore COMMAND --help` for a command's options. The exit code is 0 on success, 1 for an
    error from the store or a file, and 2 for a wrong command line.
    """


def main() -> None:
    """Run the command line. This is the entry point of `meshstore` and `python -m meshstore`."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the locale may be unable to encode a key
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="meshstore")
    except StoreError as error:
        report(error)
        sys.exit(1)
    except OSError as error:  # as when stdout is redirected to a full disk
        print_error(str(error))
        sys.exit(1)
