"""Bad input gets a typed error that names the key and the fix, and changes nothing."""

import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard

import meshstore as ts
from support.oracle import as_rank, make_mesh, place

pytestmark = [
    pytest.mark.default_settings,
    pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse|quantize).*"),
]


class UnknownPlacement(Partial):
    pass


def cycle():
    value = [torch.ones(1)]
    value.append(value)
    return value


def on_mesh(local, placement, **options):
    return DTensor.from_local(local, make_mesh((2,)), [placement], **options)


def box(offset=0, size=4):
    return ts.TensorSlice((offset,), None, (4,), (size,), None)


@pytest.fixture
async def refused(any_store, key):
    """Expects an error from a call on `key`, which holds four ones before and after."""

    async def state():
        return (
            await ts.keys(store_name=any_store),
            await ts.stat(key, store_name=any_store),
            (await ts.get(key, store_name=any_store)).tolist(),
        )

    @asynccontextmanager
    async def expect(error, fix, named=key):
        before = await state()
        with pytest.raises(error, match=fix) as raised:
            yield
        assert isinstance(raised.value, ts.StoreError)
        assert named in str(raised.value)
        assert await state() == before

    await ts.put(key, torch.ones(4), any_store)
    return expect


BAD_VALUES = {
    "sparse": (lambda: torch.ones(4).to_sparse(), TypeError, "to_dense"),
    "csr": (lambda: torch.ones(2, 2).to_sparse_csr(), TypeError, "to_dense"),
    "sparse entry": (lambda: {"w": torch.ones(4).to_sparse()}, TypeError, "'w'.*to_dense"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2)]), TypeError, "unbind"),
    "lazy": (nn.UninitializedParameter, TypeError, "lazy module"),
    "unpicklable": (threading.Lock, TypeError, "pickled"),
    "cycle": (cycle, ValueError, "cycle"),
    "unknown placement": (
        lambda: on_mesh(torch.ones(4), UnknownPlacement()),
        TypeError,
        "UnknownPlacement.*redistribute",
    ),
    "unknown op": (lambda: on_mesh(torch.ones(4), Partial("mean")), ValueError, "avg"),
    "irreducible": (lambda: on_mesh(torch.ones(4), Partial("band")), TypeError, "cast"),
    "average of bools": (
        lambda: on_mesh(torch.ones(4, dtype=torch.bool), Partial("avg")),
        TypeError,
        "cast",
    ),
    "wrong local shape": (
        lambda: on_mesh(torch.ones(3), Shard(0), shape=(4,), stride=(1,)),
        ValueError,
        "TensorSlice",
    ),
    "DTensor in an object": (
        lambda: SimpleNamespace(w=on_mesh(torch.ones(2), Shard(0))),
        TypeError,
        "DTensor",
    ),
}


@pytest.mark.parametrize("name", BAD_VALUES)
async def test_bad_values(any_store, key, refused, name):
    make, error, fix = BAD_VALUES[name]
    with as_rank(0, 2):
        async with refused(error, fix):
            await ts.put(key, make(), any_store)
        async with refused(error, fix):
            await ts.put_batch({"good": torch.ones(1), key: make()}, any_store)


async def test_a_part_with_one_bad_entry_counts_as_failed(any_store, key):
    with as_rank(0, 2):
        shard = on_mesh(torch.ones(2), Shard(0))
        with pytest.raises(TypeError):
            await ts.put(key, {"w": shard, "lock": threading.Lock()}, any_store)
        with pytest.raises(ts.ConflictError, match="failed"):
            await ts.put(key, {"w": shard}, any_store)


@pytest.mark.parametrize(
    ("options", "error", "fix"),
    [
        ({"version": -1}, ValueError, "version must be from 0"),
        ({"version": 2**70}, ValueError, "version must be"),
        ({"version": "3"}, TypeError, "version must be an int"),
        ({"version": True}, TypeError, "version must be an int"),
        ({"keep": 0}, ValueError, "keep must be from 1"),
        ({"keep": None}, TypeError, "keep must be an int"),
        ({"writers": 0}, ValueError, "writers must be from 1"),
        ({"writers": 2}, ValueError, "Pass version="),
        ({"tensor_slice_spec": box()}, ValueError, "Pass version="),
        ({"tensor_slice_spec": (0, 4)}, TypeError, "TensorSlice"),
        ({"tensor_slice_spec": box(size=2), "version": 9}, ValueError, "local_shape"),
        ({"tensor_slice_spec": box(offset=1), "version": 9}, ValueError, "1:5"),
    ],
)
async def test_bad_put_options(any_store, key, refused, options, error, fix):
    async with refused(error, fix):
        await ts.put(key, torch.zeros(4), any_store, **options)


