"""Refusals that the model's random traffic misses. Each keeps a wrong version from a reader."""

import pytest

import meshstore as ts
from meshstore_actors.catalog import numbering
from meshstore_actors.catalog.catalog import Catalog
from meshstore_core.errors import VolumeLostError
from meshstore_core.messages.records import (
    Endpoint,
    ExtentRef,
    MeshRanks,
    StoredBytes,
    VolumeInfo,
    Writer,
)
from meshstore_core.messages.to_controller import Put, PutItem
from meshstore_core.regions import Layout, Step, box_region
from meshstore_core.schema import Entry, Group, Schema

WHOLE = Layout((8,))
THIRDS = Layout((9,), (3,), (Step(0, 0),))
REPLICATED = Layout((8,), (2,), ())


def request(layout, rank=0):
    """One rank's put of a tensor. A plain one is complete by itself, and any other is a part."""
    is_on_mesh = bool(layout.mesh_shape)
    schema = Schema([Entry((), 0, 0)], [Group("float32", 4, layout, 0 if is_on_mesh else None, 1)])
    item = PutItem("key", schema.digest)
    if is_on_mesh:
        item.coordinates, item.meshes = ((rank,),), (MeshRanks(layout.mesh_shape, 0, (1,)),)
    meshes = None if layout is WHOLE else ((),)
    return Put(Writer("job", rank), [item], meshes, definitions=[schema.encoded])


def put_part(catalog, layout, rank):
    begun = catalog.begin(request(layout, rank), "session")
    catalog.commit(begun, [StoredBytes(0, ())])
    return begun.numbered.versions[0]


def test_a_number_that_means_two_versions_is_not_read():
    catalog = Catalog()
    catalog.put_whole(request(WHOLE), [StoredBytes(0, ())])
    pinned = catalog.find("key", 1)
    pinned.pins += 1
    catalog.delete(["key"], missing_ok=False)
    assert catalog.find("key", 1) is pinned
    catalog.put_whole(request(WHOLE), [StoredBytes(0, ())])
    with pytest.raises(ts.ConflictError, match="ambiguous"):
        catalog.find("key", 1)
    catalog.unpin(pinned)
    assert catalog.find("key", 1).generation != pinned.generation


def test_a_late_commit_of_an_extent_that_was_freed_as_an_orphan():
    catalog = Catalog()
    catalog.extent_table.join(VolumeInfo(1, 0, "", "", 0, Endpoint("", ""), 0))
    catalog.extent_table.fence(1, [7])
    with pytest.raises(VolumeLostError):
        catalog.put_whole(request(WHOLE), [StoredBytes(32, (ExtentRef(1, 7),))])
    assert not catalog.exists("key")
    assert catalog.put_whole(request(WHOLE), [StoredBytes(32, (ExtentRef(1, 8),))]) == [1]


def test_a_rank_whose_step_is_forgotten_does_not_join_a_later_one(monkeypatch):
    monkeypatch.setattr(numbering, "MAX_LAG", 2)
    catalog = Catalog()
    assert [put_part(catalog, REPLICATED, rank) for rank in (0, 0, 1, 0, 0)] == [1, 2, 1, 3, 4]
    with pytest.raises(ts.ConflictError, match="rank 1 is over 2 puts behind"):
        put_part(catalog, REPLICATED, 1)


def test_a_shard_of_a_known_layout_is_checked_against_a_part_of_another():
    """The four parts have 9 elements between them, and still lack 6:8."""
    catalog = Catalog()
    put_part(catalog, THIRDS, 0)
    put_part(catalog, Layout((9,), box=box_region([4], [2])), 3)
    put_part(catalog, Layout((9,), box=box_region([8], [1])), 4)
    with pytest.raises(ts.ConflictError, match="partly overlaps"):
        put_part(catalog, THIRDS, 1)
    assert not catalog.exists("key")


def test_making_room_spares_a_version_that_a_running_put_will_join():
    """Its job has no session for a moment, as while a client reconnects."""
    catalog = Catalog()
    put_part(catalog, THIRDS, 0)
    put_part(catalog, THIRDS, 1)
    last = catalog.begin(request(THIRDS, 2), "session")
    catalog.leave("job", "session")
    catalog.make_room([last])
    catalog.commit(last, [StoredBytes(0, ())])
    assert len(catalog.find("key", 1).parts) == 3


def test_a_part_whose_number_another_job_has_taken_is_no_late_replica():
    def put_as(job, layout, rank):
        put = request(layout, rank)
        put.writer, put.version = Writer(job, rank), 5
        catalog.commit(catalog.begin(put, job), [StoredBytes(0, ())])

    catalog = Catalog()
    put_as("slow", THIRDS, 0)
    put_as("quick", REPLICATED, 0)
    with pytest.raises(ts.ConflictError, match="version=5 is reused"):
        put_as("slow", THIRDS, 1)
