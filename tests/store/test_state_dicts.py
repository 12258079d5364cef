"""A state dict is one value: its structure, its casts, its destinations and its cost per step."""

import asyncio
from collections import OrderedDict

import pytest
import torch
from msgspec import msgpack
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import meshstore as ts
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore_core.net.link import Link
from meshstore_core.planner import reads
from support.oracle import as_rank, numbered, place
from support.processes import memory_kib
from support.ranks import own_rank

pytestmark = pytest.mark.default_settings


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 7), nn.LayerNorm(7), nn.Linear(7, 2))


def train(model, optimizer):
    optimizer.zero_grad()
    model(numbered((3, 4))).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("in_place", [False, True])
async def test_training_continues_identically(any_store, key, in_place):
    model, resumed = network(0), network(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, betas=(0.8, 0.9))
    other = torch.optim.AdamW(resumed.parameters(), lr=5.0)
    train(model, optimizer), train(model, optimizer), train(resumed, other)
    state = {"model": model.state_dict(), "optim": optimizer.state_dict()}
    await ts.put_state_dict(state, key, any_store)

    destination = {"model": resumed.state_dict(), "optim": other.state_dict()}
    got = await ts.get_state_dict(key, destination if in_place else None, store_name=any_store)
    assert (got is destination) == in_place
    assert list(got["optim"]["state"]) == [0, 1, 2, 3, 4, 5]
    assert got["optim"]["param_groups"] == state["optim"]["param_groups"]
    resumed.load_state_dict(got["model"])
    other.load_state_dict(got["optim"])
    train(model, optimizer), train(resumed, other)
    assert_same(resumed.state_dict(), model.state_dict())


async def test_the_structure_is_kept(store, key):
    x, y, module = numbered((2,)), numbered((3,)), network(0).state_dict()
    for rank in range(2):
        with as_rank(rank, 2):
            pair = (place(numbered((5, 2)), (2,), [Shard(0)]), None)
            state = {"a.b": x, "a": {"b": y}, "pair": pair, "module": module}
            state |= {"empty": {}, "none": None, "tuple": (), "list": [{}, []], 3: 1, "3": 2}
            await ts.put_state_dict(state, key, store)
    got = await ts.get_state_dict(key, store_name=store)
    assert list(got) == list(state)
    assert type(got["pair"]) is tuple and type(got["module"]) is OrderedDict
    assert got["module"]._metadata == module._metadata
    assert_same(got, state | {"pair": (numbered((5, 2)), None)})
    assert [got[name] for name in ("empty", "tuple", "list")] == [{}, (), [{}, []]]


async def test_an_empty_state_dict_is_a_value(any_store, key):
    await ts.put_state_dict({}, key, any_store)
    assert await ts.get_state_dict(key, store_name=any_store) == {}


async def test_a_get_in_place_updates_scalars(any_store, key):
    await ts.put_state_dict({"lr": 0.1, "pair": (torch.ones(2), 7), "tag": "b"}, key, any_store)
    tensor = torch.zeros(2)
    state = {"lr": 9.0, "pair": (tensor, 0), "tag": None}
    await ts.get_state_dict(key, state, store_name=any_store)
    assert state == {"lr": 0.1, "pair": (tensor, 7), "tag": "b"}
    assert tensor.tolist() == [1, 1]


async def test_pipeline_stages_make_one_version(ranks, any_store, key):
    async def put_stage(step):
        state = {f"l{own_rank()}.w": torch.full((2,), step + own_rank())}
        return await ts.put_state_dict(state, key, any_store, writers=2)

    assert await ranks.one(0, put_stage, 10) == 1
    assert not await ts.exists(key, any_store)
    with pytest.raises(RuntimeError, match="partially committed"):
        await ts.get_state_dict(key, store_name=any_store)
    assert await ranks.one(1, put_stage, 10) == 1
    assert await ranks.one(1, put_stage, 20) == 2
    got = await ts.get_state_dict(key, store_name=any_store)
    assert_same(got, {"l0.w": torch.full((2,), 10), "l1.w": torch.full((2,), 11)})


async def test_a_state_dict_is_one_key(any_store, key):
    await ts.put_state_dict({"w": torch.ones(2), "more": {"lr": 1}}, key, any_store)
    assert await ts.keys(store_name=any_store) == [key]
    stat = await ts.stat(key, store_name=any_store)
    assert (stat.kind, list(stat.entries)) == ("state dict", ["w", "more.lr"])
    await ts.delete(key, store_name=any_store)
    assert not await ts.exists(key, any_store)
    with pytest.raises(KeyError, match=key) as raised:
        await ts.get_state_dict(key, store_name=any_store)
    assert isinstance(raised.value, RuntimeError)


