"""A Llama-shaped state dict, and the ranks that hold it.

Ranks keep their values as bits too, since random bf16 has NaNs. All start from one seed and add 1
at each step, so a reader knows what should arrive without being told.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod, sqrt
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .setup import Setup
from .values import check

KEY = "model"
LAYERS = 28
WIDTH = 1024  # at the default size, which makes 1 GB of bf16
TENSOR_PARALLEL = 8

Entries = dict[str, tuple[tuple[int, ...], int | None]]  # the shape, and the dim that TP shards


def entries(nbytes: int) -> Entries:
    """For a run whose large tensor has `nbytes`. The state dict has about twice that."""
    width = 16 * max(1, round(WIDTH / 16 * sqrt(nbytes / Setup.nbytes)))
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


def size(found: Entries, ranks: int = 1) -> int:
    """The bytes on one of some tensor-parallel ranks."""
    return sum(2 * prod(shape) // (1 if dim is None else ranks) for shape, dim in found.values())


def _bits(found: Entries) -> Iterator[tuple[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for name, (shape, _) in found.items():
        words = torch.empty(-(-prod(shape) // 4), dtype=torch.int64).random_(generator=generator)
        yield name, words.view(torch.int16)[: prod(shape)].view(shape)


class OneRank:
    """A rank's shards, under FSDP or tensor parallel, and what they should be."""

    def __init__(self, found: Entries, mesh: DeviceMesh, is_fsdp: bool = False) -> None:
        self.state: dict[str, DTensor] = {}
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        for name, whole in _bits(found):
            dim = 0 if is_fsdp else found[name][1]
            mine = whole if dim is None else whole.chunk(mesh.size(), dim)[mesh.get_rank()]
            shard = mine.clone(memory_format=torch.contiguous_format)
            placement = Replicate() if dim is None else Shard(dim)
            self.state[name] = DTensor.from_local(shard.view(torch.bfloat16), mesh, [placement])
            self.pairs.append((shard, shard.clone()))

    def step(self, steps: int = 1) -> None:
        for shard, expected in self.pairs:
            shard.copy_(expected.add_(steps))

    def clear(self) -> None:
        for shard, _ in self.pairs:
            shard.zero_()

    def copy(self) -> None:
        for shard, expected in self.pairs:
            shard.copy_(expected)

    def check(self) -> None:
        for shard, expected in self.pairs:
            check(shard, expected, "a state dict")


def tensor_parallel_rank(found: Entries) -> OneRank:
    with _playing(TENSOR_PARALLEL - 1, TENSOR_PARALLEL):
        return OneRank(found, DeviceMesh("cpu", list(range(TENSOR_PARALLEL))))


class ManyWriters:
    """FSDP ranks that one process plays in turn. Their puts are real, and are not timed."""

    def __init__(self, found: Entries, count: int) -> None:
        self._wholes = dict(_bits(found))
        self._states = []
        for rank in range(count):
            with _playing(rank, count):
                mesh = DeviceMesh("cpu", list(range(count)))
                self._states.append({name: self._shard(name, mesh) for name in found})

    async def put_next_step(self, store: Any) -> None:
        for whole in self._wholes.values():
            whole.add_(1)
        for rank, state in enumerate(self._states):
            with _playing(rank, len(self._states)):
                await store.put_state_dict(state, KEY)

    def _shard(self, name: str, mesh: DeviceMesh) -> DTensor:
        whole = self._wholes[name].view(torch.bfloat16)
        rows = -(-len(whole) // mesh.size())
        mine = whole[mesh.get_rank() * rows :][:rows]
        return DTensor.from_local(mine, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


@contextmanager
def _playing(rank: int, count: int) -> Iterator[None]:
    excepthook = sys.excepthook  # each group wraps it once more
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    dist.init_process_group("fake", rank=rank, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook
