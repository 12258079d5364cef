"""A get that may not have done what its caller meant says so, and its advice is safe to follow."""

import pickle
import re

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.testing import assert_close

import meshstore as ts
from meshstore._tensors.get import get, snapshot
from meshstore._tensors.get.reads import ReadCollector
from support.oracle import as_rank, make_mesh, numbered, place

pytestmark = [pytest.mark.default_settings, pytest.mark.filterwarnings("error:key ")]
FP8 = torch.float8_e4m3fn


def distinct(*names):
    return {name: torch.full((2,), float(at)) for at, name in enumerate(names, 1)}


def blank(*names):
    return {name: torch.zeros(2) for name in names}


def values(state):
    return [each[0].item() for each in state.values()]


async def test_advice_names_the_function_that_takes_its_arguments(any_store, key):
    await ts.put(key, distinct("a", "b"), any_store)
    with pytest.raises(ts.MismatchError, match="Only get_state_dict takes strict=") as caught:
        await ts.get(key, blank("a"), store_name=any_store)
    assert caught.value.unexpected == ["b"]
    with pytest.raises(ts.MismatchError, match=r'pass strict="destination"\.$'):
        await ts.get_state_dict(key, blank("a"), store_name=any_store)


async def test_each_strictness_against_each_kind_of_leftover(any_store, key):
    await ts.put_state_dict(distinct("a", "b"), key, any_store)

    async def get(names, strict):
        return values(await ts.get_state_dict(key, blank(*names), strict, any_store))

    assert await get("a", "destination") == await get("a", False) == [1]
    assert await get("abc", False) == [1, 2, 0]
    with pytest.warns(ts.MismatchWarning) as caught:
        assert await get("ac", False) == [1, 0]
    [(warning, filename)] = [(each.message, each.filename) for each in caught]
    assert (warning.missing, warning.unexpected, filename) == (["c"], ["b"], __file__)
    for names, strict, missing, unexpected in [
        ("a", True, [], ["b"]),
        ("abc", True, ["c"], []),
        ("ac", "destination", ["c"], ["b"]),
    ]:
        with pytest.raises(ts.InvalidValueError) as raised:
            await get(names, strict)
        error = pickle.loads(pickle.dumps(raised.value))  # as from an actor
        assert (error.missing, error.unexpected) == (missing, unexpected)
        assert ("strict=False" in str(error)) == (not unexpected)


@pytest.mark.parametrize("mapping", [{"a": "q", "b": "typo"}, {"a": "q", "typo": "q"}])
async def test_a_typo_in_a_mapping_is_never_silent(any_store, key, mapping):
    await ts.put_state_dict(distinct("q"), key, any_store)
    with pytest.warns(UserWarning, match="typo"):
        await ts.get_state_dict(key, blank("a", "b"), False, any_store, mapping=mapping)


NORMS = [
    f"layer.{at}.{name}" for at in range(3) for name in ("norm.weight", "norm.bias", "fc.weight")
]


@pytest.mark.parametrize(
    "spell",
    [
        lambda name: "module." + name,
        lambda name: name.removeprefix("layer."),
        lambda name: name.replace("layer.", "model.blocks."),
        lambda name: name.replace("fc.", "fc.base_layer."),
        lambda name: name + ".value",
        lambda name: "bert." + name.replace("norm.weight", "norm.gamma").replace("bias", "beta"),
    ],
)
async def test_the_advised_mapping_loads_the_right_weights(any_store, key, spell):
    saved = distinct(*map(spell, NORMS))
    await ts.put_state_dict(dict(sorted(saved.items())), key, any_store)
    into = blank(*NORMS)
    with pytest.raises(ts.MismatchError, match="Most likely") as raised:
        await ts.get_state_dict(key, into, store_name=any_store)
    advised = eval(re.search(r"mapping=(lambda .*)", str(raised.value))[1])
    await ts.get_state_dict(key, into, store_name=any_store, mapping=advised)
    assert values(into) == values(saved)


@pytest.mark.parametrize(
    ("stored", "advice"),
    [
        (["fc.w1", "fc.w2"], "If those are the same"),
        (["layer.1.fc.weight", "layer.1.fc.bias"], "If those are the same"),
        (
            [f"{top}.layer.0.fc.{name}" for top in ("model", "ema") for name in ("weight", "bias")],
            "Choose",
        ),
    ],
)
async def test_where_there_is_a_choice_no_mapping_is_picked(any_store, key, stored, advice):
    await ts.put_state_dict(distinct(*stored), key, any_store)
    with pytest.raises(ts.MismatchError, match=advice) as raised:
        await ts.get_state_dict(key, blank("layer.0.fc.weight", "layer.0.fc.bias"), True, any_store)
    assert "Most likely" not in str(raised.value)


