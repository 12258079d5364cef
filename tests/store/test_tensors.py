"""Awkward values, such as views, rare dtypes and empty shards, on every transport."""

import asyncio
import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import meshstore as ts
from support.oracle import as_rank, make_mesh, numbered, place, same_shard
from support.processes import memory_kib
from support.stores import TRANSPORTS

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
        *("float4_e2m1fn_x2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e8m0fnu"),
        *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    )
]

VIEWS = {
    "0-dim": lambda base: base[2, 3],
    "transposed": lambda base: base.t(),
    "stepped": lambda base: base[1::2, ::3],
    "column": lambda base: base[:, 4],
    "diagonal": lambda base: base.diagonal(),
    "conj": lambda base: base.conj(),
    "neg": lambda base: base.conj().imag,
    "empty": lambda base: base[3:3],
    "expanded": lambda base: base[:1].expand(5, -1),
    "overlapping": lambda base: base.unfold(1, 3, 1),
}
WRITABLE_VIEWS = [name for name in VIEWS if name not in ("expanded", "overlapping")]


def complex_grid():
    return torch.complex(numbered((6, 8)), numbered((6, 8)) + 100)


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


async def put_on_mesh(store, key, full, mesh_shape, placements):
    world = torch.Size(mesh_shape).numel()
    for rank in range(world):
        with as_rank(rank, world):
            await ts.put(key, place(full, mesh_shape, placements), store)


async def test_every_read_is_one_step_while_two_ranks_overwrite(store, key):
    shape, last = (1024, 512), 15

    async def put_step(step):
        full = torch.full(shape, float(step))
        await put_on_mesh(store, key, full, (2,), [Shard(0)])

    async def write():
        for step in range(1, last + 1):
            await put_step(step)

    async def read():
        seen, into = [0], torch.empty(shape)
        while seen[-1] < last:
            await ts.get(key, into, store_name=store)
            assert into.min() == into.max()
            seen.append(int(into[0, 0]))
        assert seen == sorted(seen)

    await put_step(0)
    async with asyncio.TaskGroup() as group:
        for work in (write(), read(), read()):
            group.create_task(work)


async def test_one_ranks_next_step_leaves_the_last_one_whole(any_store, key):
    full = numbered((8, 2))
    await put_on_mesh(any_store, key, full, (4,), [Shard(0)])
    with as_rank(0, 4):
        await ts.put(key, place(full + 100, (4,), [Shard(0)]), any_store)
    assert torch.equal(await ts.get(key, store_name=any_store), full)


@pytest.mark.parametrize("version", [None, 5])
async def test_a_new_job_never_completes_a_dead_jobs_step(any_store, key, monkeypatch, version):
    async def put(job, rank, value):
        # All fake groups count as one job.
        monkeypatch.setattr(
            "meshstore._tensors.put.put.process_group_identity", lambda: (job, rank)
        )
        with as_rank(rank, 3):
            shard = place(torch.full((6,), value), (3,), [Shard(0)])
            await ts.put(key, shard, any_store, version=version)

    await put("dead", 0, 1.0)
    await put("dead", 1, 1.0)
    await put("new", 2, 2.0)
    with pytest.raises(KeyError, match=r"partially committed.*ranks \[0, 1\]"):
        await ts.get(key, store_name=any_store)
    await put("new", 0, 2.0)
    await put("new", 1, 2.0)
    assert (await ts.get(key, store_name=any_store)).tolist() == [2.0] * 6
    assert (await ts.stat(key, store_name=any_store)).pending == []


async def test_the_last_whole_put_wins_from_whichever_rank(any_store, key):
    for rank in (0, 1, 0):
        with as_rank(rank, 2):
            await ts.put(key, torch.tensor([rank]), any_store)
        assert (await ts.get(key, store_name=any_store)).tolist() == [rank]


async def test_dtype_shape_and_kind_may_change(store, key):
    values = [torch.tensor([1, 2]), torch.tensor([0.9, 2.7]), torch.ones(4), torch.tensor([7.0])]
    for value in [*values, {"lr": 0.1}, None, values[0]]:
        await ts.put(key, value, store)
        got = await ts.get(key, store_name=store)
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(got, value, rtol=0, atol=0)
        else:
            assert got == value


async def test_each_mesh_replaces_the_last(any_store, key):
    layouts = [((4,), [Shard(0)]), ((2, 2), [Shard(0), Shard(1)]), ((2,), [Shard(1)])]
    for step, layout in enumerate(layouts * 2):
        full = numbered((8, 6)) + 100 * step
        await put_on_mesh(any_store, key, full, *layout)
        assert torch.equal(await ts.get(key, store_name=any_store), full)


