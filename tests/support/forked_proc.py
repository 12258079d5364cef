"""Monarch procs that are forked from the process which has imported torch. That saves seconds each.

Monarch starts a proc by running a command, and watches that process. So it is given a *stand-in*, a
shell that hands its environment through a pipe to a forked child, and then lives as long as the
child. The child is the real proc, and ends if Monarch kills the stand-in.
"""

import os
import runpy
import select
import sys
import tempfile
import threading
from pathlib import Path

from support.forked import Python

STAND_IN = 'env -0 > "$0/environment" && exec cat "$0/alive"'


def spawn_procs(count):
    """As `this_host().spawn_procs({"gpus": count})`."""
    from monarch._rust_bindings.monarch_hyperactor.host_mesh import BootstrapCommand
    from monarch.actor import this_host

    commands = []
    for _ in range(count):
        folder = tempfile.mkdtemp()
        os.mkfifo(f"{folder}/environment")
        os.mkfifo(f"{folder}/alive")
        Python(__file__, folder)
        commands.append(BootstrapCommand("/bin/sh", None, ["-c", STAND_IN, folder], {}))
    return this_host().spawn_procs(
        {"gpus": count}, bootstrap_command=lambda point: commands[point["gpus"]]
    )


def _exit_with_the_reader_of(pipe):
    poller = select.poll()
    poller.register(pipe, select.POLLERR)
    poller.poll()
    os._exit(1)


def _become_the_proc(folder):
    for setting in (folder / "environment").read_bytes().split(b"\0")[:-1]:
        name, _, value = setting.partition(b"=")
        os.environb[name] = value
    alive = os.open(folder / "alive", os.O_WRONLY)
    threading.Thread(target=_exit_with_the_reader_of, args=(alive,), daemon=True).start()
    runpy.run_module("monarch._src.actor.bootstrap_main", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become_the_proc(Path(sys.argv[1]))