async def test_the_advised_mapping_leaves_plain_values_alone(any_store, key):
    saved, into = nn.Linear(2, 2), {"model": nn.Linear(2, 2), "step": 0}
    await ts.put_state_dict(
        {"weights": nn.Sequential(saved).state_dict(), "step": 5}, key, any_store
    )
    into["model"] = nn.Sequential(into["model"])
    with pytest.raises(ts.MismatchError, match="Most likely") as raised:
        await ts.get_state_dict(key, into, store_name=any_store)
    advised = eval(re.search(r"mapping=(lambda .*)", str(raised.value))[1])
    await ts.get_state_dict(key, into, store_name=any_store, mapping=advised)
    assert into["step"] == 5 and torch.equal(into["model"][0].weight, saved.weight)


async def test_a_cast_to_or_from_fp8_that_would_lose_its_scale_is_refused(any_store, key):
    quantized = {"fc.weight": torch.ones(2).to(FP8), "fc.weight_scale": torch.full((2,), 3.0)}
    await ts.put_state_dict(quantized | {"wide": torch.full((2,), 1e3).bfloat16()}, key, any_store)
    with pytest.raises(ts.InvalidTypeError, match=r"'wide'.*no scale"):
        await ts.get(key, torch.zeros(2, dtype=FP8), entry="wide", store_name=any_store)
    into = blank("wide", "fc.weight")
    with pytest.raises(ts.InvalidTypeError, match=r"scale 'fc\.weight_scale'.*does not apply"):
        await ts.get_state_dict(key, into, False, any_store)
    assert values(into) == [0, 0]
    into |= blank("fc.weight_scale")
    assert values(await ts.get_state_dict(key, into, True, any_store)) == [1e3, 1, 3]


async def test_a_cast_that_would_overflow_is_refused_before_anything_is_written(any_store, key):
    saved = {"a": torch.ones(2), "b": torch.tensor([-torch.inf, 65_000])}
    await ts.put_state_dict(saved, key, any_store)
    into = {name: torch.zeros(2).half() for name in saved}
    await ts.get_state_dict(key, into, store_name=any_store)
    expected = {name: each.half() for name, each in saved.items()}
    assert_close(into, expected)
    await ts.put_state_dict({"a": torch.zeros(2), "b": saved["b"] * 2}, key, any_store)
    with pytest.raises(ts.InvalidValueError, match=r"'b' has values that are too large") as raised:
        await ts.get_state_dict(key, into, store_name=any_store)
    assert_close(into, expected)
    assert "undefined" not in str(raised.value)


async def test_untied_weights_into_a_tied_model_are_refused(any_store, key):
    saved, ours = (nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, False)) for _ in range(2))
    ours[1].weight = ours[0].weight
    before = ours[0].weight.clone()
    await ts.put_state_dict(saved.state_dict(), key, any_store)
    with pytest.raises(ts.InvalidValueError, match=r"\['0.weight', '1.weight'\] share memory"):
        await ts.get_state_dict(key, ours, store_name=any_store)
    assert torch.equal(ours[0].weight, before)
    copies = {name: saved[0].weight.clone() for name in ours.state_dict()}  # as DCP saves a tie
    await ts.put_state_dict(copies, key, any_store)
    await ts.get_state_dict(key, ours, store_name=any_store)
    assert torch.equal(ours[0].weight, saved[0].weight)


async def test_overlapping_views_are_filled_only_if_their_stored_values_agree(any_store, key):
    size = 1 << 20  # enough for the copy to take several threads
    await ts.put_state_dict(
        {"a": torch.ones(2 * size), "b": torch.full((2 * size,), 2.0)}, key, any_store
    )
    buffer = torch.zeros(3 * size)
    views = {"b": buffer[size:], "a": buffer[: 2 * size]}
    with pytest.raises(ts.InvalidValueError, match=r"\['a', 'b'\] share memory"):
        await ts.get_state_dict(key, views, True, any_store)
    assert not buffer.any()
    columns = torch.zeros(2 * size, 2)
    await ts.get_state_dict(key, {"a": columns[:, 0], "b": columns[:, 1]}, store_name=any_store)
    assert columns.mean(0).tolist() == [1, 2]
    whole = numbered((3 * size,))
    await ts.put_state_dict({"b": whole[size:], "a": whole[: 2 * size]}, key, any_store)
    await ts.get_state_dict(key, views, True, any_store)
    assert torch.equal(buffer, whole)


