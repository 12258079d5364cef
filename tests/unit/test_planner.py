"""Layouts and copies, held against the shards that torch itself makes."""

import pickle
from functools import reduce
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from meshstore._tensors.dtensor.meshes import mesh_ranks
from meshstore._tensors.dtensor.tensors import Unwrapper
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.planner.notation import parse_layout
from meshstore_core.planner.pieces import find_pieces
from meshstore_core.planner.placements import destination_fill, source_reduction
from meshstore_core.planner.slices import TensorSlice, slice_layout
from meshstore_core.regions import local_shape, whole_region
from support.oracle import (
    as_rank,
    can_flatten_inner_shards,
    make_mesh,
    mesh_shapes,
    numbered,
    place,
    same_shard,
    seeded,
    select,
    shapes,
    shardings,
)

FOLDS = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "product": torch.mul}


def every_rank(world_size, make):
    """Each rank's `Local` of the tensor that `make` returns there."""
    found = []
    for rank in range(world_size):
        with as_rank(rank, world_size):
            found.append(Unwrapper().local(make()))
    return found


def placed(full, mesh_shape, placements):
    return every_rank(prod(mesh_shape), lambda: place(full, mesh_shape, placements))


def region(local):
    return local.layout.region(local.coordinate)


def assert_regions_match(full, shards):
    for shard in shards:
        assert same_shard(shard.tensor, select(full, region(shard))), shard


def gather(shards, target):
    """Run the copies into `target`, one tensor per term, writing each element exactly once."""
    terms = torch.zeros(shards[0].layout.terms, *local_shape(target))
    writes = torch.zeros_like(terms)
    distinct = {(region(shard), shard.layout.term(shard.coordinate)): shard for shard in shards}
    pieces = find_pieces([each for each, _ in distinct], [target])
    for source, corner, _, target_corner, shape in zip(*pieces, strict=True):
        (_, term), shard = list(distinct.items())[source]
        to = (term, *window(target_corner, shape))
        terms[to] = shard.tensor.detach()[window(corner, shape)]
        writes[to] += 1
    assert (writes == 1).all()
    return terms


def window(starts, sizes):
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def fsdp_over_tp(full, mesh_shape, tp_placement, fsdp_dim=0):
    mesh = make_mesh(mesh_shape, names=("replica", "dp", "tp")[-len(mesh_shape) :])
    module = torch.nn.Module()
    weight = distribute_tensor(full, mesh["tp"], [tp_placement], src_data_rank=None)
    module.weight = torch.nn.Parameter(weight)
    dp = mesh[mesh.mesh_dim_names[:-1]]
    fully_shard(module, mesh=dp, shard_placement_fn=lambda _: Shard(fsdp_dim))
    return module.weight


@seeded(120)
@given(st.data())
def test_copies_rebuild_torchs_shards(data):
    full = numbered(data.draw(shapes(min_dims=0)))
    sources = placed(full, *data.draw(shardings(full.shape, strided=True)))
    targets = placed(full, *data.draw(shardings(full.shape, max_ranks=6, strided=True)))
    assert_regions_match(full, sources + targets)
    for target in targets:
        assert same_shard(gather(sources, region(target))[0], target.tensor)


