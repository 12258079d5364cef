"""What a checkpoint keeps without pickle, and the fixture that fixes format 1."""

import asyncio
import collections
import json
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

import meshstore as ts
from meshstore._tensors.checkpoint_files.plain_values import to_json
from support.checkpoints import (
    FORMAT_1,
    MIB,
    assert_identical,
    by_safetensors,
    capped_memory,
    convert,
    doubled,
    format_1_state,
    loaded,
    raw,
    round_trip,
    with_checksum,
)
from support.oracle import numbered

__all__ = ["loaded"]  # a fixture


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    schedulers = torch.optim.lr_scheduler
    steps, plateau = schedulers.MultiStepLR(optimizer, [3]), schedulers.ReduceLROnPlateau(optimizer)
    model(numbered((4, 3))).sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "optim": optimizer.state_dict(),
        "schedulers": [steps.state_dict(), plateau.state_dict()],
        "rng": (random.getstate(), np.random.get_state(), torch.get_rng_state()),
        "generator": np.random.default_rng(1).bit_generator.state,
        "numbers": [float("inf"), float("-inf"), float("nan"), -0.0, 1e-320, -(2**80), 1j, True],
        "numpy": [np.float32(0.1), np.int64(3), np.str_(""), np.zeros((0, 2)), np.eye(2, 3).T],
        "others": [b"\0\xff", b"", "\udc80é", {1, 2}, torch.Size([2]), torch.bfloat16, None, ()],
        "keys": {1: "int", "1": "str", (1, 2): torch.ones(2), None: {"pickle": "no pickle"}},
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1), "empty": {}},
        "__metadata__": torch.tensor([1 + 2j], dtype=torch.complex128),
    }


async def test_training_state_needs_no_pickle(any_store, key, tmp_path):
    state = training_state()
    back = await round_trip(state, key, any_store, tmp_path)
    assert_identical(back, state)
    assert back["model"]._metadata == state["model"]._metadata
    json.loads((tmp_path / "meshstore.json").read_text(), parse_constant=pytest.fail)


async def test_training_state_comes_from_torch_save_too(any_store, key, tmp_path):
    state = training_state()
    torch.save(state, tmp_path / "state.pt")
    with torch.serialization.safe_globals([np.ndarray, np.dtype, bytes]):
        allowed = set(torch.serialization.get_safe_globals())
        await ts.load(tmp_path / "state.pt", key, store_name=any_store)
        assert set(torch.serialization.get_safe_globals()) == allowed
    assert_identical(await ts.get_state_dict(key, store_name=any_store), state)


async def test_every_dtype_keeps_its_bits(any_store, key, tmp_path):
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    bits = torch.arange(96, dtype=torch.uint8).reshape(2, 48)
    state = {
        str(dtype): (bits % 2 if dtype is torch.bool else bits.clone()).view(dtype)
        for dtype in sorted(dtypes, key=str)
        if "qint" not in str(dtype) and "quint" not in str(dtype)
    }
    assert_identical(await round_trip(state, key, any_store, tmp_path), state)
    assert {n: raw(t) for n, t in by_safetensors(tmp_path).items()} == {
        name: raw(tensor) for name, tensor in state.items()
    }


@pytest.mark.parametrize(
    "value",
    [
        torch.tensor(2.5),
        torch.zeros(0, 3),
        {},
        None,
        {"step": 3},
        [torch.ones(2), (torch.ones(1), 4)],
        {"full": torch.ones(3), "empty": torch.ones(2, 0), "": torch.ones(0)},
        {"empty": torch.ones(0), "one row": numbered((1, MIB)), "step": 1},
        {str(at): torch.tensor([at]) for at in range(2500)},
    ],
)
async def test_odd_values(any_store, key, tmp_path, value):
    assert_identical(await round_trip(value, key, any_store, tmp_path), value)


async def test_pickle_is_refused_by_name_on_both_sides(any_store, key, tmp_path):
    state, target = {"w": torch.ones(2), "data": {"share": [Fraction(1, 3)]}}, tmp_path / "saved"
    with pytest.raises(ts.CheckpointError, match=r"'data\.share'.*Fraction.*allow_pickle"):
        await round_trip(state, key, any_store, target)
    assert not list(tmp_path.iterdir())
    assert_identical(await round_trip(state, key, any_store, target, allow_pickle=True), state)
    with pytest.raises(ts.CheckpointError, match=r"'data\.share'.*allow_pickle"):
        await ts.load(target, "refused", store_name=any_store)
    assert not await ts.exists("refused", any_store)


async def test_format_1_stays_readable(any_store, key):
    await ts.load(FORMAT_1, key, store_name=any_store)
    assert_identical(await ts.get_state_dict(key, store_name=any_store), format_1_state())


async def test_format_1_is_what_a_save_writes(any_store, key, tmp_path):
    def files(folder):
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    await ts.put_state_dict(format_1_state(), key, any_store, version=7)
    await ts.save(key, tmp_path / "saved", store_name=any_store)
    # Byte for byte, but for the one member that is new, and which the first release skips.
    fields = json.loads((FORMAT_1 / "meshstore.json").read_text())
    del fields["checksum"]
    manifest = with_checksum(fields | {"version": 7}).encode() + b"\n"
    assert files(tmp_path / "saved") == files(FORMAT_1) | {"meshstore.json": manifest}
    await asyncio.to_thread(convert, FORMAT_1, tmp_path / "converted")
    assert files(tmp_path / "converted") == files(FORMAT_1)


async def test_a_save_does_not_expand_a_value_that_repeats_itself(any_store, key, tmp_path):
    with capped_memory(), pytest.raises(ts.CheckpointError, match=r"repeats.*allow_pickle"):
        to_json(doubled(lambda x: [x, x]), "it", False)
    state = {"x": doubled(lambda x: collections.deque([x, x]))}
    found = (await round_trip(state, key, any_store, tmp_path, allow_pickle=True))["x"]
    assert found[0] is found[1]


async def test_what_real_checkpoints_repeat_still_loads(loaded, tmp_path):
    state = {"mask": torch.arange(2048.0).expand(2048, 2048), "rows": [[0] * 100] * 100}
    torch.save(state, tmp_path / "small.pt")
    assert_identical(await loaded(tmp_path / "small.pt"), state | {"mask": state["mask"].clone()})
