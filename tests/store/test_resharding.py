"""Any layout in, any layout out, through a running store, with torch as the oracle."""

import asyncio
from functools import reduce
from itertools import count, pairwise, product
from math import prod
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import meshstore as ts
from support.oracle import (
    as_rank,
    make_mesh,
    numbered,
    place,
    same_shard,
    seeded,
    shapes,
    shardings,
)

FOLDS = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "bxor": torch.bitwise_xor}

_examples = count()


def examples(number):
    """Examples share the store, and each takes a key of its own."""
    checks = [HealthCheck.too_slow, HealthCheck.function_scoped_fixture]
    return settings(seeded(number), suppress_health_check=checks)


class Side(NamedTuple):
    """A mesh over some of a job's ranks, in any order. Its Partial dims all use `op`."""

    world: int
    ranks: list[int]
    mesh_shape: tuple[int, ...]
    placements: list
    op: str

    @property
    def partial_dims(self):
        return [dim for dim, each in enumerate(self.placements) if each.is_partial()]

    @property
    def terms(self):
        return list(product(*(range(self.mesh_shape[dim]) for dim in self.partial_dims)))

    def term(self, rank):
        coordinate = list(product(*map(range, self.mesh_shape)))[self.ranks.index(rank)]
        return tuple(coordinate[dim] for dim in self.partial_dims)

    def dtensor(self, term):
        """The current rank's shard of one term."""
        plain = [Replicate() if each.is_partial() else each for each in self.placements]
        placed = place(term.clone(), self.mesh_shape, plain, self.ranks)
        if not self.partial_dims:
            return placed
        local, mesh = placed.to_local(), placed.device_mesh
        # Torch's own, as `from_local` fails on some negative dims.
        pairs = zip(self.placements, placed.placements, strict=True)
        placements = [ours if ours.is_partial() else theirs for ours, theirs in pairs]
        return DTensor.from_local(local, mesh, placements, shape=term.shape, stride=term.stride())


@st.composite
def sides(draw, shape):
    op = draw(st.sampled_from([None, None, *FOLDS]))
    mesh_shape, placements = draw(shardings(shape, max_ranks=6, strided=op is None))
    if op:
        placements = [Partial(op) if draw(st.booleans()) else each for each in placements]
    world = prod(mesh_shape) + draw(st.integers(0, 2))
    ranks = draw(st.permutations(range(world)))[: prod(mesh_shape)]
    return Side(world, ranks, mesh_shape, placements, op or "sum")


@st.composite
def tilings(draw, shape):
    """Ragged boxes, some empty, that cover `shape`: a `(start, stop)` for each dim."""
    cuts = [sorted(draw(st.lists(st.integers(0, size), max_size=2))) for size in shape]
    spans = [pairwise([0, *at, size]) for at, size in zip(cuts, shape, strict=True)]
    return draw(st.permutations(list(product(*spans))))


def spec_of(box, shape):
    return ts.TensorSlice([a for a, _ in box], None, shape, [b - a for a, b in box], None)


def cut(full, box):
    return full[tuple(slice(*span) for span in box)]


async def put_side(store, key, shape, side, order):
    """Returns the value that was put."""
    full = numbered(shape, torch.int64)
    terms = {term: (full * (at + 1) + at) % 1009 for at, term in enumerate(side.terms)}
    for rank in order:
        with as_rank(rank, side.world):
            term = terms[side.term(rank)] if rank in side.ranks else full
            await ts.put(key, side.dtensor(term), store)
    return reduce(FOLDS[side.op], terms.values())


async def check_side(store, key, full, side):
    for rank in range(side.world):
        with as_rank(rank, side.world):
            into = side.dtensor(torch.full_like(full, -1))
            assert await ts.get(key, into, store_name=store) is into
            is_identity = rank in side.ranks and any(side.term(rank)) and side.op in ("sum", "bxor")
            expected = side.dtensor(full * 0 if is_identity else full)
            assert same_shard(into.to_local(), expected.to_local())