@pytest.mark.parametrize(
    ("size", "mesh_shape", "placements", "rows"),
    [
        (5, (4,), [Shard(0)], [[0, 1], [2, 3], [4], []]),
        (6, (2, 2), [Shard(0), Shard(-1)], [[0, 1], [2], [3, 4], [5]]),
        (8, (2,), [_StridedShard(0, split_factor=2)], [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (3, (2, 1, 2, 1), [Replicate(), *[Shard(0)] * 3], [[0, 1], [2]] * 2),
    ],
)
def test_known_shards(size, mesh_shape, placements, rows):
    full = numbered((size,))
    shards = placed(full, mesh_shape, placements)
    assert [select(full, region(shard)).tolist() for shard in shards] == rows
    assert_regions_match(full, shards)


@seeded(25)
@given(st.data())
def test_permuted_meshes_and_ranks_outside_them(data):
    full = numbered(data.draw(shapes()))
    mesh_shape, placements = data.draw(shardings(full.shape, max_ranks=6))
    world_size = prod(mesh_shape) + 2
    ranks = data.draw(st.permutations(range(world_size)))[:-2]
    shards = every_rank(world_size, lambda: place(full, mesh_shape, placements, ranks))
    assert [shards[rank].coordinate for rank in ranks] == list(shards[0].layout.coordinates())
    assert sum(shard.coordinate is None for shard in shards) == 2
    assert all(mesh_ranks(shard.mesh) == ranks for shard in shards)
    assert_regions_match(full, [shards[rank] for rank in ranks])


def test_sibling_submeshes_share_coordinates():
    full = numbered((5, 2))

    def on_dp():
        mesh = make_mesh((3, 2), names=("dp", "tp"))["dp"]
        return distribute_tensor(full, mesh, [Shard(0)], src_data_rank=None)

    shards = every_rank(6, on_dp)
    assert [shard.coordinate for shard in shards] == [(0,), (0,), (1,), (1,), (2,), (2,)]
    assert [mesh_ranks(shard.mesh) for shard in shards] == [[0, 2, 4], [1, 3, 5]] * 3
    assert_regions_match(full, shards)


@seeded(25)
@given(st.integers(1, 14), mesh_shapes().filter(lambda sizes: len(sizes) > 1), st.data())
def test_shard_order(rows, mesh_shape, data):
    full = numbered((rows, 2))
    order = (ShardOrderEntry(0, tuple(data.draw(st.permutations(range(len(mesh_shape)))))),)

    def reordered():
        whole = place(full, mesh_shape, [Replicate()] * len(mesh_shape))
        placements = (Shard(0),) * len(mesh_shape)
        spec = DTensorSpec(whole.device_mesh, placements, whole._spec.tensor_meta, order)
        local = redistribute_local_tensor(whole.to_local(), whole._spec, spec)
        return DTensor(local, spec, requires_grad=False)

    assert_regions_match(full, every_rank(prod(mesh_shape), reordered))


@pytest.mark.parametrize(
    ("shape", "mesh_shape", "tp_placement", "fsdp_dim"),
    [
        ((9, 2), (4, 2), Shard(0), 0),
        ((50_257, 2), (4, 2), Shard(0), 0),
        ((1, 4), (2, 2), Shard(0), 0),
        ((7, 3), (2, 2, 2), Shard(0), 0),
        ((5, 3), (3, 2), Shard(1), 0),
        ((5, 8), (2, 2), _StridedShard(1, split_factor=2), 0),
        ((8, 4), (2, 2), _StridedShard(0, split_factor=2), 1),
        ((8, 4), (1, 2), _StridedShard(0, split_factor=2), 0),
    ],
)
def test_fsdp_over_tensor_parallel(shape, mesh_shape, tp_placement, fsdp_dim):
    full = numbered(shape)
    shards = every_rank(
        prod(mesh_shape), lambda: fsdp_over_tp(full, mesh_shape, tp_placement, fsdp_dim)
    )
    assert_regions_match(full, shards)
    assert torch.equal(gather(shards, whole_region(shape))[0], full)


@seeded(15)
@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 3))
def test_fsdp_over_tensor_parallel_at_any_size(rows, dp, tp):
    full = numbered((rows, 2))
    assert_regions_match(full, every_rank(dp * tp, lambda: fsdp_over_tp(full, (dp, tp), Shard(0))))


@pytest.mark.parametrize("factor", [2, 3])
def test_fsdp_over_a_fused_weight_is_refused(factor):
    with as_rank(0, 4):
        weight = fsdp_over_tp(numbered((24, 2)), (2, 2), _StridedShard(0, split_factor=factor))
        with pytest.raises(InvalidValueError, match=r"fused.*shard_placement_fn"):
            Unwrapper().local(weight)


def test_an_uneven_interleave_that_reads_as_a_shard_order_is_refused():
    with as_rank(7, 8):
        tensor = place(numbered((9,)), (4, 2), [_StridedShard(0, split_factor=2), Shard(0)])
        with pytest.raises(InvalidValueError, match="uneven _StridedShard"):
            Unwrapper().local(tensor)


def test_the_strided_shard_of_a_view_interleaves():
    if not can_flatten_inner_shards():
        pytest.skip("this torch's view makes no _StridedShard")
    full = numbered((3, 4, 2))
    shards = every_rank(2, lambda: place(full, (2,), [Shard(1)]).view(12, 2))
    assert shards[0].layout == parse_layout((12, 2), "2:S0/3")
    assert_regions_match(full.view(12, 2), shards)


def test_split_factors_marked_as_no_order_interleave():
    full = numbered((9,))

    def marked():
        tensor = place(full, (4, 2), [_StridedShard(0, split_factor=2), Shard(0)])
        mesh, meta = tensor.device_mesh, tensor._spec.tensor_meta
        spec = DTensorSpec(mesh, tensor.placements, meta, use_strided_shard_as_shard_order=False)
        return DTensor(tensor.to_local(), spec, requires_grad=False)

    assert_regions_match(full, every_rank(8, marked))


@st.composite
def partial_shardings(draw):
    """A shape, and a mesh on which at least one dim is Partial."""
    shape, mesh_shape = draw(shapes(max_dims=2, max_size=5).filter(all)), draw(mesh_shapes())
    ops = draw(st.sampled_from([["sum", "avg"], ["sum"], ["avg"], ["min"], ["max"], ["product"]]))
    partials = [Partial(op) for op in ops]
    choices = st.sampled_from([*partials, Shard(0), Shard(len(shape) - 1), Replicate()])
    placements = [draw(choices) for _ in mesh_shape]
    placements[draw(st.integers(0, len(mesh_shape) - 1))] = partials[0]
    return shape, mesh_shape, placements


