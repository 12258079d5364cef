"""The processes on the two hosts. Each keeps its own copy of the values, and steps it alike."""

import asyncio
import json
import os
import pickle
import socket
import sys
from datetime import timedelta
from typing import Any

import torch
from monarch.actor import Actor, enable_transport, endpoint, this_proc

import meshstore as ts

from ... import llama
from ...rows import WrongValuesError
from ...timing import Stopwatch
from ...values import check, distinct_values, matrix_shape

KEY = "tensor"
SHARDS = 4
CALL_BYTES = 4 << 20  # in a Monarch call, with a few in flight: as the store batches its own
CALLS_IN_FLIGHT = 3
PATIENCE = 120

_served: list[memoryview] = []  # for the actor, whose arguments would be copies


class _Bytes(Actor):
    @endpoint
    async def at(self, offset: int) -> bytes:
        return bytes(_served[0][offset : offset + CALL_BYTES])


class _Side:
    def __init__(self, nbytes: int) -> None:
        self.values = distinct_values(nbytes).view(matrix_shape(nbytes))
        self.version = 0
        self.entries = llama.entries(nbytes)

    async def connect(self, address: str) -> None:
        await ts.connect(address)

    async def transport(self) -> str:
        return (await ts.usage()).volumes[0].transport

    async def join_gloo(self, path: str, rank: int) -> None:
        # Not the default group, which would make the writer one rank in the store's eyes.
        patience = timedelta(seconds=PATIENCE)
        dist: Any = torch.distributed  # its stubs leave these classes out
        self.gloo = dist.ProcessGroupGloo(dist.FileStore(path, 2), rank, 2, patience)

    async def advance(self, version: int) -> None:
        self.values.add_(version - self.version)
        self.version = version

    async def train(self, seed: int) -> None:
        """Change one bf16 element, at random, in every hundred."""
        words = self.values.view(-1).view(torch.int16)
        count, generator = len(words) // 100, torch.Generator().manual_seed(seed)
        words[100 * torch.arange(count) + torch.randint(100, (count,), generator=generator)] += 1

    def shard(self, dim: int, rank: int) -> ts.TensorSlice:
        shape = tuple(self.values.shape)
        local, offsets = list(shape), [0, 0]
        local[dim] //= SHARDS
        offsets[dim] = rank * local[dim]
        return ts.TensorSlice(tuple(offsets), (rank,), shape, tuple(local), (SHARDS,))


class WriterHost(_Side):
    async def listen(self, ip: str) -> tuple[str, int, str]:
        self.listener = socket.create_server((ip, 0))
        self.socket: socket.socket | None = None
        enable_transport(f"tcp://{ip}:0")
        _served.append(_bytes_of(self.values))
        self.actor = this_proc().spawn("bytes", _Bytes)
        await self.actor.at.call_one(0)
        return ip, self.listener.getsockname()[1], pickle.dumps(self.actor).hex()

    async def send_tcp(self, nbytes: int | None = None) -> None:
        self.socket = self.socket or self.listener.accept()[0]
        self.socket.recv(1)  # the reader's clock has started
        self.socket.sendall(_bytes_of(self.values)[:nbytes])

    async def send_gloo(self) -> None:
        self.gloo.barrier().wait()
        self.gloo.send([self.values], 1, 0).wait()

    async def send_monarch(self) -> None:
        """The actor answers on a thread of its own."""

    async def put_whole(self) -> None:
        await ts.put(KEY, self.values, version=self.version)

    async def put_sharded(self) -> None:
        for rank, rows in enumerate(self.values.chunk(SHARDS)):
            await ts.put(KEY, rows, tensor_slice_spec=self.shard(0, rank), version=self.version)

    async def hold_model(self, writers: int) -> None:
        self.writers = llama.ManyWriters(self.entries, writers)

    async def put_model(self) -> None:
        await self.writers.put_next_step(ts)

    async def put_weights(self, key: str, delta: bool) -> None:
        await ts.put_state_dict({"weight": self.values.view(torch.bfloat16)}, key, delta=delta)


class ReaderHost(_Side):
    """The methods that receive return their seconds."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes)
        self.arrived = torch.zeros_like(self.values)
        self.columns = self.arrived.view(SHARDS, len(self.values), -1)  # each one contiguous

    async def dial(self, own_ip: str, ip: str, port: int, actor: str) -> None:
        self.socket = socket.create_connection((ip, port))
        enable_transport(f"tcp://{own_ip}:0")
        self.actor = pickle.loads(bytes.fromhex(actor))

    async def clear(self) -> None:
        self.arrived.zero_()

    async def check(self, nbytes: int | None = None) -> None:
        arrived, sent = (each.view(-1).view(torch.uint8) for each in (self.arrived, self.values))
        check(arrived[:nbytes], sent[:nbytes], "a tensor from another host")

    async def check_columns(self) -> None:
        for arrived, expected in zip(self.columns, self.values.chunk(SHARDS, 1), strict=True):
            check(arrived, expected, "a column slice from another host")

    async def receive_tcp(self, nbytes: int | None = None) -> float:
        rest = _bytes_of(self.arrived)[:nbytes]
        with Stopwatch() as watch:
            self.socket.sendall(b"?")
            while rest:
                if not (size := self.socket.recv_into(rest)):
                    raise ConnectionError("the writer has gone")
                rest = rest[size:]
        return watch.seconds

    async def receive_gloo(self) -> float:
        self.gloo.barrier().wait()
        with Stopwatch() as watch:
            self.gloo.recv([self.arrived], 0, 0).wait()
        return watch.seconds

    async def receive_monarch(self) -> float:
        into = _bytes_of(self.arrived)
        offsets = iter(range(0, len(into), CALL_BYTES))

        async def caller() -> None:
            for offset in offsets:
                into[offset : offset + CALL_BYTES] = await self.actor.at.call_one(offset)

        with Stopwatch() as watch:
            await asyncio.gather(*(caller() for _ in range(CALLS_IN_FLIGHT)))
        return watch.seconds

    async def get_whole(self) -> float:
        with Stopwatch() as watch:
            await ts.get(KEY, self.arrived)
        return watch.seconds

    async def get_sharded(self) -> float:
        with Stopwatch() as watch:
            for rank, columns in enumerate(self.columns):
                await ts.get(KEY, columns, self.shard(1, rank))
        return watch.seconds

    async def hold_model(self) -> None:
        self.rank = llama.tensor_parallel_rank(self.entries)

    async def expect_model(self) -> None:
        self.rank.step()
        self.rank.clear()

    async def get_model(self) -> float:
        with Stopwatch() as watch:
            await ts.get_state_dict(llama.KEY, self.rank.state)
        self.rank.check()
        return watch.seconds

    async def get_weights(self, key: str) -> float:
        with Stopwatch() as watch:
            await ts.get_state_dict(key, {"weight": self.arrived.view(torch.bfloat16)})
        return watch.seconds


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


async def obey(role: str, nbytes: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # gloo prints
    side = {"WriterHost": WriterHost, "ReaderHost": ReaderHost}[role](int(nbytes))
    for line in sys.stdin:
        method, *args = json.loads(line)
        try:
            answer = await getattr(side, method)(*args), ""
        except WrongValuesError as error:
            answer = None, str(error)
        print(json.dumps(answer), file=answers, flush=True)
