"""Turns the API's async functions into blocking ones, with their signatures and docstrings."""

import functools
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Any, ParamSpec, TypeVar

from meshstore._api import clients
from meshstore._tensors.client import bridge, stores

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def blocking(
    function: Callable[Arguments, Coroutine[Any, Any, Result]],
) -> Callable[Arguments, Result]:
    """Wrap a coroutine function in a plain function that returns once the coroutine has."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return bridge.block(function(*args, **kwargs))

    call.__module__ = "meshstore.sync"  # where pickle and `help` look for it
    return call


def blocking_context(
    function: Callable[Arguments, AbstractAsyncContextManager[Result]],
) -> Callable[Arguments, AbstractContextManager[Result]]:
    """Wrap a function that is used in `async with`, so that it can be used in `with`."""

    @contextmanager
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Result]:
        manager = function(*args, **kwargs)
        value = bridge.block(manager.__aenter__())
        try:
            yield value
        finally:
            # `pin` and `view` only release something, so they need not see the block's exception.
            bridge.block(manager.__aexit__(None, None, None))

    call.__module__ = "meshstore.sync"
    return call


class BlockingClient(clients.Client):
    """What `client` returns: the blocking put, get and key functions, bound to one store."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return blocking(super().__getattr__(name))


def blocking_client(
    function: Callable[Arguments, clients.Client],
) -> Callable[Arguments, BlockingClient]:
    """Wrap `client`. Async code connects by awaiting its result, so this connects at once."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> BlockingClient:
        store_name = function(*args, **kwargs).store_name
        bridge.call(stores.connection_to(store_name))
        return BlockingClient(store_name)

    call.__module__ = "meshstore.sync"
    return call