def reduced_by_torch(shape, mesh_shape, placements, make_local):
    """Every rank's `Local`, and torch's `full_tensor()` of them."""
    world_size = prod(mesh_shape)
    like = [Replicate() if placement.is_partial() else placement for placement in placements]
    shards = [shard.tensor for shard in placed(numbered(shape), mesh_shape, like)]
    with as_rank(0, world_size):
        mesh = make_mesh(mesh_shape)
        coordinates = np.ndindex(*mesh_shape)
        data = dict(enumerate(map(make_local, shards, coordinates)))
        with LocalTensorMode(world_size):
            stride = numbered(shape).stride()
            tensor = DTensor.from_local(
                LocalTensor(data), mesh, placements, shape=torch.Size(shape), stride=stride
            )
            found = [Unwrapper(rank).local(tensor) for rank in range(world_size)]
            return found, tensor.full_tensor()._local_tensors[0]


@seeded(20)
@given(partial_shardings())
def test_a_partial_source_is_the_reduction_of_its_terms(case):
    shape, _, placements = case

    def term(shard, coordinate):
        at = [index for index, p in zip(coordinate, placements, strict=True) if p.is_partial()]
        return (shard + sum(index * 2**dim for dim, index in enumerate(at))) % 5 + 1

    shards, expected = reduced_by_torch(*case, term)
    op, divisor = source_reduction(shards[0].layout)
    actual = reduce(FOLDS[op], gather(shards, whole_region(shape))) / divisor
    torch.testing.assert_close(actual, expected)


@seeded(20)
@given(partial_shardings())
def test_a_partial_destination_reduces_to_the_value(case):
    shape, mesh_shape, placements = case
    words = [f"P({p.reduce_op})" if p.is_partial() else "R" for p in placements]
    layout = parse_layout(shape, f"{'x'.join(map(str, mesh_shape))}:{','.join(words)}")

    def filled(shard, coordinate):
        fill = destination_fill(layout, coordinate)
        return shard.clone() if fill is None else torch.full_like(shard, fill)

    torch.testing.assert_close(reduced_by_torch(*case, filled)[1], numbered(shape))


@seeded(40)
@given(st.data())
def test_a_slice_of_any_sharding(data):
    full = numbered(data.draw(shapes()))
    offsets = [data.draw(st.integers(0, size // 2)) for size in full.shape]
    room = [size - at for size, at in zip(full.shape, offsets, strict=True)]
    sizes = [size - data.draw(st.integers(0, size)) for size in room]
    layout = slice_layout(TensorSlice(offsets, None, full.shape, sizes, None), "key 'w'")
    shards = placed(full, *data.draw(shardings(full.shape, strided=True)))
    assert torch.equal(gather(shards, layout.region(()))[0], full[window(offsets, sizes)])


def test_a_slice_is_a_value_however_it_is_spelled():
    loose = TensorSlice([np.int64(2), 0], None, torch.Size([4, 3]), [2, 3], None)
    exact = TensorSlice(
        offsets=(2, 0), coordinates=(), global_shape=(4, 3), local_shape=(2, 3), mesh_shape=()
    )
    assert {loose, exact, pickle.loads(pickle.dumps(loose))} == {exact}
    assert type(loose.offsets[0]) is int


@pytest.mark.parametrize(
    ("spec", "error", "cause"),
    [
        ((0, 4), InvalidTypeError, "expected a TensorSlice"),
        (TensorSlice((0.5,), (), (8,), (4,), ()), InvalidTypeError, "offsets must be"),
        (TensorSlice((True,), (), (8,), (4,), ()), InvalidTypeError, "offsets must be"),
        (TensorSlice((0,), (), 8, (4,), ()), InvalidTypeError, "global_shape must be"),
        (TensorSlice((0,), (), (8,), None, ()), InvalidTypeError, "local_shape must be"),
        (TensorSlice((-1,), (), (8,), (4,), ()), InvalidValueError, "offsets must hold"),
        (TensorSlice((0,), (), (2**63,), (4,), ()), InvalidValueError, "global_shape must hold"),
        (TensorSlice((0,), (), (8, 2), (4,), ()), InvalidValueError, "each dim"),
        (TensorSlice((6,), (), (8,), (4,), ()), InvalidValueError, "6:10 of dim 0"),
        (TensorSlice((0,), (2,), (8,), (4,), (2,)), InvalidValueError, "not on a mesh"),
        (TensorSlice((0,), (0, 0), (8,), (4,), (2,)), InvalidValueError, "not on a mesh"),
        (TensorSlice((0,), (0,), (8,), (4,), (0,)), InvalidValueError, "mesh_shape must hold"),
        (TensorSlice([0] * 33, (), [1] * 33, [1] * 33, ()), InvalidValueError, "33 dims"),
    ],
)
def test_bad_slices(spec, error, cause):
    with pytest.raises(error, match=f"^key 'w': .*{cause}"):
        slice_layout(spec, "key 'w'")
