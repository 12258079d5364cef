"""The store works inside the tools that people debug distributed code with."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode

import meshstore as ts
from support.oracle import as_rank, make_mesh, numbered, place, same_shard

pytestmark = pytest.mark.default_settings

LAYOUTS = [
    ((4,), [Shard(0)]),
    ((4,), [Replicate()]),
    ((2, 2), [Shard(1), Shard(0)]),
    ((2, 2), [Replicate(), Shard(1)]),
    ((4,), [_StridedShard(1, split_factor=2)]),
]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def locals_of(dtensor):
    """Each simulated rank's shard. A replicated tensor may be one plain tensor for all."""
    local = dtensor._local_tensor
    return (
        local._local_tensors if isinstance(local, LocalTensor) else dict.fromkeys(range(4), local)
    )


def simulated(shards, mesh_shape, placements, shape):
    """A DTensor of which each simulated rank has its own memory."""
    local = LocalTensor({rank: each.clone() for rank, each in enumerate(shards)})
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, make_mesh(mesh_shape), placements, shape=shape, stride=stride)


@pytest.mark.parametrize(("source", "target"), list(zip(LAYOUTS, LAYOUTS[::-1], strict=True)))
async def test_one_call_moves_every_simulated_rank(any_store, key, source, target):
    full, blank = numbered((5, 7)), torch.full((5, 7), -1.0)
    with as_rank(0, 4), LocalTensorMode(4):
        value = place(full, *source)  # kept alive: the mode caches coordinates by a mesh's id
        for version in (1, 2):
            assert await ts.put(key, value, any_store) == version
        got = await ts.get(key, place(blank, *target), store_name=any_store)
        expected = place(full, *target)
    for rank in range(4):
        assert same_shard(locals_of(got)[rank], locals_of(expected)[rank])
    assert torch.equal(await ts.get(key, store_name=any_store), full)


@pytest.mark.parametrize("op", ["sum", "avg", "min", "max", "product"])
async def test_partials_agree_with_torchs_own_reduction(any_store, key, op):
    terms = [numbered((3, 2)) + rank for rank in range(4)]
    blanks = [torch.full((3, 2), -1.0)] * 4
    with as_rank(0, 4), LocalTensorMode(4):
        source = simulated(terms, (4,), [Partial(op)], (3, 2))
        await ts.put(key, source, any_store)
        got = await ts.get(
            key, simulated(blanks, (4,), [Partial(op)], (3, 2)), store_name=any_store
        )
        reduced = [each.full_tensor()._local_tensors[0] for each in (source, got)]
    assert torch.equal(*reduced)
    assert torch.equal(await ts.get(key, store_name=any_store), reduced[0])


async def test_a_batch_and_a_sliced_mesh_under_local_tensor_mode(store, key):
    full = numbered((4, 6))
    with as_rank(0, 4), LocalTensorMode(4):
        mesh = make_mesh((2, 2), names=("dp", "tp"))
        value = distribute_tensor(full, mesh["tp"], [Shard(1)], src_data_rank=None)
        await ts.put_batch({key: value, f"{key}.step": 3}, store)
        into = distribute_tensor(full * 0, mesh["dp"], [Shard(0)], src_data_rank=None)
        got = await ts.get_batch({key: into, f"{key}.step": None}, store)
    assert got[f"{key}.step"] == 3
    for rank, local in locals_of(into).items():
        assert torch.equal(local, full.chunk(2)[rank // 2])


async def test_more_simulated_ranks_than_cached_plans(any_store, key):
    world = 200
    full = numbered((world, 2))
    rows, blanks = full.chunk(world), (full * 0).chunk(world)
    with as_rank(0, world), LocalTensorMode(world):
        await ts.put(key, simulated(rows, (world,), [Shard(0)], full.shape), any_store)
        into = simulated(blanks, (world,), [Shard(0)], full.shape)
        await ts.get(key, into, store_name=any_store)
    assert torch.equal(torch.cat([locals_of(into)[rank] for rank in range(world)]), full)


@pytest.mark.parametrize("placement", [Shard(0), Partial()], ids=str)
async def test_debug_modes_see_no_collective(store, key, placement):
    for rank in range(2):
        with as_rank(rank, 2):
            value = DTensor.from_local(torch.ones(4, 4), make_mesh((2,)), [placement])
            with CommDebugMode() as comms, Recorder() as recorder:
                await ts.put(key, value, store)
            assert (comms.get_total_counts(), recorder.ops) == (0, [])
    with as_rank(1, 2):
        into = place(torch.zeros(value.shape, dtype=torch.bfloat16), (2,), [Shard(1)])
        with CommDebugMode() as comms, Recorder() as recorder:
            await ts.get(key, into, store_name=store)
            whole = await ts.get(key, store_name=store)
            assert recorder.ops == []
            whole.neg()
        assert (comms.get_total_counts(), recorder.ops) == (0, [torch.ops.aten.neg.default])
        assert into.to_local().unique().tolist() == [2 if placement.is_partial() else 1]


def without_data(kind, is_sharded):
    mesh = make_mesh((2,))
    with FakeTensorMode() if kind == "FakeTensor" else torch.device("meta"):
        local = torch.ones(4)
        return DTensor.from_local(local, mesh, [Shard(0)]) if is_sharded else local


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("kind", ["FakeTensor", "meta"])
async def test_tensors_without_data_are_refused(any_store, key, kind, is_sharded):
    await ts.put(key, torch.ones(8 if is_sharded else 4), any_store)
    with as_rank(0, 2):
        value = without_data(kind, is_sharded)
        for call in (ts.put, ts.get):
            with pytest.raises(ts.InvalidTypeError, match=f"{key}.*{kind}.*plan"):
                await call(key, value, store_name=any_store)
    stat = await ts.stat(key, store_name=any_store)
    assert (stat.versions, stat.pending) == ([1], [])


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")])
async def test_real_data_stays_real_under_modes_that_make_none(store, key, mode):
    value = {"w": numbered((3,)), "lr": 0.1}
    with mode():
        await ts.put(key, value, store)
        got = await ts.get(key, store_name=store)
    assert type(got["w"]) is torch.Tensor and torch.equal(got["w"], value["w"])


async def test_simulated_ranks_outside_the_mesh_do_nothing(any_store, key):
    full = numbered((6, 2))

    def on_three_of_four(value):
        shards = [*value.chunk(3), torch.empty(0)]
        local = LocalTensor({rank: each.clone() for rank, each in enumerate(shards)})
        return DTensor.from_local(local, mesh, [Shard(0)], shape=full.shape, stride=full.stride())

    with as_rank(0, 4):
        mesh = make_mesh((3,))
        source, into = on_three_of_four(full), on_three_of_four(full * 0)
        with LocalTensorMode(4):
            await ts.put(key, source, any_store)
            await ts.get(key, into, store_name=any_store)
    assert torch.equal(torch.cat([locals_of(into)[rank] for rank in range(3)]), full)