@pytest.mark.parametrize(
    ("options", "error", "fix"),
    [
        ({"version": -1}, ValueError, "version must be from 0"),
        ({"version": 1.0}, TypeError, "version must be an int"),
        ({"version": 2}, KeyError, r"it has \[1\]"),
        ({"entry": "w"}, KeyError, "no entry 'w'"),
        ({"entry": 1.5}, TypeError, "dotted name"),
        ({"inplace_tensor": "store"}, TypeError, "store_name"),
        ({"inplace_tensor": [0] * 4}, TypeError, "must be a tensor"),
        ({"inplace_tensor": torch.zeros(1).expand(4)}, ValueError, "clone"),
        ({"inplace_tensor": torch.zeros(4).to_sparse()}, TypeError, "to_dense"),
        ({"inplace_tensor": {"w": torch.zeros(4)}}, ValueError, "does not match"),
        ({"tensor_slice_spec": slice(0, 2)}, TypeError, "TensorSlice"),
        ({"inplace_tensor": torch.zeros(3), "tensor_slice_spec": box()}, ValueError, "local_shape"),
    ],
)
async def test_bad_get_options(any_store, key, refused, options, error, fix):
    async with refused(error, fix):
        await ts.get(key, store_name=any_store, **options)


async def test_a_dtensor_destination_must_match_the_global_shape(any_store, key, refused):
    with as_rank(0, 2):
        into = place(torch.zeros(8), (2,), [Shard(0)])
        async with refused(ValueError, r"\(4,\).*\(8,\)"):
            await ts.get(key, into, store_name=any_store)
        async with refused(ValueError, "drop tensor_slice_spec"):
            await ts.get(key, into, box(), any_store)
        assert not into.to_local().any()


async def test_one_bad_key_leaves_every_destination_of_a_batch_untouched(any_store, key, refused):
    await ts.put_batch({"object": "text", "ints": torch.ones(4, dtype=torch.int32)}, any_store)
    for other, error, fix in [
        ("absent", KeyError, "not in the store"),
        ("object", TypeError, "holds an object"),
        ("ints", TypeError, "floating"),
    ]:
        into = torch.zeros(4)
        async with refused(error, fix, named=other):
            await ts.get_batch({key: into, other: torch.zeros(4)}, any_store)
        assert not into.any()


CALLS = {
    "put": lambda key, store: ts.put(key, 1, store),
    "put_batch": lambda key, store: ts.put_batch({key: 1}, store),
    "get": lambda key, store: ts.get(key, store_name=store),
    "get_batch": lambda key, store: ts.get_batch([key], store),
    "exists": lambda key, store: ts.exists(key, store),
    "stat": lambda key, store: ts.stat(key, store_name=store),
    "delete": lambda key, store: ts.delete(key, store_name=store),
    "delete_batch": lambda key, store: ts.delete_batch([key], store_name=store),
}


@pytest.mark.parametrize("call", CALLS)
async def test_bad_keys(any_store, refused, call):
    for bad, error, fix, named in [
        (7, TypeError, "must be a string", "7"),
        (b"k", TypeError, "must be a string", "b'k'"),
        (None, TypeError, "must be a string", "None"),
        ("\ud800", ValueError, "Unicode", "ud800"),
        ("k" * 5000, ValueError, "limit", "kkkk"),
    ]:
        async with refused(error, fix, named):
            await CALLS[call](bad, any_store)


@pytest.mark.parametrize("call", CALLS)
async def test_a_mistyped_store_name_lists_the_running_stores(any_store, key, refused, call):
    async with refused(ts.UnavailableError, f"'no key store'.*{any_store}"):
        await CALLS[call](key, "no key store")
    async with refused(TypeError, "store_name must be a string"):
        await CALLS[call](key, None)


async def test_a_string_is_no_list_of_keys(any_store, key, refused):
    for call in (ts.get_batch, ts.delete_batch, ts.put_batch):
        async with refused(TypeError, "list of keys|dict of key"):
            await call(key, store_name=any_store)


async def test_a_missing_key_below_another_is_named_itself(any_store, key, refused):
    for version in (None, 5):
        async with refused(KeyError, "no entry|no version", named=f"{key}/child"):
            await ts.get(f"{key}/child", store_name=any_store, version=version)


@pytest.mark.parametrize(
    "options",
    [{"writers": 2**40}, {"tensor_slice_spec": ts.TensorSlice((0,), (5,), (8,), (4,), (2**40,))}],
)
async def test_a_mistyped_count_of_ranks_does_not_stall_the_store(any_store, key, options):
    await ts.put(key, torch.ones(4), any_store, version=1, **options)
    with pytest.raises(KeyError, match="partially committed"):
        await ts.get(key, store_name=any_store)
