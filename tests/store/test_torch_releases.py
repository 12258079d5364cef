"""Other releases of torch: those that lack a private API, and two that share one store."""

import ast
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import meshstore as ts
from meshstore._tensors.dtensor import jobs
from support.oracle import as_rank, numbered, place

OTHER_PYTHON = os.environ.get("MESHSTORE_OTHER_PYTHON")

# Each child hides one name while meshstore looks for it, and then tries everything.
WITHOUT_EACH = """
import asyncio, functools, importlib, os, sys, traceback
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard
import meshstore as ts, meshstore_core.planner.reads
from support.oracle import as_rank, numbered, place

class Tagged(torch.Tensor):
    pass

async def outcome(key, make):
    try:
        for rank in range(2):
            with as_rank(rank, 2):
                await ts.put(key, make())
    except ts.StoreError:
        return "refused"
    return "right" if torch.equal(await ts.get(key), whole) else "wrong"

async def main(name):
    module, _, path = name.partition(":")
    *owners, last = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    hidden = getattr(owner, last)
    delattr(owner, last)
    private = importlib.reload(importlib.import_module("meshstore._tensors.dtensor.private"))
    setattr(owner, last, hidden)
    assert name in private.missing and "meshstore._tensors.dtensor.tensors" not in sys.modules
    await ts.connect(sys.argv[1])
    shard = lambda placement: lambda: place(whole, (2,), [placement])
    found = {
        "plain": await outcome(name + "p", lambda: whole),
        "subclass": await outcome(name + "t", lambda: whole.as_subclass(Tagged)),
        "collective": await outcome(name + "c", lambda: AsyncCollectiveTensor(whole)),
        "sharded": await outcome(name + "n", shard(Shard(1))),
        "strided": await outcome(name + "s", shard(_StridedShard(0, split_factor=2))),
    }
    print(repr((name, {case: how for case, how in found.items() if how != "right"})), flush=True)

torch.set_num_threads(1)
whole = numbered((8, 4))
for name in sys.argv[2:]:
    if not (child := os.fork()):
        try:
            asyncio.run(main(name))
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.waitpid(child, 0)
"""

REFUSED_WITHOUT = {
    "torch.distributed.tensor:DTensor._spec": ["sharded", "strided"],
    "torch.distributed.tensor.placement_types:_StridedShard": ["strided"],
    "torch.distributed._functional_collectives:AsyncCollectiveTensor": [],
    "torch.distributed._local_tensor:enabled_local_tensor_mode": [],
    "torch._C:_pop_torch_function_stack": [],
    "torch._C:DisableTorchFunctionSubclass": [],
    "torch._C:_dispatch_keys": [],
}


async def test_a_missing_private_api_turns_off_only_its_feature(any_store):
    line = [sys.executable, "-c", WITHOUT_EACH, await ts.address(store_name=any_store)]
    ran = subprocess.run([*line, *REFUSED_WITHOUT], capture_output=True, text=True)
    expected = {name: dict.fromkeys(cases, "refused") for name, cases in REFUSED_WITHOUT.items()}
    assert dict(map(ast.literal_eval, ran.stdout.splitlines())) == expected, ran.stderr


async def test_a_group_whose_store_is_out_of_reach_needs_version(any_store, key, monkeypatch):
    monkeypatch.setattr(jobs, "_get_default_store", None)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        part = {"store_name": any_store, "writers": 2}
        with pytest.raises(ts.InvalidValueError, match="version="):
            await ts.put_state_dict({"w": numbered((2,))}, key, **part)
        assert await ts.put_state_dict({"w": numbered((2,))}, key, version=4, **part) == 4
    finally:
        dist.destroy_process_group()


@dataclass
class Rollout:
    tokens: torch.Tensor
    reward: float


async def test_a_cuda_tensor_inside_an_object_arrives_on_a_host_with_no_gpu(
    any_store, key, monkeypatch
):
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr(torch.serialization, "location_tag", lambda storage: "cuda:63")
        with pytest.raises(RuntimeError, match="CUDA"):
            pickle.loads(pickle.dumps(torch.ones(1)))
        await ts.put(key, Rollout(numbered((2, 3), torch.bfloat16), 0.5), any_store)
    got = await ts.get(key, store_name=any_store)
    assert (got.tokens.device.type, got.reward) == ("cpu", 0.5)
    assert torch.equal(got.tokens, numbered((2, 3), torch.bfloat16))


async def test_a_dtype_that_this_torch_lacks_is_named(any_store, key, monkeypatch):
    await ts.put(key, torch.zeros(2, dtype=torch.float8_e5m2), any_store)
    monkeypatch.delattr(torch, "float8_e5m2")
    with pytest.raises(ts.InvalidTypeError, match="stored as float8_e5m2, which torch"):
        await ts.get(key, store_name=any_store)


def weights():
    return {
        "embedding": numbered((9, 6)),
        "projection": numbered((6, 8), torch.bfloat16),
        "quantized": numbered((4, 4), torch.float8_e4m3fn),
    }


async def train(store, key):
    """As two ranks of FSDP."""
    for rank in range(2):
        with as_rank(rank, 2):
            state = {name: place(whole, (2,), [Shard(0)]) for name, whole in weights().items()}
            extras = {"step": 7, "last": Rollout(numbered((3,), torch.int64), 0.5)}
            await ts.put_state_dict(state | extras, key, store)


async def generate(store, key):
    """As two replicas of two tensor-parallel ranks."""
    for rank in range(4):
        with as_rank(rank, 4):
            state = {
                name: place(torch.zeros_like(whole), (2, 2), [Replicate(), Shard(1)])
                for name, whole in weights().items()
            }
            got = await ts.get_state_dict(key, state | {"step": 0, "last": None}, store_name=store)
        for name, whole in weights().items():
            assert torch.equal(state[name].to_local().float(), whole.chunk(2, 1)[rank % 2].float())
        assert (got["step"], got["last"].tokens.tolist(), got["last"].reward) == (7, [0, 1, 2], 0.5)


async def swap_roles(address):
    await ts.connect(address, store_name="joined")
    await generate("joined", "ours")
    await train("joined", "theirs")
    print(releases())


def releases():
    return f"torch {torch.__version__}, Python {sys.version_info[0]}.{sys.version_info[1]}"


@pytest.mark.skipif(not OTHER_PYTHON, reason="needs a second environment: see make test-torch")
async def test_a_trainer_and_a_generator_of_other_releases_share_a_store(any_store):
    await train(any_store, "ours")
    program = f"import asyncio, sys, {__name__} as it; asyncio.run(it.swap_roles(sys.argv[1]))"
    line = [OTHER_PYTHON, "-c", program, await ts.address(store_name=any_store)]
    ran = subprocess.run(line, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    await generate(any_store, "theirs")
    print(f"{releases()} beside {ran.stdout}")
    assert ran.stdout.splitlines()[-1] != releases()