async def test_a_vocabulary_is_padded_with_zeros(any_store, key):
    await ts.put_state_dict({"w": numbered((10, 3)) + 1}, key, any_store)
    expected = torch.cat([numbered((10, 3)) + 1, torch.zeros(2, 3)])
    for rank in range(4):
        with as_rank(rank, 4):
            into = {"w": place(torch.full((12, 3), -1.0), (4,), [Shard(0)])}
            await ts.get_state_dict(
                key, into, store_name=any_store, mapping={"w": ts.Pad("w", 0, 12)}
            )
        assert_close(into["w"].to_local(), expected.chunk(4)[rank])
    with pytest.raises(ts.InvalidValueError, match="cannot pad"):
        await ts.get_state_dict(key, blank("w"), True, any_store, mapping={"w": ts.Pad("w", 0, 9)})


async def test_placeholders_that_are_one_object_get_their_own_values(any_store, key):
    saved = {"a": {"n": 1}, "b": {"n": 2, "w": torch.ones(1)}}
    await ts.put_state_dict(saved, key, any_store)
    assert await ts.get_state_dict(key, dict.fromkeys("ab", {}), store_name=any_store) == saved  # noqa: RUF024


@pytest.mark.parametrize(
    "change",
    [
        lambda state: None,
        lambda state: state["a"].t_(),
        lambda state: state.update(a=state["b"], b=state["a"]),
        lambda state: state.update(a=state["a"].view(torch.int32)),
        lambda state: state.update(a=state["a"]._neg_view()),
        lambda state: state.update(c=state.pop("b")),
        lambda state: state["a"].untyped_storage().resize_(0),
        lambda state: setattr(state["a"], "data", torch.zeros(4, 4, dtype=torch.bfloat16)),
        lambda state: setattr(state["d"]._spec, "placements", (Partial(),)),
        lambda state: state.update(
            d=DTensor.from_local(state["d"].to_local(), make_mesh((2,), [1, 0]), [Shard(0)])
        ),
    ],
)
async def test_a_repeated_get_notices_any_change_of_its_destination(
    any_store, key, change, monkeypatch
):
    async def outcome():
        try:
            await ts.get_state_dict(key, state, store_name=any_store)
        except ts.StoreError as error:
            return str(error)
        return [getattr(each, "_local_tensor", each).tolist() for each in state.values()]

    async def step(number):
        saved = {name: numbered((4, 4)) + number + 20 * at for at, name in enumerate("abd")}
        await ts.put_state_dict(saved, key, any_store)
        return await outcome()

    with as_rank(0, 2):
        state = {"a": torch.zeros(4, 4), "b": torch.zeros(4, 4)}
        state["d"] = place(torch.zeros(4, 4), (2,), [Shard(0)])
        await step(1)
        with monkeypatch.context() as patch:
            patch.setattr(ReadCollector, "into", None)  # so the second get must be a repeat
            assert (await step(2))[1] == (numbered((4, 4)) + 22).tolist()
        change(state)
        found = await step(3)
        monkeypatch.setattr(get, "recall", lambda now: None)
        assert found == await outcome()


async def test_a_warning_is_repeated_with_its_get(any_store, key):
    await ts.put_state_dict(distinct("a", "b"), key, any_store)
    into = blank("a", "c")
    for _ in range(2):
        with pytest.warns(ts.MismatchWarning):
            await ts.get_state_dict(key, into, False, any_store)


async def test_a_subtree_is_found_without_a_look_at_the_other_entries(any_store, key):
    class Counted(dict):
        scans = 0

        def __iter__(self):
            Counted.scans += 1
            return super().__iter__()

    saved = {at: {"w": torch.full((1,), at)} for at in range(50)}
    await ts.put_state_dict(saved, key, any_store)
    async with snapshot.Snapshot(any_store, [key], None) as opened:
        [[held]] = opened.candidates
        held.contents.entries = Counted(held.contents.entries)
    assert await ts.get_state_dict(key, dict.fromkeys(saved), store_name=any_store) == saved
    assert 0 < Counted.scans < 5  # none would mean that the get did not use the counted entries


async def test_ragged_values_do_not_grow_the_caches_past_their_bytes(any_store, key, monkeypatch):
    caches = snapshot._contents, snapshot._plans
    for cache in caches:
        monkeypatch.setattr(cache, "_limit", 200_000)
    for step in range(30):
        ragged = [torch.full((1 + step + 30 * at,), step) for at in range(20)]
        await ts.put(key, ragged, any_store)
        assert_close(await ts.get(key, store_name=any_store), ragged)
    assert all(50_000 < cache.nbytes <= 200_000 for cache in caches)
