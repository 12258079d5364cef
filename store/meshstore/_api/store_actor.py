"""A Monarch actor that puts and gets for its callers. Importing this module imports Monarch."""

import logging
from typing import Any

import torch
from monarch.actor import Actor, ActorError, concurrent_endpoint

from meshstore._arguments import DEFAULT_STORE, check_key, check_store_name
from meshstore._tensors.dtensor.meshes import sender_rank
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore._tensors.values.tree import walk
from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Writer
from meshstore_core.schema import label

from .tensors import get


class StoreActor(Actor):
    """A Monarch actor whose `put` and `get` endpoints take tensors and DTensors as arguments.

    The driver spawns one, and other actors call it. Each rank sends its own shard, and the actor
    puts it on that rank's behalf. So the shards from one actor mesh make one version, and a get may
    ask for any other placement. The bytes travel in Monarch's messages and arrive on the CPU, so
    calling `meshstore.put` and `meshstore.get` directly is much faster.

    Args:
        store_name: A store that this Monarch job has started with `initialize`.

    Example:
        >>> from monarch.actor import this_host
        >>> procs = this_host().spawn_procs()
        >>> store = procs.spawn("store", ts.StoreActor)
        >>> await store.put.call_one("weight", torch.ones(2))
        1
        >>> await store.get.call_one("weight")
        tensor([1., 1.])
        >>> await procs.stop()
    """

    def __init__(self, store_name: str = DEFAULT_STORE) -> None:
        self._store_name = check_store_name(store_name)
        # Torch warns about each mesh that is unpickled without its process groups. We need none.
        logging.getLogger("torch.distributed.device_mesh").addFilter(_is_worth_logging)

    @concurrent_endpoint(explicit_response_port=True)  # type: ignore[untyped-decorator]
    async def put(
        self, port: Any, key: str, value: object, *, version: int | None = None, keep: int = 1
    ) -> None:
        """Store a value, as `meshstore.put` does, and reply with the number of its version.

        For a DTensor, every rank of its mesh makes this call, in a way that takes a reply, such as
        `store.put.call_one(key, value)`.

        Args:
            port: Supplied by Monarch for the reply. Callers leave it out.
            key: The key to put it under.
            value: A tensor, this rank's shard of a DTensor, a container of those, or another
                value that `meshstore.put` takes.
            version: The version's number; by default the next.
            keep: How many of the key's newest versions to keep.

        Raises:
            ActorError: The put failed. It wraps the error that `meshstore.put` would raise.
        """
        try:
            writer = _sender(port, check_key(key), value)
            options = PutOptions(version, keep, None, writer=writer)
            [number] = await put_values(self._store_name, {key: value}, options)
        except Exception as error:
            port.exception(ActorError(error))
        else:
            port.send(number)

    @concurrent_endpoint
    async def get(self, key: str, like: Any = None, *, version: int | None = None) -> Any:
        """Read a value, as `meshstore.get` does. Each rank calls it for itself.

        Args:
            key: The key to read.
            like: A tensor or DTensor whose placements and dtype the reply is to have. The caller's
                own tensor is not changed. With None, the reply is the whole value.
            version: The version to read; by default the newest complete one.

        Returns:
            A new value, on the CPU.

        Raises:
            ActorError: The get failed. It wraps the error that `meshstore.get` would raise.
        """
        return await get(key, like, store_name=self._store_name, version=version)


def _sender(port: Any, key: str, value: object) -> Writer | None:
    """The calling rank, if `value` holds DTensor shards, and otherwise None."""
    ranks = {sender_rank(leaf) for leaf in walk(value) if isinstance(leaf, torch.Tensor)} - {None}
    if not ranks:
        return None
    if len(ranks) > 1 or not hasattr(port, "_port_ref"):
        raise InvalidValueError(
            f"{label(key)}: cannot tell which rank these shards come from. Each rank must send "
            "only its own, in a call that takes a reply, such as call_one."
        )
    # All actors of a mesh share this id, and no other mesh has it.
    return Writer(port._port_ref.port_id.actor_id.uid, ranks.pop() or 0)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return "unpickling of the DeviceMesh" not in str(record.msg)
