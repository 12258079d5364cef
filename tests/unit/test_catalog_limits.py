"""The limit on the number of keys, which a running store would need gigabytes to reach."""

import pickle

import pytest
from msgspec import msgpack

import meshstore as ts
from meshstore_actors.catalog import catalog
from meshstore_core.messages.records import StoredBytes, Writer
from meshstore_core.messages.to_controller import Put, PutItem
from meshstore_core.schema import Entry, Kind, Schema


def test_a_store_full_of_keys_takes_overwrites_and_no_new_ones(monkeypatch):
    monkeypatch.setattr(catalog, "MAX_KEYS", 3)  # the real number takes gigabytes
    store, schema = catalog.Catalog(), Schema([Entry((), Kind.DICT, 0)], [])

    def put(*keys):
        items = [PutItem(key, schema.digest) for key in keys]
        request = Put(Writer("job", 0), items, definitions=[schema.encoded])
        return store.put_whole(request, [StoredBytes(0, ()) for _ in keys])

    put("a", "b", "c")
    with pytest.raises(ts.StoreFullError, match=r"'d'.*at most 3 keys.*Delete"):
        put("a", "d")
    assert put("a", "b") == [2, 2]
    store.delete(["c"], missing_ok=False)
    assert put("d") == [1]


def test_a_key_is_still_a_cache_after_the_controller_restarts():
    first, schema = catalog.Catalog(), Schema([Entry((), Kind.DICT, 0)], [])
    for name in ("cache", "kept"):
        put = Put(Writer("job", 0), [PutItem(name, schema.digest)], is_cache=name == "cache")
        put.definitions = [schema.encoded]
        first.put_whole(msgpack.decode(msgpack.encode(put), type=Put), [StoredBytes(0, ())])
    restarted = pickle.loads(pickle.dumps(first))
    restarted.make_room([])
    assert list(restarted.keys) == ["kept"]
