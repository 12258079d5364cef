"""`mapping=`, with `torch.cat`, `torch.stack` and `narrow` as the oracle."""

import asyncio
from itertools import pairwise
from math import prod

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Partial, Shard

import meshstore as ts
from support.oracle import (
    as_rank,
    make_mesh,
    mesh_shapes,
    numbered,
    place,
    placements,
    same_shard,
    seeded,
    shapes,
    shardings,
)

pytestmark = pytest.mark.default_settings


async def sent_bytes(store):
    return sum(volume.sent_bytes for volume in (await ts.usage(store_name=store)).volumes)


def draw_recipe(draw, shape, stored, depth):
    """A recipe for `shape` and what torch makes of it. Adds what it needs to `stored`."""
    kind = draw(st.sampled_from(["concat", "stack", "slice", "name"])) if depth and shape else ""
    dim = draw(st.integers(-len(shape), len(shape) - 1)) if shape else 0

    def part(*size):
        at = dim % len(shape)
        return draw_recipe(draw, (*shape[:at], *size, *shape[at + 1 :]), stored, depth - 1)

    if kind == "concat":
        shards = draw(st.sampled_from([n for n in (3, 2, 1) if shape[dim] % n == 0]))
        total = shape[dim] // shards
        cuts = [0, *sorted(draw(st.lists(st.integers(0, total), min_size=1, max_size=2))), total]
        recipes, tensors = zip(*(part((b - a) * shards) for a, b in pairwise(cuts)), strict=True)
        pieces = [each.tensor_split(shards, dim)[n] for n in range(shards) for each in tensors]
        return ts.Concat(recipes, dim, shards), torch.cat(pieces, dim)
    if kind == "stack" and shape[dim]:
        recipes, tensors = zip(*(part() for _ in range(shape[dim])), strict=True)
        return ts.Stack(recipes, dim), torch.stack(tensors, dim)
    if kind == "slice":
        start, rest = draw(st.integers(0, 3)), draw(st.integers(0, 2))
        recipe, tensor = part(start + shape[dim] + rest)
        return ts.Slice(recipe, dim, start, start + shape[dim]), tensor.narrow(
            dim, start, shape[dim]
        )
    name = f"t{len(stored)}"
    stored[name] = numbered(shape) + 10_000 * len(stored)
    return name, stored[name]


@pytest.mark.parametrize("transport", ["SharedMemory", "MonarchRPC"])
def test_any_recipe_between_any_layouts(shared_stores, transport):
    store, key = shared_stores(transport), "any-recipe"

    async def check(stored, mesh_shape, layouts, recipe, expected, target):
        for rank in range(prod(mesh_shape)):
            with as_rank(rank, prod(mesh_shape)):
                state = {name: place(stored[name], mesh_shape, layouts[name]) for name in stored}
                await ts.put_state_dict(state, key, store, version=1)
        for rank in range(prod(target[0])):
            with as_rank(rank, prod(target[0])):
                into, before = place(-torch.ones_like(expected), *target), await sent_bytes(store)
                await ts.get_state_dict(key, {"x": into}, store_name=store, mapping={"x": recipe})
                assert same_shard(into.to_local(), place(expected, *target).to_local())
                if transport == "MonarchRPC":
                    assert await sent_bytes(store) - before == into.to_local().nbytes

    @seeded(40)
    @given(st.data())
    def run(data):
        shape, stored = data.draw(shapes(max_size=6)), {}
        recipe, expected = draw_recipe(data.draw, shape, stored, depth=2)
        mesh = data.draw(mesh_shapes(4))
        layouts = {n: data.draw(placements(t.shape, mesh, strided=True)) for n, t in stored.items()}
        target = data.draw(shardings(shape, 4, strided=True))
        try:
            asyncio.run(check(stored, mesh, layouts, recipe, expected, target))
        finally:
            asyncio.run(ts.delete_batch([key], store_name=store))

    run()