async def test_one_entry_is_read_alone(any_store, key):
    x, y = numbered((2,)), numbered((3,))
    state = {"a.b": x, "a": {"b": y, "c": x + 1}, "state": {0: {"step": 4}}}
    await ts.put_state_dict(state, key, any_store)
    get = ts.client(any_store).get
    assert_same(await get(key, entry=("a.b",)), x)
    assert_same(await get(key, torch.zeros(3), entry=("a", "b")), y)
    assert_same(await get(key, entry="a"), state["a"])
    assert_same(await get(f"{key}/a.c"), x + 1)
    assert await get(key, entry="state.0.step") == await get(f"{key}/state.0.step") == 4
    with pytest.raises(ValueError, match="ambiguous"):
        await get(f"{key}/a.b")
    with pytest.raises(KeyError, match="no entry 'z'"):
        await get(key, entry="z")
    await ts.put(f"{key}/a.c", "a real key", any_store)
    assert await get(f"{key}/a.c") == "a real key"


async def test_a_strict_mismatch_lists_names_and_writes_nothing(any_store, key):
    await ts.put_state_dict({"w": torch.ones(2), "lr": 1, "old": torch.ones(2)}, key, any_store)
    state = {"w": torch.zeros(2), "lr": 0, "new": torch.zeros(2)}
    with pytest.raises(ValueError, match=r"Missing.*\['new'\].*Unexpected.*\['old'\]"):
        await ts.get_state_dict(key, state, store_name=any_store)
    assert not state["w"].any() and state["lr"] == 0


async def test_without_strict_only_matching_names_move(shared_stores, key):
    store = shared_stores("MonarchRPC")
    await ts.put_state_dict({"w": torch.ones(8), "big": torch.ones(9999)}, key, store)
    state = {"w": torch.zeros(8), "lora": torch.full((2,), 5.0)}
    before = (await ts.usage(store_name=store)).volumes
    with pytest.warns(ts.MismatchWarning, match="only in part"):
        await ts.get_state_dict(key, state, False, store)
    after = (await ts.usage(store_name=store)).volumes
    assert sum(v.sent_bytes for v in after) - sum(v.sent_bytes for v in before) == 32
    assert_same(state, {"w": torch.ones(8), "lora": torch.full((2,), 5.0)})
    with pytest.warns(UserWarning, match="no name matches") as caught:
        await ts.get_state_dict(key, {"module.w": torch.zeros(8)}, False, store)
    assert caught[0].filename == __file__
    await ts.delete(key, store_name=store)


@pytest.mark.parametrize("preserved", ["expert_bias", "moe.expert_bias", "*_bias"])
async def test_transfer_dtype_skips_preserved_scalar_and_integer_entries(store, key, preserved):
    weight = torch.randn(5, 3).t()
    spared = {"moe.expert_bias": torch.full((2,), 1.001), "step": torch.tensor(1001.0)}
    spared |= {"ids": torch.tensor([1001]), "mask": torch.tensor([True])}
    options = {"transfer_dtype": torch.bfloat16, "preserve_dtype_keys": [preserved]}
    await ts.put_state_dict({"w": weight, **spared}, key, store, **options)
    assert_same(await ts.get_state_dict(key, store_name=store), {"w": weight.bfloat16(), **spared})
    into = await ts.get(key, torch.zeros(3, 5), store_name=store, entry="w")
    assert_same(into, weight.bfloat16().float())


async def test_transfer_dtype_never_widens_and_leaves_quantization_scales(any_store, key):
    scale = torch.full((1,), 1.001)
    kept = {"fc.weight": torch.ones(2).to(torch.float8_e4m3fn), "fc.weight_scale": scale}
    kept |= {"up.weight": torch.ones(2, dtype=torch.uint8), "up.weight.absmax": scale + 1}
    cast = {"fc.bias": scale + 2, "norm.scale": scale + 3}
    await ts.put_state_dict(kept | cast, key, any_store, transfer_dtype=torch.bfloat16)
    expected = kept | {name: tensor.bfloat16() for name, tensor in cast.items()}
    assert_same(await ts.get_state_dict(key, store_name=any_store), expected)


