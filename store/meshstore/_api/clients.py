"""TorchStore's client objects. meshstore needs none, so these only bind a store's name."""

from collections.abc import Awaitable, Callable, Generator
from enum import Enum
from functools import partial
from importlib import import_module
from typing import Any

from meshstore_core.errors import InvalidTypeError

from .._arguments import DEFAULT_STORE, check_store_name
from .._client import bridge, stores

_METHODS = frozenset(
    {"put", "put_batch", "put_state_dict", "get", "get_batch", "get_state_dict"}
    | {"exists", "keys", "delete", "delete_batch"}
)

# By store and key: what `direct_rdma=True` last put, and its cast, for a later `state_dict=None`.
registered: dict[str, dict[str, tuple[Any, Any, Any]]] = {}


class ClientType(Enum):
    """With `ROUTING`, a state dict waits for a part from each rank of the store's `mesh`."""

    LOCAL = "local"
    ROUTING = "routing"


class RankRole(Enum):
    PUBLISHER = "publisher"
    REQUESTER = "requester"


class Client:
    """The put, get and key functions, for one store. Awaiting it connects."""

    def __init__(self, store_name: str) -> None:
        self.store_name = store_name

    def __await__(self) -> Generator[Any, None, "Client"]:
        yield from bridge.run(stores.connection_to(self.store_name)).__await__()
        return self

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name not in _METHODS:
            raise AttributeError(f"a client has no {name!r}; it has {sorted(_METHODS)}")
        return partial(getattr(import_module("meshstore"), name), store_name=self.store_name)


def client(
    store_name: str = DEFAULT_STORE, *, role: RankRole | None = None, group: object = None
) -> Client:
    """Any process may put and get, whatever its `role` and `group`."""
    if role is not None and not isinstance(role, RankRole):
        raise InvalidTypeError(f"role must be a RankRole, got {role!r}")
    return Client(check_store_name(store_name))


def reset_client(store_name: str = DEFAULT_STORE) -> None:
    """Let go of a store that has stopped. The next call finds its successor in any case."""
    bridge.post(stores.forget_if_unlinked, check_store_name(store_name))
