"""The base class of requests, and the way to call the service's Monarch endpoints."""

from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from msgspec import Struct, msgpack

from ..errors import error_from_data

Reply = TypeVar("Reply")


class Request(Struct, Generic[Reply], tag=True, array_like=True):
    """A request whose reply has the type `Reply`. Its class name is its tag on the wire."""


@cache
def reply_decoder(request: type[Request[Any]]) -> msgpack.Decoder[Any]:
    """Return a decoder for `Reply`, given a class that derives from `Request[Reply]`."""
    return msgpack.Decoder(get_args(request.__dict__["__orig_bases__"][0])[0])


class Outcome(NamedTuple, Generic[Reply]):
    """What one of the service's Monarch endpoints replies. Errors travel as data."""

    value: Reply | None
    error: tuple[str, str] | None = None


async def ask(endpoint: Any, *args: Any) -> Any:
    """Call one of the service's Monarch endpoints, and raise the error that it reports."""
    outcome: Outcome[Any] = await endpoint.call_one(*args)
    if outcome.error is not None:
        raise error_from_data(*outcome.error)
    return outcome.value
