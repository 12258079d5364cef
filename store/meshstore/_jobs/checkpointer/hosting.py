"""Finds the store that a `Checkpointer` will use, or starts one.

It takes the first of these that applies:

1. The store at `address`, if one was given.
2. The running store called `store_name`, if that name means the same store on all ranks.
3. A running store that an earlier `Checkpointer` started for the same folder.
4. A new store, with one volume for each rank.
"""

import os

import torch.distributed as dist
import xxhash

from meshstore_core import host
from meshstore_core.errors import InvalidValueError, UnavailableError
from meshstore_core.storage import Location

from ..._api import lifecycle
from ..._api.torchrun import initialize_spmd
from ..._client import bridge, stores
from ..._process import mesh_place
from ..ranks import Ranks


class Hosting:
    """A `Checkpointer`'s link to its store. All ranks must construct it together."""

    def __init__(
        self, ranks: Ranks, root: Location, address: str | os.PathLike[str] | None, store_name: str
    ) -> None:
        self._ranks = ranks
        self._must_close = False
        try:
            if any(ranks.gather(address is not None)):
                self.store_name = f"checkpoints-{os.urandom(4).hex()}"
                self._connect(address)
            else:
                self._find_or_start(root, store_name)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the store if this object started it, or disconnect if it connected to it."""
        if self._must_close:
            self._must_close = False
            bridge.block(lifecycle.shutdown(self.store_name))

    def _find_or_start(self, root: Location, store_name: str) -> None:
        # Named after the folder, so that an actor that replaces a dead one finds its store.
        own_name = self._ranks.gather(
            f"checkpoints-{xxhash.xxh32_hexdigest(os.fsencode(str(root)))}"
        )[0]
        for self.store_name in (store_name, own_name):
            found = self._ranks.each(lambda: bridge.block(bridge.run(_identity(self.store_name))))
            if None not in found and len(set(found)) == 1:
                return
        self._start()

    def _start(self) -> None:
        """Start a store on rank 0 and connect the rest, or with `initialize_spmd` across hosts."""
        ranks, name = self._ranks, self.store_name
        if len(set(ranks.gather(host.domain()))) > 1 and mesh_place() is None:
            if ranks.group is not dist.group.WORLD:
                raise InvalidValueError(
                    "this Checkpointer's group spans several hosts but is not the default process "
                    "group, so it cannot start a store. Call ts.initialize_spmd() on all ranks "
                    "first, or pass the address= of a store that `meshstore serve` runs."
                )
            bridge.block(initialize_spmd(store_name=name))
            self._must_close = True
            return

        def start() -> str:
            bridge.block(
                lifecycle.initialize(ranks.size, None, name, _proc_mesh_of_ranks(ranks.size))
            )
            self._must_close = True
            return bridge.block(lifecycle.address(store_name=name))

        address = ranks.first(start)
        with ranks.together():
            if ranks.rank:
                bridge.block(lifecycle.connect(address, store_name=name))
                self._must_close = True

    def _connect(self, address: str | os.PathLike[str] | None) -> None:
        def connect() -> bytes | None:
            if address is None:
                raise InvalidValueError("only some ranks passed address=. Pass it on all or none.")
            bridge.block(lifecycle.connect(address, store_name=self.store_name))
            self._must_close = True
            return bridge.block(bridge.run(_identity(self.store_name)))

        if len(set(self._ranks.each(connect))) > 1:
            raise InvalidValueError(
                "the ranks passed the addresses of different stores. Pass the same address on all."
            )


async def _identity(store_name: str) -> bytes | None:
    """Return a hash that identifies the store of this name, or None if there is none."""
    try:
        connection = await stores.connection_to(store_name)
    except UnavailableError:
        return None
    return xxhash.xxh3_64_digest(connection.address.secret)


def _proc_mesh_of_ranks(size: int) -> object:
    """Return the proc mesh whose actors the ranks are, if any, so each host gets volumes."""
    if size == 1 or mesh_place() is None:
        return None
    from monarch.actor import context

    mesh = context().actor_instance.proc_mesh
    return mesh if mesh.size() == size else None
