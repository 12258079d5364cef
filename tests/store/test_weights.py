"""`ts.weights`: lazy tensors against real ones, and the bytes that they read."""

import asyncio
import copy
import io
import logging
import os
import random
import signal
from collections import Counter
from contextlib import nullcontext
from math import prod

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Shard

import meshstore.sync as ts
from meshstore._tensors.client.connection import Connection
from meshstore_core.messages.to_controller import ListVolumes
from meshstore_core.planner import reads as planner
from meshstore_core.planner.strided import View, locate
from support.oracle import as_rank, make_mesh, numbered, place, select
from support.waiting import eventually

SHAPES = {"scalar": (), "row": (24,), "matrix": (12, 10), "odd": (7, 9), "experts": (4, 6, 8)}
SHAPES |= {"conv": (6, 1, 4, 3), "empty": (0, 4)}
STATE = {name: numbered(shape) + 1 / 3 for name, shape in SHAPES.items()}


@pytest.fixture
def stored(any_store, key):
    put_from_three_ranks(any_store, key)
    return lambda **options: ts.weights(key, store_name=any_store, **options)


def put_from_three_ranks(store, key):
    for rank in range(3):
        with as_rank(rank, 3):
            state = {
                name: place(full, (3,), [Shard(at % full.dim())]) if full.dim() else full
                for at, (name, full) in enumerate(STATE.items())
            }
            ts.put_state_dict(state, key, store)


def a_shape_of(numel, rng):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, numel + 1) if numel % n == 0]))
        numel //= shape[-1]
    return (*shape, numel)


