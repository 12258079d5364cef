"""Commands that hand over to another program."""

import errno
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

_SHIM = Path(__file__).parent.parent / "_shim"


def demo(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Reshard a tensor between two meshes, and check it. --help lists the sizes to set."""
    example = Path(__file__).parent / "examples" / "reshard.py"
    os.execv(sys.executable, [sys.executable, str(example), *(arguments or ())])


def run(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run a TorchStore program on meshstore. Also covers the processes that it starts."""
    search = os.pathsep.join(filter(None, [str(_SHIM), os.environ.get("PYTHONPATH")]))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):  # the command would inherit that
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        if not command[0]:
            raise FileNotFoundError(errno.ENOENT, "the name is empty")
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": search})
    except OSError as error:
        hint = "; to run a script, put python before it" if command[0].endswith(".py") else ""
        print(f"meshstore: cannot run {command[0]!r}: {error.strerror}{hint}", file=sys.stderr)
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