async def test_exact_paths_keep_their_dtype_and_match_no_suffix(any_store, key):
    state = {"bias": torch.ones(2), "fc.bias": torch.ones(2)}
    cast = {"transfer_dtype": torch.bfloat16, "exact_dtype_paths": frozenset({("bias",)})}
    await put_values(any_store, {key: state}, PutOptions(None, 1, None, **cast))
    got = await ts.get_state_dict(key, store_name=any_store)
    assert [tensor.dtype for tensor in got.values()] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("own", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("beside", [0, torch.nan, -torch.inf])
async def test_transfer_dtype_refuses_to_destroy_values(any_store, key, own, beside):
    fits = torch.tensor([[beside, 1], [-65_000, 2]], dtype=own).t()
    await ts.put_state_dict({"w": fits}, key, any_store, transfer_dtype=torch.half)
    for too_large in (fits * 2, (fits * -2).contiguous()):
        with pytest.raises(ts.InvalidValueError, match=r"'w'.*into inf.*preserve_dtype_keys"):
            await ts.put_state_dict({"w": too_large}, key, any_store, transfer_dtype=torch.half)
    with pytest.raises(ts.InvalidTypeError, match="no scale"):
        await ts.put_state_dict({"w": fits}, key, any_store, transfer_dtype=torch.float8_e5m2)
    got = await ts.get_state_dict(key, store_name=any_store)
    assert_close(got["w"], fits.half(), rtol=0, atol=0, equal_nan=True)


async def test_bad_arguments_store_nothing(any_store, key):
    for state, options in [
        ([torch.ones(2)], {}),
        (None, {"direct_rdma": True}),
        ({"w": torch.ones(2)}, {"transfer_dtype": torch.int8}),
        ({"w": torch.ones(2)}, {"transfer_dtype": torch.half, "preserve_dtype_keys": [1]}),
    ]:
        with pytest.raises(ts.InvalidTypeError, match=key):
            await ts.put_state_dict(state, key, any_store, **options)
    assert await ts.put(key, torch.ones(2), any_store) == 1
    with pytest.raises(ts.InvalidTypeError, match="not a state dict"):
        await ts.get_state_dict(key, store_name=any_store)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
async def test_tied_tensors_are_stored_once(store, key, dtype):
    model = nn.Sequential(nn.Embedding(1024, 8), nn.Linear(8, 1024, bias=False))
    model[1].weight = model[0].weight
    await ts.put_state_dict(dict(model.state_dict()), key, store, transfer_dtype=dtype)
    expected = model[0].weight.detach().to(dtype)
    assert (await ts.stat(key, store_name=store)).nbytes == expected.nbytes
    got = await ts.get_state_dict(key, store_name=store)
    assert got["0.weight"] is got["1.weight"]
    assert_same(got["1.weight"], expected)


async def test_casts_and_fused_views_need_no_second_model(ranks, any_store, key):
    async def growth_in_peak_memory():
        state = {"w1": torch.full((2048, 4096), 1.0), "w3": torch.full((2048, 4096), 3.0)}
        fused = torch.zeros(2, 2048, 4096)

        async def step():
            await ts.put_state_dict(state, key, any_store, transfer_dtype=torch.bfloat16)
            await ts.get_state_dict(key, {"w1": fused[0], "w3": fused[1]}, store_name=any_store)

        await step(), await step()
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before, shared = memory_kib("self", "VmHWM"), memory_kib("self", "RssShmem")
        await step()
        growth = memory_kib("self", "VmHWM") - before - (memory_kib("self", "RssShmem") - shared)
        return growth, [(each.min().item(), each.max().item()) for each in fused]

    growth, extremes = await ranks.one(0, growth_in_peak_memory)
    assert extremes == [(1, 1), (3, 3)]
    assert growth < 8 * 1024  # one cast tensor would be 16 MiB


class Fused(nn.Module):
    """Its state dict has copies, in `dtype`, of the halves of its weight."""

    def __init__(self, loads=True, dtype=torch.float32):
        super().__init__()
        self.w13 = nn.Parameter(torch.full((2, 3), 1.001))
        self.bias = nn.Parameter(torch.full((3,), 1.001))

        def split(module, state, prefix, metadata):
            state["w1"], state["w3"] = state.pop("w13").to(dtype, copy=True)
            state["bias"] = state["bias"].to(dtype)

        def fuse(module, state, *_):
            state["w13"] = torch.stack([state.pop("w1"), state.pop("w3")])

        self.register_state_dict_post_hook(split)
        if loads:
            self.register_load_state_dict_pre_hook(fuse)


async def test_a_module_whose_hooks_hand_out_copies_changes(any_store, key):
    full = numbered((3, 3))
    await ts.put_state_dict(dict(zip(["w1", "w3", "bias"], full, strict=True)), key, any_store)
    module = Fused()
    await ts.get_state_dict(key, module, store_name=any_store)
    assert_same([module.w13.data, module.bias.data], [full[:2], full[2]])

    module = Fused(loads=False)
    with pytest.raises(ValueError, match=r"\['w1', 'w3'\] as copies"):
        await ts.get_state_dict(key, module, store_name=any_store)
    assert_same(module.bias, Fused().bias)
    live = dict(module.named_parameters())
    await ts.get_state_dict(
        key, live, store_name=any_store, mapping={"w13": ts.Stack(["w1", "w3"])}
    )
    assert_same(module.w13.data, full[:2])


async def test_rounded_copies_never_replace_weights_that_were_not_read(any_store, key):
    module, untouched = Fused(dtype=torch.bfloat16), Fused()
    await ts.put_state_dict({"w1": torch.ones(3), "w3": torch.ones(3)}, key, any_store)
    with pytest.raises(ValueError, match="Missing"):
        await ts.get_state_dict(key, module, store_name=any_store)
    assert_same(list(module.parameters()), list(untouched.parameters()))
    await ts.get_state_dict(key, module, False, any_store)
    assert_same([module.w13.data, module.bias], [torch.ones(2, 3), untouched.bias])

    module = Fused(dtype=torch.bfloat16)
    await ts.put_state_dict({"other": torch.ones(3)}, key, any_store)
    with pytest.warns(UserWarning, match="no name matches"):
        await ts.get_state_dict(key, module, False, any_store)
    assert_same(list(module.parameters()), list(untouched.parameters()))


async def test_a_module_gets_its_buffers_and_extra_state(any_store, key):
    class Counting(nn.BatchNorm1d):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    source, module = Counting(4), Counting(4)
    source(numbered((3, 4)))
    source.count = 5
    await ts.put_state_dict(source.state_dict(), key, any_store)
    with torch.inference_mode():
        await ts.get_state_dict(key, module, store_name=any_store)
    assert module.count == 5
    assert_same(module.state_dict(), source.state_dict())


async def test_fsdp2_modules_put_and_get(ranks, any_store, key):
    async def follow():
        mesh, batch = init_device_mesh("cpu", (3,)), numbered((3, 4))
        source = fully_shard(network(0), mesh=mesh)
        module = fully_shard(network(1), mesh=mesh, reshard_after_forward=False)
        await ts.put_state_dict(source.state_dict(), key, any_store)
        await ts.wait(key, store_name=any_store)
        with torch.no_grad():
            module(batch)  # leaves it unsharded
            await ts.get_state_dict(key, module, store_name=any_store)
            return module(batch)

    async with ranks.gloo():
        for output in await ranks.all(follow):
            assert_close(output, network(0)(numbered((3, 4))))
    assert_same(await ts.get_state_dict(key, store_name=any_store), network(0).state_dict())


async def test_later_steps_cost_no_more_messages_or_plans(any_store, key, monkeypatch):
    sizes, plans = [], []
    call, send, find_pieces = Link.call, Link.send, reads.find_pieces

    # These are sent on timers, mostly by the supervisor in this process, and not by a step.
    periodic = {"Alive", "Exists", "Join", "ListVolumes"}

    async def counted_call(self, request, *args, **options):
        reply = await call(self, request, *args, **options)
        if type(request).__name__ not in periodic:
            sizes.append(len(repr(reply)))
        return reply

    def counted_send(self, number, message, *args):
        if msgpack.decode(message)[0] not in periodic:
            sizes.append(len(message))
        send(self, number, message, *args)

    monkeypatch.setattr(Link, "call", counted_call)
    monkeypatch.setattr(Link, "send", counted_send)
    monkeypatch.setattr(reads, "find_pieces", lambda *a: (plans.extend(a[1]), find_pieces(*a))[1])

    async def step(count, dim, value):
        sizes.clear(), plans.clear()
        state = {f"layer{at}": numbered((4, 6)) + value + at for at in range(count)}
        for rank in range(2):
            with as_rank(rank, 2):
                shards = {name: place(full, (2,), [Shard(dim)]) for name, full in state.items()}
                await ts.put_state_dict(shards, key, any_store)
        into = {name: torch.zeros(4, 6) for name in state}
        assert_same(await ts.get_state_dict(key, into, store_name=any_store), state)
        await ts.exists(key, any_store)  # after whatever the get sent without waiting
        return len(sizes), sum(sizes), len(plans)

    _, few = await step(2, 0, 0), await step(2, 0, 1)
    _, many = await step(200, 0, 2), await step(200, 0, 3)
    assert many[0] == few[0] and many[1] < few[1] + 100
    assert many[2] == few[2] == 0
    assert (await step(200, 1, 4))[2] == 1  # another layout, planned once for all its tensors


async def test_each_put_may_run_in_a_new_thread_and_loop(store, key):
    model = network(0)
    for step in (1, 2, 3):
        put = ts.put_state_dict(model.state_dict(), key, store)
        assert await asyncio.to_thread(asyncio.run, put) == step
    assert_same(await ts.get_state_dict(key, store_name=store), model.state_dict())