@examples(80)
@given(data=st.data(), shape=shapes(min_dims=0))
def test_any_layout_reads_back_in_any_other(store, data, shape):
    source, target = data.draw(sides(shape)), data.draw(sides(shape))
    order = data.draw(st.permutations(range(source.world)))
    box = data.draw(tilings(shape))[0]
    key = f"example-{next(_examples)}"

    async def check():
        full = await put_side(store, key, shape, source, order)
        assert torch.equal(await ts.get(key, store_name=store), full)
        assert torch.equal(await ts.get(key, None, spec_of(box, shape), store), cut(full, box))
        await check_side(store, key, full, target)

    asyncio.run(check())


@examples(25)
@given(data=st.data(), shape=shapes(max_dims=2))
def test_ragged_slices_read_back_in_any_layout(store, data, shape):
    boxes, wanted = data.draw(tilings(shape)), data.draw(tilings(shape))
    target = data.draw(sides(shape))
    key, full = f"example-{next(_examples)}", numbered(shape, torch.int64)

    async def check():
        for rank, box in enumerate(boxes):
            with as_rank(rank, len(boxes)):
                await ts.put(key, cut(full, box), store, tensor_slice_spec=spec_of(box, shape))
        got = torch.full_like(full, -1)
        for box in wanted:
            await ts.get(key, cut(got, box), spec_of(box, shape), store)
        assert torch.equal(got, full)
        await check_side(store, key, full, target)

    asyncio.run(check())


async def test_a_lone_process_brings_every_slice_under_one_version(any_store, key):
    full = numbered((7, 3))
    for at, (start, stop) in enumerate([(0, 1), (1, 5), (5, 7)]):
        assert not await ts.exists(key, any_store)
        spec = ts.TensorSlice((start, 0), (at,), (7, 3), (stop - start, 3), (3,))
        await ts.put(key, full[start:stop], any_store, tensor_slice_spec=spec, version=3)
    assert torch.equal(await ts.get(key, store_name=any_store), full)


async def test_sibling_submeshes_are_replicas(any_store, key):
    full = numbered((6, 2))
    for rank, is_complete in [(0, False), (2, False), (3, True), (1, True)]:
        with as_rank(rank, 4):
            tp = make_mesh((2, 2), names=("dp", "tp"))["tp"]
            shard = DTensor.from_local(full.chunk(2)[rank % 2], tp, [Shard(0)])
            assert await ts.put(key, shard, any_store) == 1
        assert await ts.exists(key, any_store) == is_complete
    assert torch.equal(await ts.get(key, store_name=any_store), full)


@pytest.mark.parametrize("placement", [Shard(0), Replicate()], ids=str)
async def test_outside_the_mesh_put_and_get_do_nothing(any_store, key, placement):
    with as_rank(2, 3):
        outside = place(numbered((4,)), (2,), [placement])
        for _ in range(40):  # with no work to do, it may be any number of steps ahead
            await ts.put(key, outside, any_store)
        assert await ts.get(key, outside, store_name=any_store) is outside
    with pytest.raises(KeyError, match="not in the store"):
        await ts.stat(key, store_name=any_store)


async def test_a_key_moves_between_submeshes_of_one_shape(any_store, key):
    for step, ranks in enumerate([(0, 1), (2, 3), (3, 0)]):
        full = numbered((4,)) + 10 * step
        for rank in range(4):
            with as_rank(rank, 4):
                assert (
                    await ts.put(key, place(full, (2,), [Shard(0)], ranks), any_store) == step + 1
                )
        assert torch.equal(await ts.get(key, store_name=any_store), full)
        assert (await ts.stat(key, store_name=any_store)).writers == sorted(ranks)


async def test_a_plain_tensor_stands_in_for_a_lower_ranks_empty_shard(store, key):
    full = numbered((4,)) + 1
    with as_rank(0, 2):
        await ts.put(key, place(full, (1,), [Replicate()], ranks=[1]), store, writers=2)
    with as_rank(1, 2):
        await ts.put(key, full, store, writers=2)
    assert torch.equal(await ts.get(key, torch.zeros(4), store_name=store), full)
