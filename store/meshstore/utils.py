"""The one helper that TorchStore programs import from here."""

from typing import Any

from ._arguments import check_count

__all__ = ["spawn_actors"]


async def spawn_actors(
    num_processes: int, actor_cls: type, name: str, mesh: Any = None, **init_args: Any
) -> Any:
    """Spawn an actor mesh: on the proc mesh `mesh`, or on new processes with the dim `gpus`."""
    from monarch.actor import HostMesh, this_host

    if mesh is None or isinstance(mesh, HostMesh):
        per_host = {"gpus": check_count("num_processes", num_processes)}
        mesh = (this_host() if mesh is None else mesh).spawn_procs(per_host=per_host)
    actors = mesh.spawn(name, actor_cls, **init_args)
    await actors.initialized
    return actors
