"""The digests by which ranks compare their replicas."""

import argparse
import os
import subprocess
import sys
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch

from meshstore._tensors.put.replicas import hash_tensors, is_from_first_rank, value_digest


@pytest.mark.parametrize("shape", [(), (5, 3), (1500, 700), (2, 600_000), (1_100_000,)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
async def test_a_digest_depends_on_every_value_and_not_on_memory(shape, dtype):
    tensor = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    spread = torch.stack([tensor, tensor], -1)[..., 0]
    alike = [tensor, spread, tensor.conj().resolve_conj().conj(), torch.nn.Parameter(tensor)]
    others = [tensor[None]]
    for index in {0, tensor.numel() // 2, tensor.numel() - 1}:
        others.append(tensor.clone())
        others[-1].view(-1)[index] += 1
    digests = await hash_tensors(alike + others)
    assert len(set(digests[: len(alike)])) == 1
    assert len(set(digests)) == 1 + len(others)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert await hash_tensors([tensor]) == digests[:1]
    finally:
        torch.set_num_threads(threads)


async def test_pieces_that_change_places_change_the_digest():
    halves = torch.arange(2.0).repeat_interleave(1 << 19)
    first, second, empty = await hash_tensors([halves, halves.flip(0), torch.empty(0, 3)])
    assert first != second
    assert empty == 0


def test_equal_values_have_equal_digests_and_others_do_not():
    def values(word):
        cycle = [word]
        cycle.append(cycle)
        return [
            *(None, 0, 1, 1.5, "1", b"1", 10**5000, [1], (1,), [[1], 2], [1, [2]], cycle),
            *({1: 2}, {2: 1}, OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), {word, "b"}),
            *(defaultdict(list, a=[1]), defaultdict(list, a=[2]), range(3), torch.float32),
            *(argparse.Namespace(a=word, b="ab", w=torch.ones(2) * n) for n in (1, 2)),
            *(np.eye(2), np.ones((2, 2)), np.float32(1), np.float32(2), torch.strided, np.add),
            *((lambda n=n: n) for n in (1, 2)),
        ]

    digests = list(map(value_digest, values("ab")))
    assert digests == list(map(value_digest, values("".join("ab"))))
    assert len(set(digests)) == len(digests)
    assert value_digest({"a": 1, "b": 2}) == value_digest({"b": 2, "a": 1})


def test_a_digest_is_the_same_in_another_process():
    value = (
        "__import__('argparse').Namespace(names=set('abcdefgh'), w=[__import__('torch').eye(2)])"
    )
    program = f"from meshstore._tensors.put.replicas import *; print(value_digest({value}))"
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env)
    assert int(printed) == value_digest(eval(value))


def test_running_statistics_come_from_the_first_rank():
    paths = {("model", f"bn.{name}") for name in torch.nn.BatchNorm1d(1).state_dict()}
    paths |= {(), (0,), ("normalizer", "running_var"), ("normalizer", "running_mean")}
    exempt = {path[-1] for path in paths if is_from_first_rank(path, paths)}
    assert exempt == {"bn.running_mean", "bn.running_var", "bn.num_batches_tracked"}