def a_cut(tensor, rng):
    """One of the operations that stay lazy, as a function, with arguments that suit `tensor`."""
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.float32])
    order, spot = rng.sample(range(tensor.dim()), tensor.dim()), rng.randint(0, tensor.dim())
    cuts = [
        lambda t: t.to(dtype),
        lambda t: t.contiguous(),
        lambda t: t.permute(order),
        lambda t: t.unsqueeze(spot),
        lambda t: t.squeeze().detach(),
        lambda t: t.data.flatten(),
    ]
    if tensor.numel() and tensor.dim():
        dim, other = rng.randrange(tensor.dim()), rng.randrange(tensor.dim())
        size, shape = tensor.shape[dim], a_shape_of(tensor.numel(), rng)
        at, step = rng.randrange(size), rng.randint(1, 3)
        length = rng.randint(1, size - at)
        cuts += 2 * [
            lambda t: t.narrow(dim, at, length),
            lambda t: t[(slice(None),) * dim + (slice(at // 2, None, step),)],
            lambda t: t.split(length, dim)[-1],
            lambda t: t.split([at, size - at], dim)[1],
            lambda t: t.chunk(step + 1, dim)[0],
            lambda t: t.transpose(dim, other),
            lambda t: t.transpose(dim, other).reshape(shape),
            lambda t: t.reshape(shape),
        ]
        cuts += [lambda t: t.unbind(dim)[at], lambda t: t.select(dim, at - size)]
    return rng.choice(cuts)


def another_op(tensor, rng):
    ops = [
        lambda t: t * 2,
        lambda t: t.mul_(2),
        lambda t: t.clone(),
        lambda t: torch.stack([t, t]),
        lambda t: t.unsqueeze_(0),
        lambda t: t.copy_(torch.tensor(5)),
        lambda t: torch.add(t.clone(), 1, out=t),
        lambda t: torch.zeros_like(t),
        lambda t: torch.where(t > 9, t, 0),
    ]
    if tensor.dim() >= 2:
        ops += [lambda t: t.diagonal(), lambda t: t.transpose_(0, 1), lambda t: t.flip(1)]
    return rng.choice(ops)


def copied(tensor, rng):
    """Into part of a larger parameter, whose dims lie in any order. Returns all of that."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    dtype = rng.choice([tensor.dtype, tensor.dtype, torch.bfloat16, torch.int64])
    parameter = torch.full([tensor.shape[dim] + 2 for dim in order], -1, dtype=dtype)
    inner = parameter[(slice(1, -1),) * tensor.dim()]
    inner.permute([order.index(dim) for dim in range(tensor.dim())]).copy_(tensor)
    return parameter


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_chain_of_cuts_reads_just_the_elements_that_are_copied(stored, mode):
    with stored() as weights, mode():
        for seed in range(70):
            for name, lazy in weights:
                rng, real, before = random.Random(f"{seed}{name}"), STATE[name], weights.read_bytes
                for _ in range(rng.randint(0, 6)):
                    cut = a_cut(real, rng)
                    lazy, real = cut(lazy), cut(real)
                assert (lazy.shape, lazy.dtype) == (real.shape, real.dtype)
                assert (lazy.device, weights.read_bytes) == (real.device, before)
                found, expected = (copied(each, random.Random(seed)) for each in (lazy, real))
                assert torch.equal(found, expected), (seed, name)
                assert weights.read_bytes - before == 4 * real.numel(), (seed, name)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_other_operations_and_writes_through_views_act_as_on_real_tensors(stored, mode):
    with stored() as weights, mode():
        for seed in range(30):
            for name, lazy in weights:
                rng, pairs = random.Random(f"{seed}{name}"), [(lazy, STATE[name].clone())]
                for _ in range(6):
                    lazy, real = rng.choice(pairs[-2:])
                    op = rng.choice([a_cut, another_op])(real, rng)
                    pairs.append((op(lazy), op(real)))
                for lazy, real in pairs:
                    assert torch.equal(torch.empty_like(real).copy_(lazy), real), (seed, name)


def test_any_view_of_a_chain_is_located_exactly():
    """Also strides that repeat, overlap or run diagonally, which no cut gives."""
    for seed in range(1500):
        rng = random.Random(seed)
        full = values = numbered([rng.randint(1, 7) for _ in range(rng.randint(1, 3))])
        views = []
        for _ in range(rng.randint(1, 3)):
            room, shape, strides = values.numel() - 1, [], []
            for _ in range(rng.randint(1, 3)):
                strides.append(rng.randint(0, min(room, 15)))
                shape.append(rng.randint(1, min(9, room // max(strides[-1], 1) + 1)))
                room -= (shape[-1] - 1) * strides[-1]
            views.append(View(tuple(shape), tuple(strides), rng.randint(0, room)))
            values = values.as_strided(*views[-1]).clone(memory_format=torch.contiguous_format)
        target, count = torch.full_like(values, -1), 0
        for region, strides, offset in locate(tuple(full.shape), tuple(views), target.stride()):
            local = select(full, region)
            target.as_strided(local.shape, strides, offset).copy_(local)
            count += local.numel()
        assert torch.equal(target, values) and count == values.numel(), seed


def test_usual_cuts_of_large_weights_take_few_reads():
    def reads(shape, *views):
        return len(locate(shape, views, torch.empty(views[-1].shape, device="meta").stride()))

    assert reads((4096, 4096), View((4096, 512), (4096, 1), 1024)) == 1
    assert reads((12288, 4096), View((32, 128, 4096), (3 * 128 * 4096, 4096, 1), 128 * 4096)) == 1
    rotary = View((32, 64, 2, 4096), (128 * 4096, 4096, 64 * 4096, 1), 0)
    assert reads((4096, 4096), rotary, View((512, 4096), (4096, 1), 512 * 4096)) == 2


def test_scattered_elements_come_from_a_whole_read(any_store, key, caplog):
    full = numbered((600, 600))
    ts.put_state_dict({"w": full}, key, any_store)
    with ts.weights(key, store_name=any_store) as weights, caplog.at_level(logging.DEBUG):
        [(_, lazy)] = weights
        found = torch.empty(299, 300).copy_(lazy[1:].t().contiguous()[2::2, ::2])
    assert torch.equal(found, full[1:].t()[2::2, ::2])
    assert "is read whole, as the elements wanted are scattered" in caplog.text


def test_each_transport_reads_only_a_ranks_share_and_asks_the_controller_once(
    store, key, monkeypatch
):
    put_from_three_ranks(store, key)
    requests, call = Counter(), Connection.call

    def counted(connection, request, patience=0.0):
        requests[type(request)] += 1
        return call(connection, request, patience)

    def read_bytes():
        return sum(volume.read_bytes for volume in ts.usage(store_name=store).volumes)

    before = read_bytes()
    with ts.weights(key, store_name=store) as weights, monkeypatch.context() as patch:
        patch.setattr(Connection, "call", counted)
        for name, lazy in weights:
            if lazy.dim():
                expected = STATE[name].chunk(2, -1)[1]
                assert torch.equal(torch.empty_like(expected).copy_(lazy.chunk(2, -1)[1]), expected)
    assert requests.keys() <= {ListVolumes}  # which a timer sends while a copy is slow
    share = 4 * sum(prod(shape[:-1]) * (shape[-1] // 2) for shape in SHAPES.values() if shape)
    assert weights.read_bytes == share
    # A reader reports its reads to a volume without waiting for a reply.
    asyncio.run(eventually(lambda: read_bytes() - before >= share))
    assert read_bytes() - before == share


def test_a_large_cast_and_a_volume_that_dies_in_the_block(key):
    store, full = f"own-{key}", torch.rand(1500, 1000)
    ts.initialize(2, store_name=store, replicas=2)
    try:
        ts.put_state_dict({"w": full}, key, store)
        with ts.weights(key, store_name=store) as weights:
            [(_, lazy)] = weights
            found = torch.empty(1500, 900, dtype=torch.bfloat16).copy_(lazy[:, 100:])
            assert torch.equal(found, full[:, 100:].bfloat16())
            [leased] = weights._snapshot._volumes
            volume = weights._snapshot.connection.volumes[leased]
            os.kill(volume.pid, signal.SIGKILL)
            asyncio.run(eventually(lambda: weights._snapshot._volumes[leased].lease.link.closed))
            assert torch.equal(torch.empty(1000).copy_(lazy[7]), full[7])
    finally:
        ts.shutdown(store)


def test_ways_to_the_memory_get_the_values(stored):
    real = STATE["matrix"][2:5].t()
    with stored() as weights:

        def lazy():
            return dict(weights)["matrix"][2:5].t()

        saved = io.BytesIO()
        torch.save(lazy(), saved)
        saved.seek(0)
        for found in (torch.load(saved), copy.deepcopy(lazy()), torch.from_dlpack(lazy())):
            assert type(found) is torch.Tensor and torch.equal(found, real)
        assert np.array_equal(np.asarray(lazy()), real.numpy())
        assert lazy().tolist() == real.tolist() and f"{lazy()[1, 1]:.2f}" == "31.33"
        assert torch.equal(lazy().view(torch.int32), real.view(torch.int32))
        whole = dict(weights)["row"]
        assert whole[3:].data_ptr() == whole.untyped_storage().data_ptr() + 12 > 12
        whole.numpy()[3] = -1
        assert whole[3].item() == -1 and "entry 'row'" in repr(whole)

        parameter = torch.nn.Parameter(torch.zeros(10, 3))
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            parameter.data = lazy()
        with pytest.raises(TypeError, match="needs a real tensor"):
            lazy().resize_(3)
        assert not parameter.any()


def test_assigning_data_to_a_lazy_tensor_gives_it_those_elements(stored):
    with stored() as weights:
        matrix = dict(weights)["matrix"]
        matrix.data = matrix.data.t().contiguous()
        assert torch.equal(matrix.clone(), STATE["matrix"].t())
        layer = torch.nn.Linear(10, 12, bias=False)
        layer.load_state_dict({"weight": dict(weights)["matrix"]}, assign=True)
        layer.bfloat16()
    assert torch.equal(layer.weight.float(), STATE["matrix"].bfloat16().float())


def test_new_tensors_from_a_lazy_one_are_real(stored):
    with stored() as weights:
        row = dict(weights)["row"]
        assert torch.ones(2).mul_(row.new_tensor([2, 3])).tolist() == [2, 3]
        assert torch.ones(2).mul_(row.new(2).zero_()).tolist() == [0, 0]
    assert weights.read_bytes == 0


def test_an_op_that_writes_without_saying_so_is_seen_by_other_views(stored):
    """As torch's collectives do."""
    library = torch.library.Library("meshstore_tests", "FRAGMENT")
    library.define("wipe_(Tensor[] tensors) -> ()")
    library.impl("wipe_", lambda tensors: tensors[0].numpy().fill(0), "CPU")
    with stored() as weights:
        row = dict(weights)["row"]
        torch.ops.meshstore_tests.wipe_([row[:2]])
        assert row[:3].tolist() == [0, 0, STATE["row"][2].item()]


def test_a_lazy_tensor_can_be_put(stored, any_store):
    with stored() as weights:
        ts.put("cut", dict(weights)["matrix"].t()[2:], any_store)
    assert torch.equal(ts.get("cut", store_name=any_store), STATE["matrix"].t()[2:])


def test_copy_broadcasts_and_refuses_as_torch_does(stored):
    with stored() as weights:
        tensors, target = dict(weights), torch.zeros(3, 24)
        torch.empty(12, 10, device="meta").copy_(tensors["matrix"].to("meta"))
        torch.empty(12, 10, device="meta").copy_(tensors["matrix"])
        with pytest.raises(RuntimeError, match="size"):
            target.copy_(tensors["matrix"])
        with pytest.raises(RuntimeError, match="leaf Variable"):
            torch.nn.Parameter(target[0]).copy_(tensors["row"])
        assert weights.read_bytes == 0 and not target.any()
        with pytest.raises(RuntimeError, match="more than one element"):
            torch.zeros(1).expand(24).copy_(tensors["row"])
        assert torch.equal(target.copy_(tensors["row"]), STATE["row"].expand(3, 24))
        target[1], target[2, 0] = tensors["row"].flip(0), tensors["scalar"]
        assert target[1, 0] == STATE["row"][-1] and target[2, 0] == STATE["scalar"]


def test_the_debug_log_names_an_operation_that_reads(stored, caplog):
    with stored() as weights, caplog.at_level(logging.DEBUG, "meshstore"):
        assert dict(weights)["matrix"][:2].sum() == STATE["matrix"][:2].sum()
    assert weights.read_bytes == 80
    assert "entry 'matrix' is read in shape (2, 10), for aten.sum" in caplog.text


def test_copies_outlive_the_block_and_views_say_that_they_do_not(stored):
    with stored() as weights:
        matrix = dict(weights)["matrix"]
        view, clone, cast = matrix[1], matrix[2].clone(), matrix[3].double()
    assert type(clone) is torch.Tensor and torch.equal(clone, STATE["matrix"][2])
    assert torch.equal(cast, STATE["matrix"][3].double()) and weights.read_bytes == 80
    with pytest.raises(ts.InvalidValueError, match="block has ended"):
        torch.empty(10).copy_(view)


def test_it_keeps_its_version_while_the_trainer_goes_on_and_then_lets_go(any_store, key):
    ts.put_state_dict({"w": torch.ones(4)}, key, any_store)
    with ts.weights(key, store_name=any_store) as first:
        for step in (2, 3):
            ts.put_state_dict({"w": torch.full((4,), float(step))}, key, any_store)
        with ts.weights(key, first.version, store_name=any_store) as other_rank:
            assert dict(first)["w"].tolist() == dict(other_rank)["w"].tolist() == [1] * 4
    assert ts.stat(key, store_name=any_store).versions == [3]
    with (
        pytest.raises(KeyError, match="has no version 1"),
        ts.weights(key, 1, store_name=any_store),
    ):
        pass


def test_a_modules_own_loader_takes_a_subtree_of_a_compiled_training_state(any_store, key):
    trained, model = (
        torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)) for _ in "ab"
    )
    state = {f"_orig_mod.{name}": each for name, each in trained.state_dict().items()}
    ts.put_state_dict({"model": state | {"note": "text"}, "step": torch.ones(())}, key, any_store)
    with ts.weights(key, entry="model", store_name=any_store) as weights:
        assert [name for name, _ in weights] == list(model.state_dict()) and len(weights) == 7
        model.load_state_dict(dict(weights))
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_partial_terms_are_summed(any_store, key):
    for rank in range(2):
        with as_rank(rank, 2):
            term = DTensor.from_local(numbered((4, 4)) * (rank + 1), make_mesh((2,)), [Partial()])
            ts.put_state_dict({"w": term}, key, any_store)
    with ts.weights(key, store_name=any_store) as weights:
        found = torch.empty(2, 4).copy_(dict(weights)["w"].t()[1:3])
    assert torch.equal(found, 3 * numbered((4, 4)).t()[1:3])


@pytest.mark.parametrize(
    ("value", "options", "error", "message"),
    [
        (None, {}, KeyError, "is not in the store"),
        (torch.ones(2), {}, TypeError, "is not a state dict of tensors"),
        ({"a": torch.ones(2)}, {"entry": "b"}, KeyError, "has no entry 'b'"),
        ({"a": torch.ones(2)}, {"version": "1"}, TypeError, "version must be an int"),
        ({"a.b": torch.ones(2), "a": {"b": torch.ones(2)}}, {}, ValueError, "both called 'a.b'"),
    ],
)
def test_bad_input_is_refused_and_pins_nothing(any_store, key, value, options, error, message):
    if value is not None:
        ts.put(key, value, any_store)
    with pytest.raises(error, match=message), ts.weights(key, store_name=any_store, **options):
        pass
    version = ts.put(key, 0, any_store)
    assert ts.stat(key, store_name=any_store).versions == [version]


def test_tensors_of_one_layout_share_one_plan_however_many_there_are(any_store, key, monkeypatch):
    saved = {f"{index}.weight": numbered((5, 3)) + index for index in range(300)}
    for rank in range(2):
        with as_rank(rank, 2):
            shards = {name: place(whole, (2,), [Shard(0)]) for name, whole in saved.items()}
            ts.put_state_dict(shards, key, any_store)
    plans, plan_reads = [], planner.plan_reads
    monkeypatch.setattr(planner, "plan_reads", lambda *args: plans.append(1) or plan_reads(*args))
    with ts.weights(key, store_name=any_store) as weights:
        found = {name: torch.empty(5, 2).copy_(lazy[:, 1:]) for name, lazy in weights}
    assert all(torch.equal(found[name], whole[:, 1:]) for name, whole in saved.items())
    assert len(plans) == 1


def test_ranks_may_put_their_shards_in_different_orders(any_store, key):
    whole = {"a": numbered((4, 16)), "b": -numbered((4, 16))}
    for rank, names in enumerate(["ab", "ba"]):
        with as_rank(rank, 2):
            state = {name: place(whole[name], (2,), [Shard(0)]) for name in names}
            ts.put_state_dict(state, key, any_store)
    with ts.weights(key, store_name=any_store) as weights:
        for name, tensor in weights:
            assert torch.equal(torch.empty(4, 16).copy_(tensor), whole[name])
