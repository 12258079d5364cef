"""`spawn_actors`, in the module from which TorchStore's programs import it."""

from typing import Any

from meshstore._arguments import check_count

__all__ = ["spawn_actors"]


async def spawn_actors(
    num_processes: int, actor_cls: type, name: str, mesh: Any = None, **init_args: Any
) -> Any:
    """Spawn a mesh of Monarch actors, and wait until they have started. The driver calls it.

    It is a convenience from TorchStore. Actors that you spawn with Monarch's own calls can use the
    store just as well.

    Args:
        num_processes: How many processes to start on each host, along a mesh dim named `gpus`. It
            is ignored if `mesh` is a proc mesh.
        actor_cls: A subclass of `monarch.actor.Actor`.
        name: The actor mesh's name.
        mesh: A proc mesh to spawn the actors on, or a host mesh to start new processes on. By
            default new processes start on this host.
        **init_args: Keyword arguments for the constructor of `actor_cls`.

    Returns:
        The actor mesh, with one actor in each process.

    Example:
        >>> from monarch.actor import Actor, endpoint
        >>> class Watcher(Actor):
        ...     @endpoint
        ...     async def newest(self, key):
        ...         return await ts.wait(key)
        >>> watchers = await ts.spawn_actors(2, Watcher, "watchers")
        >>> await ts.put("policy", torch.ones(2), version=10)
        10
        >>> list((await watchers.newest.call("policy")).values())
        [10, 10]
        >>> _ = await watchers.stop()
    """
    from monarch.actor import HostMesh, this_host

    if mesh is None or isinstance(mesh, HostMesh):
        per_host = {"gpus": check_count("num_processes", num_processes)}
        mesh = (this_host() if mesh is None else mesh).spawn_procs(per_host=per_host)
    actors = mesh.spawn(name, actor_cls, **init_args)
    await actors.initialized
    return actors
