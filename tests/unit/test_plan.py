"""`plan`: the forms it takes, the transfers it lists and the table it prints."""

from collections import Counter
from math import prod

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from meshstore._plan import plan
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.planner.slices import TensorSlice
from support.oracle import as_rank, numbered, place, seeded, select, shapes, shardings


def held_by_rank(full, mesh_shape, placements):
    held = []
    for rank in range(prod(mesh_shape)):
        with as_rank(rank, prod(mesh_shape)):
            held.append(set(place(full, mesh_shape, placements).to_local().flatten().tolist()))
    return held


def routes(result):
    return [(each.source_rank, each.target_rank, each.region) for each in result.transfers]


def rows(start, stop, coordinates=None, mesh_shape=None):
    return TensorSlice((start,), coordinates, (8,), (stop - start,), mesh_shape)


@seeded(50)
@given(st.data())
def test_each_target_element_comes_once_from_the_nearest_holder(data):
    full = numbered(data.draw(shapes(min_dims=0)))
    source, target = (data.draw(shardings(full.shape, 6, strided=True)) for _ in range(2))
    has, needs = held_by_rank(full, *source), held_by_rank(full, *target)
    received = [Counter() for _ in needs]
    result = plan(full.shape, source, target)
    for transfer in result.transfers:
        elements = set(select(full, transfer.region).flatten().tolist())
        assert 0 < len(elements) == transfer.numel
        assert elements <= has[transfer.source_rank]
        if transfer.target_rank < len(has) and elements <= has[transfer.target_rank]:
            assert transfer.source_rank == transfer.target_rank
        assert transfer.source_coordinate == np.unravel_index(transfer.source_rank, source[0])
        assert transfer.target_coordinate == np.unravel_index(transfer.target_rank, target[0])
        received[transfer.target_rank].update(elements)
    assert received == [Counter(elements) for elements in needs]
    assert result.numel == sum(map(len, needs))
    assert result.local_numel == sum(map(len, map(set.intersection, has, needs)))


def test_replicas_share_the_sending():
    result = plan((8,), "2:R", "8:R")
    assert Counter(each.source_rank for each in result.transfers) == {0: 4, 1: 4}
    assert (result.local_numel, result.remote_numel) == (16, 48)
    assert not dist.is_initialized()


def test_a_partial_source_sends_every_term():
    result = plan((4,), "2x2:P,S0", None)
    sent = [(each.source_rank, each.term, each.numel) for each in result.transfers]
    assert sent == [(0, 0, 2), (1, 0, 2), (2, 1, 2), (3, 1, 2)]
    assert str(result).splitlines()[0].endswith("term")


@pytest.mark.parametrize(("target", "ranks"), [("3:P", [0]), ("3:P(max)", [0, 1, 2])])
def test_a_partial_target_receives_only_where_it_holds_the_value(target, ranks):
    assert [each.target_rank for each in plan((4,), None, target).transfers] == ranks


@pytest.mark.parametrize(
    ("text", "mesh_shape", "placements"),
    [
        ("8:S0", (8,), [Shard(0)]),
        (" 2 X 4 : r, s-1 ", [2, 4], (Replicate(), Shard(1))),
        ("2x2:P,P(avg)", (2, 2), [Partial(), Partial("avg")]),
        ("2:S1/3", (2,), [_StridedShard(1, split_factor=3)]),
        ("4x2:S0/2,S0", (4, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
    ],
)
def test_text_means_the_same_as_placements(text, mesh_shape, placements):
    assert plan((9, 6), text, text) == plan((9, 6), *[(mesh_shape, placements)] * 2)


def test_a_dtensor_brings_its_ranks_and_needs_no_data():
    with as_rank(1, 4):
        real = place(numbered((8,)), (2,), [Shard(0)], ranks=[3, 1])
        meta = place(torch.empty(8, device="meta"), (2,), [Shard(0)], ranks=[3, 1])
        fake = FakeTensorMode().from_tensor(real)
    for source in (real, meta, fake):
        result = plan((8,), source, torch.empty(8, device="meta"))
        assert routes(result) == [(3, 0, (((0, 4),),)), (1, 0, (((4, 8),),))]


def test_slices_as_source_and_target():
    ragged = [rows(5, 8, (1, 0), (2, 2)), rows(0, 5, (0, 1), (2, 2)), rows(0, 5, (0, 0), (2, 2))]
    assert routes(plan((8,), ragged, rows(4, 6))) == [(2, 0, (((5, 6),),)), (0, 0, (((4, 5),),))]
    overlapping = (rows(0, 3), rows(2, 4))
    assert routes(plan((8,), None, overlapping)) == [(0, 0, (((0, 3),),)), (0, 1, (((2, 4),),))]


def test_the_table():
    assert str(plan((8, 1000), "2:S0/2", "1x2:R,S1")).splitlines() == [
        "source  target         region               elements",
        "rank 0  rank 0 (0, 0)  [0:2+4:6, 0:500]        2,000",
        "rank 1  rank 0 (0, 0)  [2:4+6:8, 0:500]        2,000",
        "rank 0  rank 1 (0, 1)  [0:2+4:6, 500:1000]     2,000",
        "rank 1  rank 1 (0, 1)  [2:4+6:8, 500:1000]     2,000",
        "shape (8, 1000): 8,000 elements in 4 transfers; 4,000 stay on their rank, 4,000 move",
    ]


def test_a_long_table_is_truncated():
    lines = str(plan((64, 64), "16:S0", "16:S1")).splitlines()
    assert (len(lines), lines[-2]) == (67, "... and 192 more in .transfers")


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("S0", InvalidValueError, "as in '8:S0'"),
        ("2x:S0", InvalidValueError, "as in '8:S0'"),
        ("2:Q", InvalidValueError, "placement 'q'"),
        ("0:S0", InvalidValueError, "from 1"),
        ("2x2:S0", InvalidValueError, "one placement for each"),
        ("2:S1", InvalidValueError, "no dim 1"),
        ("2:S0/0", InvalidValueError, "at least 1"),
        ("2:P(mean)", InvalidValueError, "not a known reduction"),
        ("2x2:P,P(min)", InvalidValueError, "do not mix"),
        ("2x2:S0/2,S0/2", InvalidValueError, "fused"),
        ("99999x99999:S0,R", InvalidValueError, "limit is 65,536"),
        (((2,), ["S0"]), InvalidTypeError, "type str"),
        ((2, [Shard(0)]), InvalidTypeError, "mesh's shape must be"),
        (((2,), Shard(0)), InvalidTypeError, "expected text"),
        (7, InvalidTypeError, "got int"),
        (torch.empty(9), InvalidValueError, r"\(9,\), but the plan's is \(8,\)"),
        (TensorSlice((0,), (), (9,), (9,), ()), InvalidValueError, r"\(9,\), but"),
        ([], InvalidValueError, "cover 0 of the 8"),
        ([rows(0, 4), rows(5, 8)], InvalidValueError, "cover 7 of the 8"),
        ([rows(0, 5), rows(4, 7)], InvalidValueError, r"\[0:5\] and \[4:7\] overlap"),
        ([rows(0, 8), None], InvalidTypeError, "slice 1: expected a TensorSlice"),
    ],
)
def test_bad_sources(source, error, cause):
    with pytest.raises(error, match=f"^the source: .*{cause}"):
        plan((8,), source, None)


def test_errors_say_which_argument_is_wrong():
    with pytest.raises(InvalidValueError, match=r"^the target: "):
        plan((8,), None, "2:S1")
    with pytest.raises(InvalidValueError, match=r"^the shape must"):
        plan((-1,), None, None)
