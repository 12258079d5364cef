"""Finds out whether this process is in a Monarch job, and where, without starting Monarch.

It looks only at a Monarch that is already imported. That takes private Monarch APIs, which the
client uses nowhere else.
"""

import contextlib
import contextvars
import gc
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshstore_core.errors import InvalidValueError
from meshstore_core.net.interfaces import monarch_place

_MONARCH = "monarch._src.actor.actor_mesh"


class MeshPlace(NamedTuple):
    job: str
    rank: int
    size: int  # of the whole proc mesh, even for an actor that was spawned on a slice of it


@dataclass
class _Facts:
    """What is known about this process. A forked child starts with new ones."""

    token: str = field(default_factory=lambda: os.urandom(8).hex())
    forked_from_monarch: bool = False  # Monarch does not survive a fork
    scheme: str | None = None
    place: MeshPlace | None = None
    actor_context: contextvars.Context | None = None


_facts = _Facts()


def process_token() -> str:
    """Return a random name for this process, which a forked child does not share."""
    return _facts.token


def can_use_monarch() -> bool:
    return not _facts.forked_from_monarch


def has_monarch_ended() -> bool:
    """Whether Monarch has stopped this job's processes, as its exit handler does.

    Any further call to Monarch panics.
    """
    return can_use_monarch() and getattr(sys.modules.get(_MONARCH), "_shutdown_claimed", False)


def monarch_context() -> contextvars.Context | None:
    """Return a context in which Monarch calls belong to this process's job, or None if no job."""
    monarch = sys.modules.get(_MONARCH)
    if monarch is None or not can_use_monarch():
        return None
    current = contextvars.copy_context()
    if not _is_actor_process():
        return current if monarch._client_context.try_get() is not None else None
    if _is_an_actors(current, monarch):
        return current
    # A thread that an actor started has no context, and Monarch would make it a job of its own.
    if _facts.actor_context is None:
        contexts = (
            candidate for candidate in gc.get_objects() if type(candidate) is contextvars.Context
        )
        _facts.actor_context = next((c for c in contexts if _is_an_actors(c, monarch)), None)
    return None if _facts.actor_context is None else _facts.actor_context.copy()


def job_context() -> contextvars.Context | None:
    """As `monarch_context`, but None also once Monarch has ended."""
    return None if has_monarch_ended() else monarch_context()


def is_monarch_job() -> bool:
    """Whether this process is in a Monarch job, or has enabled a transport to start one."""
    has_transport = getattr(sys.modules.get(_MONARCH), "_transport", None) is not None
    return job_context() is not None or (has_transport and not has_monarch_ended())


def may_drive_stores() -> bool:
    """Whether this process or its Monarch job may have started a store."""
    return "meshstore_actors.launch" in sys.modules or job_context() is not None


def monarch_scheme() -> str | None:
    """Return how Monarch communicates here: "ipc", "tcp" or "tls", or None if not yet decided."""
    monarch = sys.modules.get(_MONARCH)
    if monarch is None or not can_use_monarch():
        return None
    if (context := monarch_context()) is None:
        return _facts.scheme
    return _place_in(context)[0]


def monarch_host() -> str | None:
    """Return the address at which Monarch reaches this process over the network, if it does."""
    context = monarch_context()
    return None if context is None else _place_in(context)[1]


def _place_in(context: contextvars.Context) -> tuple[str, str | None]:
    monarch = sys.modules[_MONARCH]
    current = context.get(monarch._context) or monarch._client_context.try_get()
    return monarch_place(current.actor_instance.actor_id.addr)


def open_monarch(scheme: str, ip: str) -> None:
    """Make Monarch listen on the network at `ip`. That must be chosen before its first use."""
    if monarch_scheme() is None:
        host = f"[{ip}]" if ":" in ip else ip
        from monarch.actor import enable_transport

        # A program that has enabled a transport of its own keeps it.
        with contextlib.suppress(RuntimeError):
            enable_transport(f"{scheme}://{host}:0")
        _facts.scheme = scheme
    if monarch_scheme() != scheme:
        raise InvalidValueError(
            f"this process already uses Monarch over {monarch_scheme()}, not {scheme}. Call "
            f"monarch.actor.enable_transport with {scheme} before any other use of Monarch."
        )


def mesh_place() -> MeshPlace | None:
    """Return the proc mesh and rank of an actor's process, or None in any other process."""
    if _facts.place is None and _is_actor_process() and (context := monarch_context()):
        instance = context[sys.modules[_MONARCH]._context].actor_instance
        mesh = instance.proc_mesh
        # Monarch shows a proc mesh's id only in its repr. Slices of a mesh share it.
        if match := re.search(r"id: (<[^>]*>)", repr(mesh._proc_mesh.poll())):
            rank = mesh._region.slice().get(instance.rank.rank)
            _facts.place = MeshPlace(match[1], rank, len(mesh._root_region.slice()))
    return _facts.place


def _is_actor_process() -> bool:
    main = getattr(sys.modules["__main__"], "__spec__", None)
    return main is not None and main.name == "monarch._src.actor.bootstrap_main"


def _is_an_actors(context: contextvars.Context, monarch: Any) -> bool:
    """Whether a context belongs to one of the job's actors, rather than to a driver."""
    current, root = context.get(monarch._context), monarch._client_context.try_get()
    return current is not None and (
        root is None or str(current.actor_instance.proc_id) != str(root.actor_instance.proc_id)
    )


def _after_fork() -> None:
    global _facts
    monarch = sys.modules.get(_MONARCH)
    started = monarch is not None and (_is_actor_process() or monarch._client_context._val)
    _inherited.append(_facts)
    _facts = _Facts(forked_from_monarch=bool(started))


_inherited: list[_Facts] = []  # a child must not finalize Monarch's objects either
os.register_at_fork(after_in_child=_after_fork)