async def test_each_tensor_parallel_rank_gets_its_own_q_k_and_v(store, key):
    state = {"q": numbered((8, 3)), "k": numbered((4, 3)) + 100, "v": numbered((4, 3)) + 200}
    await ts.put_state_dict(state, key, store)
    mapping = {"qkv": ts.Concat(["q", "k", "v"], shards=2)}
    for rank in range(2):
        with as_rank(rank, 2):
            fused = place(torch.zeros(16, 3, dtype=torch.float64), (2,), [Shard(0)])
            await ts.get_state_dict(key, {"qkv": fused}, store_name=store, mapping=mapping)
            own = torch.cat([each.chunk(2)[rank] for each in state.values()])
            assert torch.equal(fused.to_local(), own.double())


async def test_partial_sources_are_reduced(store, key):
    for rank in range(2):
        with as_rank(rank, 2):
            term = DTensor.from_local(numbered((3,)) + rank, make_mesh((2,)), [Partial()])
            await ts.put_state_dict({"a": term, "b": torch.ones(3)}, key, store)
    into, mapping = {"x": torch.zeros(3, 2)}, {"x": ts.Stack(["a", "b"], 1)}
    await ts.get_state_dict(key, into, store_name=store, mapping=mapping)
    assert into["x"].tolist() == [[1, 1], [3, 1], [5, 1]]


@pytest.mark.parametrize("as_function", [False, True])
async def test_renames_leave_other_names_as_they_are(any_store, key, as_function):
    await ts.put_state_dict({"a": {"w": torch.ones(1)}, "": 3, "kept": 4}, key, any_store)
    names = {"m.weight": ("a", "w"), "step": ""}
    into = {"m": {"weight": torch.zeros(1)}, "step": 0, "kept": 0}
    mapping = names.get if as_function else names
    await ts.get_state_dict(key, into, store_name=any_store, mapping=mapping)
    assert into == {"m": {"weight": torch.ones(1)}, "step": 3, "kept": 4}


@pytest.mark.parametrize(
    ("mapping", "error", "message"),
    [
        ({"x": ts.Concat(["a", "a", "a"])}, ValueError, "makes shape"),
        ({"x": ts.Concat(["a", "b"])}, ValueError, "cannot concatenate"),
        ({"x": ts.Concat(["a", "a"], dim=2)}, ValueError, "out of range"),
        ({"x": ts.Concat(["a", "a"], shards=3)}, ValueError, "must divide"),
        ({"x": ts.Concat(["a", "typo"])}, KeyError, "typo"),
        ({"x": ts.Concat("a")}, TypeError, "list of parts"),
        ({"x": ts.Concat(["a", "ids"])}, TypeError, "floating"),
        ({"x": ts.Stack(["a", "b"])}, ValueError, "cannot stack"),
        ({"x": ts.Slice("a", 0, 0, 4)}, ValueError, "outside"),
        ({"x": ["a", "a"]}, TypeError, "Concat"),
        ({"x": "lr"}, TypeError, "destination is a tensor"),
        ({"x": "typo"}, ValueError, "Missing.*typo"),
        ({"a": "x"}, ValueError, "from the destination's names"),
        ("a", TypeError, "dict or a function"),
    ],
)
async def test_a_bad_mapping_writes_nothing(any_store, key, mapping, error, message):
    state = {"a": torch.ones(2, 3), "b": torch.ones(2), "ids": torch.ones(2, 3).long(), "lr": 1}
    await ts.put_state_dict(state, key, any_store)
    into = {"b": torch.zeros(2), "x": torch.zeros(4, 3)}
    with pytest.raises(error, match=message) as raised:
        await ts.get_state_dict(key, into, store_name=any_store, mapping=mapping)
    assert isinstance(raised.value, ts.StoreError) and key in str(raised.value)
    assert not any(each.any() for each in into.values())
