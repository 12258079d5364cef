"""`meshstore demo` and `meshstore run`, which replace this process with another program."""

import errno
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

_SHIM = Path(__file__).parent.parent / "_shim"


def demo(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Reshard a tensor between two meshes, and check the result."""
    example = Path(__file__).parent / "examples" / "reshard.py"
    os.execv(sys.executable, [sys.executable, str(example), *(arguments or ())])


def run(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run a TorchStore program on meshstore, without changing it.

    In COMMAND, and in the processes that it starts, `import torchstore` gives meshstore.

    Example: meshstore run -- python train.py
    """
    search = os.pathsep.join(filter(None, [str(_SHIM), os.environ.get("PYTHONPATH")]))
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        if not command[0]:
            raise FileNotFoundError(errno.ENOENT, "the name is empty")
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": search})
    except OSError as error:
        hint = "; to run a script, put python before it" if command[0].endswith(".py") else ""
        print(f"meshstore: cannot run {command[0]!r}: {error.strerror}{hint}", file=sys.stderr)
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
