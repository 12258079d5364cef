"""TorchStore's client objects. meshstore needs no client object, so these only hold a name."""

from collections.abc import Callable, Coroutine, Generator
from enum import Enum
from functools import partial
from importlib import import_module
from typing import Any

from meshstore._arguments import DEFAULT_STORE, check_store_name
from meshstore._tensors.client import bridge, stores
from meshstore_core.errors import InvalidTypeError

_METHODS = frozenset(
    {"put", "put_batch", "put_state_dict", "get", "get_batch", "get_state_dict"}
    | {"exists", "keys", "delete", "delete_batch"}
)

# The `state_dict`, `transfer_dtype` and `preserve_dtype_keys` of the last put with
# `direct_rdma=True`, by store and key. A later put with `state_dict=None` uses them again.
registered: dict[str, dict[str, tuple[Any, Any, Any]]] = {}


class ClientType(Enum):
    """TorchStore's kinds of client, for the `client_type` of `initialize`.

    New programs do not need it: pass `writers` to `put_state_dict` instead.

    Attributes:
        LOCAL: The default. A version appears as soon as its shards cover every element.
        ROUTING: A state dict's version also waits for a put from each rank of the store's `mesh`.

    Example:
        >>> ts.ClientType("routing")
        <ClientType.ROUTING: 'routing'>
    """

    LOCAL = "local"
    ROUTING = "routing"


class RankRole(Enum):
    """TorchStore's roles, for the `role` of `client`.

    They have no effect: any process may put and get, whatever its role.

    Attributes:
        PUBLISHER: A process that puts.
        REQUESTER: A process that gets.

    Example:
        >>> generator = await ts.client(role=ts.RankRole.REQUESTER)
        >>> await generator.exists("policy")
        False
    """

    PUBLISHER = "publisher"
    REQUESTER = "requester"


class Client:
    """The put, get and key functions, bound to one store. Awaiting it connects to the store."""

    def __init__(self, store_name: str) -> None:
        self.store_name = store_name

    def __await__(self) -> Generator[Any, None, "Client"]:
        yield from bridge.run(stores.connection_to(self.store_name)).__await__()
        return self

    def __getattr__(self, name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        if name not in _METHODS:
            raise AttributeError(
                f"a client has no method {name!r}; its methods are {sorted(_METHODS)}"
            )
        return partial(getattr(import_module("meshstore"), name), store_name=self.store_name)


def client(
    store_name: str = DEFAULT_STORE, *, role: RankRole | None = None, group: object = None
) -> Client:
    """Return an object whose methods are the put, get and key functions of one store.

    It exists for TorchStore's programs. New programs can call the functions directly. Any process
    may call it alone. Awaiting the result connects at once; otherwise its first call does.

    Args:
        store_name: The store that the methods use.
        role: Accepted, and has no effect.
        group: Accepted, and has no effect.

    Returns:
        An object with the methods `put`, `put_batch`, `put_state_dict`, `get`, `get_batch`,
        `get_state_dict`, `exists`, `keys`, `delete` and `delete_batch`.

    Raises:
        InvalidTypeError: `role` is neither a `RankRole` nor None.

    Example:
        >>> store = await ts.client()
        >>> await store.put("step", 7)
        1
        >>> await store.get("step")
        7
    """
    if role is not None and not isinstance(role, RankRole):
        raise InvalidTypeError(f"role must be a RankRole, got {role!r}")
    return Client(check_store_name(store_name))


def reset_client(store_name: str = DEFAULT_STORE) -> None:
    """Drop this process's connection to a store that has stopped.

    It exists for TorchStore's programs, and is never needed: after a store is stopped and started
    again, the next call finds the new one by itself. Any process may call it, without `await`. A
    connection to a running store is left as it is.

    Args:
        store_name: The store that has stopped.

    Example:
        >>> ts.reset_client()
        >>> await ts.keys()
        []
    """
    bridge.post(stores.forget_if_unlinked, check_store_name(store_name))
