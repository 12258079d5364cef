"""A Llama-shaped state dict, put by FSDP ranks and got by tensor-parallel ranks."""

import time
from collections.abc import AsyncIterator
from functools import partial
from math import prod, sqrt

import torch
from monarch.actor import Actor, endpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..procs import spawned
from ..ranks import checked_get, copy_on, join
from ..rows import Result, Row, Skipped
from ..setup import Setup, Store
from ..timing import Interval, first_start_to_last_end, interleave
from ..values import check

RANKS = 2
LAYERS = 28
WIDTH = 1024  # at the default size, which makes 1 GB of bf16

Entries = dict[str, tuple[tuple[int, ...], int | None]]  # the shape, and the dim that TP shards


def _entries(width: int) -> Entries:
    layer: Entries = {
        "attention_norm": ((width,), None),
        "q": ((2 * width, width), 0),
        "k": ((width, width), 0),
        "v": ((width, width), 0),
        "q_norm": ((width // 8,), None),
        "k_norm": ((width // 8,), None),
        "o": ((width, 2 * width), 1),
        "mlp_norm": ((width,), None),
        "gate": ((3 * width, width), 0),
        "up": ((3 * width, width), 0),
        "down": ((width, 3 * width), 1),
    }
    return {
        "embedding": ((32 * width, width), 0),
        **{f"layers.{at}.{name}": entry for at in range(LAYERS) for name, entry in layer.items()},
        "norm": ((width,), None),
        "head": ((32 * width, width), 0),
    }


class _Rank(Actor):
    """Holds its shards and what they should be, both as bits: random bf16 has NaNs."""

    def __init__(self, store: Store, entries: Entries, is_fsdp: bool) -> None:
        rank = join(RANKS)
        mesh = init_device_mesh("cpu", (RANKS,))
        torch.manual_seed(0)
        self.store = store
        self.state: dict[str, DTensor] = {}
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        for name, (shape, tp_dim) in entries.items():
            whole = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)
            dim = 0 if is_fsdp else tp_dim
            mine = whole if dim is None else whole.chunk(RANKS, dim)[rank]
            shard = mine.clone(memory_format=torch.contiguous_format)
            placement = Replicate() if dim is None else Shard(dim)
            self.state[name] = DTensor.from_local(shard.view(torch.bfloat16), mesh, [placement])
            self.pairs.append((shard, shard.clone()))

    @endpoint
    async def step(self) -> None:
        for shard, expected in self.pairs:
            shard.copy_(expected.add_(1))

    @endpoint
    async def clear(self) -> None:
        for shard, _ in self.pairs:
            shard.zero_()

    @endpoint
    async def copy(self) -> Interval:
        start = time.monotonic()
        for shard, expected in self.pairs:
            shard.copy_(expected)
        return start, time.monotonic()

    @endpoint
    async def put(self) -> Interval:
        start = time.monotonic()
        await self.store.put_state_dict(self.state, "model")
        return start, time.monotonic()

    @endpoint
    async def get(self) -> Interval:
        start = time.monotonic()
        await self.store.get_state_dict("model", self.state)
        return start, time.monotonic()

    @endpoint
    async def check(self) -> None:
        for shard, expected in self.pairs:
            check(shard, expected, "a state dict")


async def measure(setup: Setup) -> AsyncIterator[Result]:
    entries = _entries(16 * max(1, round(WIDTH / 16 * sqrt(setup.nbytes / Setup.nbytes))))
    nbytes = sum(2 * prod(shape) for shape, _ in entries.values())
    put_row = f"Put a {nbytes / 1e6:,.0f} MB state dict, FSDP on {RANKS}"
    get_row = f"Get its {len(entries)} tensors, TP on {RANKS}"
    if reason := setup.lacks("put_state_dict") or setup.lacks("get_state_dict"):
        yield Skipped(put_row, reason)
        yield Skipped(get_row, reason)
        return

    async def put() -> float:
        await writers.step.call()
        await readers.step.call()
        seconds = first_start_to_last_end(await writers.put.call())
        await checked_get(readers)
        return seconds

    async with setup.store(RANKS) as store, spawned(RANKS) as fsdp, spawned(RANKS) as tp:
        writers = fsdp.spawn("writers", _Rank, store, entries, True)
        readers = tp.spawn("readers", _Rank, store, entries, False)
        samples, reference = await interleave(put, copy_on(writers), setup.rounds)
        yield Row(put_row, samples, nbytes, reference, target=1.3)
        get = partial(checked_get, readers)
        samples, reference = await interleave(get, copy_on(readers), setup.rounds)
        yield Row(get_row, samples, nbytes, reference, target=1.5)