@pytest.mark.parametrize("shape", [(5, 4), (2, 4), (0, 4)])
async def test_uneven_and_empty_shards_round_trip(store, key, shape):
    full = numbered(shape)
    await put_on_mesh(store, key, full, (4,), [Shard(0)])
    assert torch.equal(await ts.get(key, store_name=store), full)
    for rank in range(4):
        with as_rank(rank, 4):
            got = await ts.get(key, place(full * 0 - 1, (4,), [Shard(0)]), store_name=store)
            assert same_shard(got.to_local(), place(full, (4,), [Shard(0)]).to_local())


async def test_a_strided_shard_interleaves(store, key):
    strided = [_StridedShard(0, split_factor=2)]
    await put_on_mesh(store, key, torch.arange(8), (2,), strided)
    assert (await ts.get(key, store_name=store)).tolist() == list(range(8))
    for rank, expected in enumerate([[0, 1, 4, 5], [2, 3, 6, 7]]):
        with as_rank(rank, 2):
            into = place(torch.zeros(8, dtype=torch.long), (2,), strided)
            assert (await ts.get(key, into, store_name=store)).to_local().tolist() == expected


def fsdp_weight(full, dp, tp):
    layer = nn.Linear(full.shape[1], full.shape[0], bias=False)
    layer.weight = nn.Parameter(full.clone())
    mesh = make_mesh((dp, tp), names=("dp", "tp"))
    if tp > 1:
        parallelize_module(layer, mesh["tp"], ColwiseParallel(), src_data_rank=None)
    return fully_shard(layer, mesh=mesh["dp"]).weight


@pytest.mark.parametrize(("shape", "tp"), [((1, 16), 1), ((9, 2), 2), ((50_257, 2), 2)])
async def test_fsdp2_weights_round_trip(any_store, key, shape, tp):
    full, world = numbered(shape), 4 * tp
    for rank in range(world):
        with as_rank(rank, world):
            await ts.put(key, fsdp_weight(full, 4, tp), any_store)
    assert torch.equal(await ts.get(key, store_name=any_store), full)
    for rank in range(world):
        with as_rank(rank, world):
            got = await ts.get(key, fsdp_weight(full * 0 - 1, 4, tp), store_name=any_store)
            assert same_shard(got.to_local(), fsdp_weight(full, 4, tp).to_local())


@pytest.mark.parametrize(
    ("op", "expected"), [("sum", 10), ("avg", 2.5), ("min", 1), ("max", 4), ("product", 24)]
)
async def test_a_partial_is_the_reduction_of_every_term(any_store, key, op, expected):
    for rank in range(4):
        assert not await ts.exists(key, any_store)
        with as_rank(rank, 4):
            term = DTensor.from_local(torch.tensor(rank + 1.0), make_mesh((4,)), [Partial(op)])
            await ts.put(key, term, any_store)
    assert (await ts.get(key, store_name=any_store)).item() == expected


@pytest.mark.parametrize(
    ("stored", "into", "box", "error", "sides"),
    [
        ((3,), torch.zeros(2, 3), None, ValueError, ["(3,)", "(2, 3)"]),
        ((8, 2), torch.zeros(10, 2), None, ValueError, ["(8, 2)", "(10, 2)"]),
        ((8, 2), torch.zeros(4, 2), ((6, 0), (8, 2)), ValueError, ["(8, 2)", "6:10"]),
        ((8, 2), torch.zeros(4, 2), ((6, 0), (10, 2)), ValueError, ["(8, 2)", "(10, 2)"]),
        ((3,), torch.zeros(3, dtype=torch.int8), None, TypeError, ["float32", "int8"]),
        ((3,), torch.zeros(3, dtype=torch.complex64), None, TypeError, ["float32", "complex64"]),
        ((3,), torch.zeros(3, device="meta"), None, TypeError, ["meta"]),
    ],
)
async def test_a_wrong_destination_is_left_untouched(
    any_store, key, stored, into, box, error, sides
):
    await ts.put(key, torch.ones(stored), any_store)
    spec = box and ts.TensorSlice(box[0], None, box[1], into.shape, None)
    with pytest.raises(error) as raised:
        await ts.get(key, into, spec, any_store)
    assert isinstance(raised.value, ts.StoreError)
    assert all(word in str(raised.value) for word in [key, *sides])
    assert into.is_meta or not into.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
async def test_parameters_and_inference_tensors_are_filled(store, key, dtype):
    full = numbered((3, 4))
    await ts.put(key, nn.Parameter(full) * 1, store)
    with torch.inference_mode():
        inference = torch.zeros(3, 4, dtype=dtype)
    parameter = nn.Parameter(torch.zeros(3, 4, dtype=dtype))
    for into in (parameter, inference):
        assert await ts.get(key, into, store_name=store) is into
        assert torch.equal(into, full.to(dtype))
    assert parameter.requires_grad and parameter.is_leaf


async def test_autograd_notices_a_get_into_a_saved_tensor(store, key):
    await ts.put(key, torch.ones(3), store)
    weight = nn.Parameter(torch.zeros(3))
    loss = (weight * weight).sum()
    await ts.get(key, weight, store_name=store)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
