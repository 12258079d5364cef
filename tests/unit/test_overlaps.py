"""The index that checks a part against the others of its version, and what a step costs."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshstore_actors.catalog.catalog import Catalog
from meshstore_actors.catalog.coverage import OverlapIndex
from meshstore_core.messages.records import StoredBytes, Writer
from meshstore_core.messages.to_controller import Put, PutItem
from meshstore_core.regions import Layout, box_region
from meshstore_core.schema import Entry, Group, Schema, Tile
from support.oracle import indices, seeded

cuts = st.lists(st.integers(0, 12), min_size=2, max_size=4, unique=True).map(sorted)
runs = cuts.map(lambda at: tuple(zip(at[::2], at[1::2], strict=False)))


def tiles_of(ndim):
    pairs = st.tuples(st.tuples(*[runs] * ndim), st.integers(0, 1))
    return st.lists(pairs.map(lambda pair: Tile(*pair, 0, 0, 0, b"")), min_size=2, max_size=12)


def share_an_element(first, second):
    dims = zip(indices(first.region), indices(second.region), strict=True)
    return first.term == second.term and all(set(ours) & set(theirs) for ours, theirs in dims)


@seeded(100)
@given(st.integers(0, 3).flatmap(tiles_of))
def test_the_index_finds_an_overlap_exactly_where_elements_are_shared(tiles):
    index = OverlapIndex(len(tiles[0].region), [])
    for count, tile in enumerate(tiles):
        met = [other.region for other in tiles[:count] if share_an_element(tile, other)]
        assert index.find(tile) in (met or [None])
        index.add(tile)


def rows(side):
    return [((at, 0), (1, side * side)) for at in range(side * side)]


def grid(side):
    starts = range(0, side * side, side)
    return [((row, column), (side, side)) for row in starts for column in starts]


def ragged(side):
    """Each band of rows has its columns cut in other places."""
    boxes = []
    for band in range(side):
        at = [0, *range(side - band, side * (side - 1) + 1 - band, side), side * side]
        boxes += [((band * side, at[n]), (side, at[n + 1] - at[n])) for n in range(side)]
    return boxes


def calls_in_a_step(boxes, size):
    """Each box is put twice, the second time late and with a schema that no other part has."""
    catalog, calls = Catalog(), []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        for rank, box in enumerate(boxes * 2):
            layout = Layout((size, size), (1 + rank // len(boxes),), box=box_region(*box))
            schema = Schema([Entry((), 0, 0)], [Group("uint8", 1, layout, None, 1)])
            put = Put(Writer("job", rank), [PutItem("key", schema.digest)], ((),), 1)
            put.definitions = [schema.encoded]
            catalog.commit(catalog.begin(put, "session"), [StoredBytes(0, ())])
    finally:
        sys.setprofile(None)
    assert len(catalog.find("key", 1).parts) == len(boxes)
    return len(calls)


@pytest.mark.parametrize("boxes", [rows, grid, ragged])
def test_a_step_of_slices_takes_work_in_proportion_to_its_writers(boxes):
    few, many = (calls_in_a_step(boxes(side), side * side) for side in (8, 16))
    assert many < 4.2 * few
