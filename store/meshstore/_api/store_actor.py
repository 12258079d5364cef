"""A Monarch actor that puts and gets for its callers. Importing this module imports Monarch."""

import logging
from typing import Any

import torch
from monarch.actor import Actor, ActorError, concurrent_endpoint

from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Writer
from meshstore_core.schema import label

from .._arguments import DEFAULT_STORE, check_key, check_store_name
from .._dtensor.tensors import sender_rank
from .._put.put import PutOptions, put_values
from .._values.tree import walk
from .tensors import get


class StoreActor(Actor):
    """An actor whose `put` and `get` endpoints take tensors and DTensors in ordinary Monarch calls.

    Each rank sends its own shard, and the actor puts it in that rank's name. So the shards of a
    calling actor mesh make one version, and a get may ask for any other placement. The bytes
    travel in Monarch's messages, so `ts.put` and `ts.get` in the caller itself are much faster.

    Args:
        store_name: A store that this Monarch job has started with `ts.initialize`.

    Example::

        await ts.initialize()
        store = this_host().spawn_procs().spawn("store", ts.StoreActor)

        await store.put.call_one("w", rows)  # on each rank of one mesh
        columns = await store.get.call_one("w", columns)  # on each rank of another
    """

    def __init__(self, store_name: str = DEFAULT_STORE) -> None:
        self._store_name = check_store_name(store_name)
        # Torch warns of each mesh that arrives without its process groups, which are not needed.
        logging.getLogger("torch.distributed.device_mesh").addFilter(_is_worth_logging)

    @concurrent_endpoint(explicit_response_port=True)  # type: ignore[untyped-decorator]
    async def put(
        self, port: Any, key: str, value: object, *, version: int | None = None, keep: int = 1
    ) -> None:
        """As `ts.put`: replies with the number of the version that `value` is part of."""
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
        """As `ts.get`. The reply has the placement and dtype of `like`, which is left as it was."""
        return await get(key, like, store_name=self._store_name, version=version)


def _sender(port: Any, key: str, value: object) -> Writer | None:
    """The rank whose shards these are. None for a value that has none."""
    ranks = {sender_rank(each) for each in walk(value) if isinstance(each, torch.Tensor)} - {None}
    if not ranks:
        return None
    if len(ranks) > 1 or not hasattr(port, "_port_ref"):
        raise InvalidValueError(
            f"{label(key)}: cannot tell whose shards these are. Each rank must send its own, in a "
            "call that takes a reply, such as call_one."
        )
    # All actors of a mesh share this id, and no other mesh has it.
    return Writer(port._port_ref.port_id.actor_id.uid, ranks.pop() or 0)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return "unpickling of the DeviceMesh" not in str(record.msg)