async def test_every_dtype_is_bit_exact(store, key, dtype):
    seed = torch.Generator().manual_seed(0)
    high = 2 if dtype is torch.bool else 256
    raw = torch.randint(high, (6, 8 * dtype.itemsize), dtype=torch.uint8, generator=seed)
    for rank in range(2):
        with as_rank(rank, 2):
            half = raw.view(dtype)[:, 4 * rank : 4 * rank + 4]
            await ts.put(key, DTensor.from_local(half, make_mesh((2,)), [Shard(1)]), store)
    got = await ts.get(key, store_name=store)
    assert got.dtype is dtype and torch.equal(bits(got), raw)

    wide = torch.zeros(6, 10 * dtype.itemsize, dtype=torch.uint8)
    await ts.get(key, wide.view(dtype)[:, :8], store_name=store)
    assert torch.equal(wide[:, : raw.shape[1]], raw) and not wide[:, raw.shape[1] :].any()


@pytest.mark.parametrize("view", VIEWS)
async def test_a_view_is_stored_as_its_own_values(store, key, view):
    value = VIEWS[view](complex_grid())
    await ts.put(key, value, store)
    torch.testing.assert_close(await ts.get(key, store_name=store), value, rtol=0, atol=0)
    assert (await ts.stat(key, store_name=store)).nbytes == value.nbytes


@pytest.mark.parametrize("view", WRITABLE_VIEWS)
async def test_a_get_into_a_view_writes_only_the_view(store, key, view):
    value = VIEWS[view](complex_grid()).clone()
    await ts.put(key, value, store)
    base, expected = (torch.zeros(6, 8, dtype=torch.complex64) for _ in range(2))
    VIEWS[view](expected).copy_(value)
    await ts.get(key, VIEWS[view](base), store_name=store)
    assert torch.equal(base, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
async def test_a_tensor_of_many_batches_survives_strides_and_casts(store, key, dtype):
    full = numbered((3, 1201, 1001))
    await put_on_mesh(store, key, full.permute(2, 0, 1), (2,), [Shard(2)])
    into = torch.zeros(full.shape, dtype=dtype)
    await ts.get(key, into.permute(2, 0, 1), store_name=store)
    assert torch.equal(into, full.to(dtype))


async def test_the_caller_may_change_what_it_put_and_what_it_got(store, key):
    value = torch.ones(1 << 19)
    await ts.put(key, value, store)
    value.zero_()
    (await ts.get(key, store_name=store)).zero_()
    assert (await ts.get(key, store_name=store)).all()


async def test_objects_and_containers_of_tensors_round_trip(store, key):
    row = numbered((1000, 100))[7]
    value = {"a": [row, (1, "x")], 3: SimpleNamespace(row=row), "call": lambda x: x + 1, "e": {}}
    await ts.put(key, value, store)
    got = await ts.get(key, store_name=store)
    assert list(got) == list(value)
    assert torch.equal(got["a"][0], row) and torch.equal(got[3].row, row)
    assert (got["a"][1], got["call"](1), got["e"]) == ((1, "x"), 2, {})
    assert (await ts.stat(key, store_name=store)).nbytes < 10_000


async def test_rank_5_puts_to_2_volumes_with_no_environment(store, key, monkeypatch):
    for variable in ("RANK", "LOCAL_RANK"):
        monkeypatch.delenv(variable, raising=False)
    with as_rank(5, 8):
        await ts.put(key, torch.ones(4), store)
        assert (await ts.get(key, store_name=store)).tolist() == [1] * 4


def files_and_mappings(pid):
    with open(f"/proc/{pid}/maps") as maps:
        return len(os.listdir(f"/proc/{pid}/fd")) + len(maps.readlines())


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_100_000_small_keys_take_no_file_or_mapping_each(new_store, transport):
    store = await new_store(1, ts.LocalRankStrategy(ts.TransportType[transport]))
    pids = [os.getpid(), *(volume.pid for volume in (await ts.usage(store_name=store)).volumes)]
    before = sum(map(files_and_mappings, pids))
    values = torch.arange(100_000).unbind()
    for start in range(0, 100_000, 10_000):
        await ts.put_batch({f"k.{at}": values[at] for at in range(start, start + 10_000)}, store)
    assert len(await ts.keys("k", store_name=store)) == 100_000
    sample = range(0, 100_000, 97)
    got = await ts.get_batch([f"k.{at}" for at in sample], store)
    assert [value.item() for value in got.values()] == list(sample)
    assert sum(map(files_and_mappings, pids)) < before + 1000
    for volume in pids[1:]:
        assert len(os.listdir(f"/proc/{volume}/fd")) < 100
        assert files_and_mappings(volume) < 2000
        assert memory_kib(volume) < 150_000
