"""What every request has in common: it names the type of its reply.

A ticket numbers one operation of one client.
"""

from functools import cache
from typing import Any, Generic, TypeVar, get_args

from msgspec import Struct, msgpack

Reply = TypeVar("Reply")


class Request(Struct, Generic[Reply], tag=True, array_like=True):
    pass


@cache
def reply_decoder(request: type[Request[Any]]) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(get_args(request.__dict__["__orig_bases__"][0])[0])
