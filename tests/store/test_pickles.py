"""What a store holds or says runs no code in a client, unless the client allows pickles."""

import argparse
import base64
import collections
import datetime
import os
import pickle
import random

import numpy as np
import pytest
import torch
from msgspec import msgpack
from msgspec.structs import replace

import meshstore as ts
from meshstore._tensors.put import describe
from meshstore._tensors.values import objects
from meshstore_core import addresses
from meshstore_core.messages.records import OwnChoices
from support.stores import transports


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
async def wary(any_store, key):
    """Another name for the store, under which this process allows no pickles."""
    await ts.connect(await ts.address(store_name=any_store), store_name=key)
    yield key
    await ts.shutdown(key)


async def test_plain_state_needs_no_pickle(wary, key):
    shared = [1, 2]
    value = {
        "python": random.getstate(),
        "args": argparse.Namespace(first=shared, second=shared, dtype=torch.bfloat16),
        "window": collections.deque([np.float32(0.5), 2**80, 1j], maxlen=3),
        (1, 2): collections.Counter("aab"),
    }
    await ts.put(key, value, wary)
    read = await ts.get(key, store_name=wary)
    assert read == value and read["args"].first is read["args"].second
    await ts.put(key, np.arange(6.0).reshape(2, 3).T, wary)
    assert (await ts.get(key, store_name=wary)).tolist() == [[0, 3], [1, 4], [2, 5]]


async def test_an_object_is_refused_before_a_tensor_changes(any_store, wary, key, tmp_path):
    await ts.put_state_dict({"w": torch.ones(2), "trap": MakesFolder(tmp_path / "ran")}, key, wary)
    into = {"w": torch.zeros(2), "trap": None}
    with pytest.raises(ts.InvalidTypeError, match=r"MakesFolder.*allow_pickle=True"):
        await ts.get_state_dict(key, into, store_name=wary)
    await ts.save(key, tmp_path / "saved", store_name=wary, allow_pickle=True)
    assert not (tmp_path / "ran").exists() and not into["w"].any()
    await ts.get_state_dict(key, into, store_name=any_store)  # which allows pickles
    assert (tmp_path / "ran").exists()


async def test_a_pickle_that_claims_to_be_plain_runs_nothing(wary, key, tmp_path, monkeypatch):
    monkeypatch.setattr(describe, "dumps", lambda value, _: pickle.dumps(value))
    await ts.put(key, MakesFolder(tmp_path / "ran"), wary)
    with pytest.raises(ts.InvalidTypeError, match="mkdir is not plain data"):
        await ts.get(key, store_name=wary)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_cannot_change_the_reader():
    sets_defaults = b"cmodule\n_from_form\n(N}V__defaults__\n(I1\ntstb."
    objects.loads(sets_defaults, "it", allow_pickle=False)
    assert objects._from_form.__defaults__ is None


async def test_an_address_can_neither_allow_pickles_nor_bring_a_strategy(any_store, key, tmp_path):
    address = addresses.parse(await ts.address(store_name=any_store))
    own = OwnChoices(True, pickle.dumps(MakesFolder(tmp_path / "ran")))
    forged = base64.urlsafe_b64encode(msgpack.encode(replace(address, own=own)))
    await ts.connect(addresses.SCHEME + forged.decode(), store_name=key)
    await ts.put(key, datetime.date.min, key)
    with pytest.raises(ts.InvalidTypeError, match="allow_pickle"):
        await ts.get(key, store_name=key)
    with pytest.raises(ts.InvalidValueError, match="without allow_pickle"):
        await ts.connect(addresses.to_text(address), store_name=key, allow_pickle=True)
    await ts.shutdown(key)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("allow_pickle", "used"), [(False, "Stream"), (True, "MonarchRPC")])
async def test_a_store_cannot_make_another_job_use_monarch(
    shared_stores, key, monkeypatch, allow_pickle, used
):
    fallen_back = set()  # the shared store's other clients must not follow
    for module in ("choice", "opening"):
        monkeypatch.setattr(f"meshstore._tensors.transports.{module}.without_rdma", fallen_back)
    address = await ts.address(store_name=shared_stores("MonarchRPC"))
    await ts.connect(address, store_name=key, allow_pickle=allow_pickle)
    await ts.put(key, torch.ones(2), key)
    assert (await ts.get(key, store_name=key)).tolist() == [1, 1]
    assert (await transports(key))[0] == used
    await ts.delete(key, store_name=key)
    await ts.shutdown(key)
