"""The child process in which a volume's NIXL agent runs. `nixl_reads.py` explains why.

It maps the volume's memory, registers and deregisters ranges as the volume orders, and ends when
the volume does. The bytes themselves are sent by the network card or by UCX's own thread.
"""

import os
import resource
import socket
import sys

from msgspec import Struct, msgpack

from meshstore_core.memory import Mapping
from meshstore_core.nixl import Agent

Region = tuple[int, int, int]  # offset in the arena, size, and the registration's number

LENGTH_BYTES = 4


class Order(Struct, array_like=True):
    """From the volume: which ranges to deregister, to register, and to describe for a reader."""

    drop: list[Region]
    add: list[Region]
    describe: list[Region]  # an order with none gets no answer


class Answer(Struct, array_like=True):
    address: int = 0  # of the arena
    description: bytes = b""
    error: str = ""


def framed(message: Order | Answer) -> bytes:
    encoded = msgpack.encode(message)
    return len(encoded).to_bytes(LENGTH_BYTES) + encoded


def serve(connection: socket.socket, arena: Mapping, is_local: bool) -> None:
    import numpy as np

    orders, base = connection.makefile("rb"), np.array([arena.address, 0, 0])
    agent = Agent(serves=True, is_local=is_local)
    while length := int.from_bytes(orders.read(LENGTH_BYTES)):
        order = msgpack.decode(orders.read(length), type=Order)
        if order.drop:
            agent.deregister(base + order.drop)
        if order.add:
            agent.register(base + order.add)
        if order.describe:
            connection.sendall(framed(Answer(arena.address, agent.describe(base + order.describe))))
    os._exit(0)  # exit at once, as NIXL would wait for readers that are still connected


def main(socket_fd: int, arena_fd: int, arena_bytes: int, is_local: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the whole arena
    connection = socket.socket(fileno=socket_fd)
    try:
        serve(connection, Mapping(arena_fd, 0, arena_bytes), bool(is_local))
    except Exception as error:
        try:
            connection.sendall(framed(Answer(error=str(error) or repr(error))))
        finally:
            os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
