"""Every call with tensors on an accelerator: this machine's own, or else the lazy test device.

A *check* is a function that runs in a process that has the device. Its inputs are still being
computed when it makes its call, and it overwrites them as soon as the call has returned. The last
tests take out each of the store's waits in turn, and require that a check then fails.
"""

import asyncio
import contextlib
import copy
import runpy
import unittest
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils._pytree import tree_leaves, tree_map_only

import meshstore as ts
from meshstore import sync
from meshstore._tensors.get import mapped
from meshstore._tensors.put import replicas
from meshstore._tensors.transports import staging
from meshstore.dcp import StoreReader, StoreWriter
from support import devices
from support.devices import DeviceProcess, counter, device, on_stream, peak_growth
from support.oracle import as_rank, numbered, place
from support.stores import run_in_new_loop
from support.waiting import eventually

BUFFER_BYTES = 16384  # so that small tensors go round the ring several times
RING_BYTES = staging.GPU_BUFFERS * BUFFER_BYTES
WEIGHT = numbered((150, 200))

lazy_only = pytest.mark.skipif(devices.IS_REAL, reason="needs the lazy device's determinism")


# Running checks


@dataclass
class Given:
    """What a check gets."""

    store: str
    small_store: str
    key: str
    folder: Path


@pytest.fixture(scope="module")
def processes():
    """Two processes with the device. The small store lives as long as they do."""
    pair = [DeviceProcess(), DeviceProcess()]
    run_in_new_loop(ts.initialize(1, store_name="small-for-devices", capacity="4MiB"))
    yield pair
    for process in pair:
        process.stop()
    run_in_new_loop(ts.shutdown("small-for-devices"))


@pytest.fixture
def run(processes, any_store, key, tmp_path):
    """Runs a check in one process, or in both if it is one of `ON_TWO_RANKS`."""

    def run_check(check, *, store=any_store, stream="side", without=None):
        given = Given(store, "small-for-devices", key, tmp_path)
        names = given.store, given.small_store
        addresses = {name: run_in_new_loop(ts.address(store_name=name)) for name in names}
        ranks = [0, 1] if check in ON_TWO_RANKS else [None]
        for process, rank in zip(processes, ranks, strict=False):
            process.start(perform, check, given, addresses, rank, stream, without)
        errors = [process.error() for process in processes[: len(ranks)]]
        for error in filter(None, errors):
            raise error

    return run_check


_connected = set()


async def perform(check, given, addresses, rank, stream, without):
    for name in addresses.keys() - _connected:
        await ts.connect(addresses[name], store_name=name)
        _connected.add(name)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.accelerator.synchronize)
        stack.enter_context(patch.object(staging, "GPU_BUFFER_BYTES", BUFFER_BYTES))
        stack.enter_context(patch.object(replicas, "PIECE_BYTES", BUFFER_BYTES))
        stack.enter_context(patch.object(mapped, "SMALL_BYTES", BUFFER_BYTES))
        if stream == "side":
            stack.enter_context(on_stream(torch.Stream(device())))
        if without is not None:
            stack.enter_context(WAITS[without][0]())
        if rank is not None:
            rendezvous = f"file://{given.folder}/rendezvous"
            dist.init_process_group("gloo", rendezvous, timedelta(minutes=2), 2, rank)
            stack.callback(dist.destroy_process_group)
        await check(given)
    if not devices.IS_REAL:
        assert not counter("allocations on 0"), "a thread has opened the wrong device"


def late(state):
    """Return the state on the device, where its tensors hold garbage until the stream runs."""
    ready = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device()), state)
    devices.stall()
    return tree_map_only(torch.Tensor, torch.clone, ready)


def late_zeros(state):
    """Return destinations whose zeros would land on top of a copy that did not wait for them."""
    return late(tree_map_only(torch.Tensor, torch.zeros_like, state))


def late_module(module):
    module = copy.deepcopy(module)
    module.load_state_dict(late(module.state_dict()), assign=True)
    return module


def overwrite(state):
    """Change the tensors now, from a stream that waits for no other."""
    with on_stream(stream := torch.Stream(device())):
        for tensor in tree_leaves(state):
            if isinstance(tensor, torch.Tensor):
                tensor.detach().zero_()
    stream.synchronize()


def assert_same(actual, expected):
    on_host = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), (actual, expected))
    torch.testing.assert_close(*on_host, rtol=0, atol=0)


def assert_filled(actual, expected):
    """The values must be there for any stream at once, and still be when all streams have run."""
    with on_stream(torch.Stream(device())):
        assert_same(actual, expected)
    torch.accelerator.synchronize()
    assert_same(actual, expected)


@contextlib.contextmanager
def raises(kind, text):
    """As `pytest.raises`, but a call that does not raise is an `AssertionError` like any other."""
    with unittest.TestCase().assertRaisesRegex(kind, text):
        yield


def dtensor(local, placement, ranks=2):
    return DTensor.from_local(local, DeviceMesh(device().type, list(range(ranks))), [placement])


def network(seed):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(150, 100), torch.nn.LayerNorm(100))


# Puts and gets


def odd_tensors():
    return {
        "transposed": WEIGHT.t(),
        "wide": numbered((2, 3, 5000)),
        "complex": torch.complex(numbered((40,)), numbered((40,))),
        "bits": numbered((300,), torch.uint8).view(torch.float8_e4m3fn)[:100],
        "scalar": torch.tensor(True),
        "empty": torch.zeros(0, 3),
    }


async def put(given):
    state, expected = late(odd_tensors()), odd_tensors()
    for values in state, expected:
        values["complex"], values["stepped"] = values["complex"].conj(), values["wide"][..., ::3]
    state["on the host"] = expected["on the host"] = torch.ones(3)
    await ts.put_state_dict(state, given.key, given.store)
    overwrite(state)
    expected["on the host"] = torch.ones(3)
    assert_same(await ts.get(given.key, store_name=given.store), expected)


async def get(given):
    into = late_zeros(odd_tensors())
    into["wide"] = torch.zeros(2, 3, 10000, device=device())[..., ::2]
    for step in range(2):  # a repeated get may take a shorter way
        expected = odd_tensors() | {"transposed": WEIGHT.t() + step}
        await ts.put_state_dict(expected, given.key, given.store)
        await ts.get_state_dict(given.key, into, store_name=given.store)
        assert_filled(into, expected)


async def small_values(given):
    tensor = late(WEIGHT[0])
    await ts.put(given.key, tensor, given.store)
    overwrite(tensor)
    into = late_zeros(WEIGHT[0])
    await ts.get(given.key, into, store_name=given.store)
    assert_filled(into, WEIGHT[0])

    rows = {f"{given.key}-{number}": WEIGHT[number] for number in range(5)}
    await ts.put_batch(batch := late(rows), store_name=given.store)
    overwrite(batch)
    await ts.get_batch(batch := late_zeros(rows), store_name=given.store)
    assert_filled(batch, rows)


async def casts(given):
    state = late({"w": WEIGHT.t()})
    await ts.put_state_dict(state, given.key, given.store, transfer_dtype=torch.bfloat16)
    overwrite(state)
    into = late_zeros({"w": WEIGHT.t().double()})
    await ts.get_state_dict(given.key, into, store_name=given.store)
    assert_filled(into, {"w": WEIGHT.t().bfloat16().double()})


async def overflow_checks(given):
    too_large, mask = WEIGHT.clone(), WEIGHT.clone()
    too_large[-1, -1], mask[0, 0] = 1e6, -torch.inf
    as_half = {"store_name": given.store, "transfer_dtype": torch.float16}
    for values in too_large, too_large.t():
        with raises(ts.InvalidValueError, "finite values into inf"):
            await ts.put_state_dict(late({"w": values}), given.key, **as_half)
    await ts.put_state_dict(late({"w": mask}), given.key, **as_half)
    assert_same(await ts.get(given.key, store_name=given.store), {"w": mask.half()})

    await ts.put(given.key, too_large, given.store)
    into = late(WEIGHT.half())
    with raises(ts.InvalidValueError, "would become inf"):
        await ts.get(given.key, into, store_name=given.store)
    assert_same(into, WEIGHT.half())


async def tied_destinations(given):
    await ts.put_state_dict({"a": WEIGHT, "b": WEIGHT[1:].clone()}, given.key, given.store)
    tied = late_zeros(WEIGHT)
    await ts.get_state_dict(given.key, {"a": tied, "b": tied[1:]}, store_name=given.store)
    assert_filled(tied, WEIGHT)
    with raises(ts.InvalidValueError, "share memory"):
        await ts.get_state_dict(given.key, {"a": tied, "b": tied[:-1]}, store_name=given.store)
    assert_filled(tied, WEIGHT)


async def partial_tensors(given):
    for rank in range(2):
        with as_rank(rank, 2):
            await ts.put(given.key, dtensor(late(WEIGHT * (rank + 1)), Partial()), given.store)
    for rank, expected in enumerate([WEIGHT * 3, WEIGHT * 0]):
        with as_rank(rank, 2):
            local = late(WEIGHT)
            await ts.get(given.key, dtensor(local, Partial()), store_name=given.store)
        assert_filled(local, expected)


async def a_collective_in_flight(given):
    result, local = WEIGHT.to(device()), torch.zeros_like(WEIGHT).to(device())

    def wait(_):
        """As NCCL's: it returns at once, and the caller's stream does the waiting."""
        devices.stall()
        local.copy_(result)

    with as_rank(0, 1):
        value = dtensor(local, Shard(0), ranks=1)
        value._local_tensor = AsyncCollectiveTensor(local)
        with patch.object(AsyncCollectiveTensor, "trigger_wait", wait):
            await ts.put_state_dict({"w": value}, given.key, given.store)
    assert_same(await ts.get(given.key, store_name=given.store), {"w": WEIGHT})


class Halved(torch.Tensor):
    """A wrapper that encodes its values, as a quantized tensor does."""

    def __new__(cls, halves):
        self = cls._make_wrapper_subclass(cls, halves.shape, device=halves.device)
        self.halves = halves
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is not torch.ops.aten.copy_.default:
            return cls(func(args[0].halves, *args[1:], **kwargs or {}))
        target, source = args[:2]
        if isinstance(target, cls):
            target.halves.copy_(source / 2)
        else:
            target.copy_(source.halves * 2)
        return target


async def encoded_wrappers(given):
    await ts.put(given.key, Halved(late(WEIGHT)), given.store)
    assert_same(await ts.get(given.key, store_name=given.store), WEIGHT * 2)
    into = Halved(late_zeros(WEIGHT))
    await ts.get(given.key, into, store_name=given.store)
    assert_filled(into.halves, WEIGHT)


async def tensors_inside_objects(given):
    await ts.put(given.key, SimpleNamespace(tokens=late(WEIGHT)), given.store)
    tokens = (await ts.get(given.key, store_name=given.store)).tokens
    assert tokens.is_cpu  # like any tensor that has no destination
    assert_same(tokens, WEIGHT)


class Average:
    def __init__(self, values):
        self.values = values

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


async def an_object_on_meta_beside_a_module(given):
    await ts.put_state_dict({"model": network(0), "ema": Average(WEIGHT)}, given.key, given.store)
    model, average = late_module(network(1)), Average(WEIGHT.to("meta"))
    await ts.get_state_dict(given.key, {"model": model, "ema": average}, store_name=given.store)
    assert_filled([model.state_dict(), average.values], [network(0).state_dict(), WEIGHT])


async def a_new_sharded_optimizer(given):
    """The get allocates the optimizer's state, and so queues work of its own on the stream."""
    groups = torch.optim.SGD([torch.zeros(1)], momentum=0.9).state_dict()["param_groups"]
    stored = {"state": {0: {"momentum_buffer": WEIGHT}}, "param_groups": groups}
    await ts.put_state_dict({"optimizer": stored}, given.key, given.store)
    with as_rank(1, 2):
        weight = torch.nn.Parameter(dtensor(late(WEIGHT[75:]), Shard(0)))
        optimizer = torch.optim.SGD([weight], momentum=0.9)
        await ts.get_state_dict(given.key, {"optimizer": optimizer}, store_name=given.store)
        assert_same(optimizer.state[weight]["momentum_buffer"].to_local(), WEIGHT[75:])


async def through_dcp(given):
    state = late({"w": WEIGHT})
    dcp.save(state, storage_writer=StoreWriter(given.key, store_name=given.store), no_dist=True)
    overwrite(state)
    into = late_zeros({"w": WEIGHT})
    dcp.load(into, storage_reader=StoreReader(given.key, store_name=given.store), no_dist=True)
    assert_filled(into, {"w": WEIGHT})


async def digests(given):
    """A digest must not depend on the device, or replicas on different ones would conflict."""
    tensors = list(odd_tensors().values())
    assert await replicas.hash_tensors(late(tensors)) == await replicas.hash_tensors(tensors)


# Weight sync


async def publish_and_follow(given):
    publisher = sync.Publisher(given.key, dtype=torch.bfloat16, store_name=given.store)
    follower = sync.Follower(given.key, store_name=given.store)
    generator = late_module(network(0))
    for step in 1, 2:
        trainer = late_module(network(step))
        publisher.publish(trainer, step)
        overwrite(trainer.state_dict())
        devices.stall()
        in_use = generator[0].weight.detach().clone()  # as a forward pass that is still running
        assert follower.update(generator) == step
        assert_filled(generator.state_dict(), network(step).bfloat16().float().state_dict())
    assert_same(in_use, network(1)[0].weight.bfloat16().float())


async def lazy_weights(given):
    await ts.put_state_dict({"w": WEIGHT}, given.key, given.store)
    loads = [
        lambda w: w[:, 100:],
        lambda w: w[3, :5],  # which is too small for the ring
        lambda w: w.t()[::2].bfloat16(),
        lambda w: w.to(device()) + 1,
    ]
    with sync.weights(given.key, store_name=given.store) as weights:
        for load in loads:
            expected = load(WEIGHT).cpu().contiguous()
            parameter = late_zeros(expected)
            parameter.copy_(load(dict(weights)["w"]))
            assert_same(parameter, expected)


# Checkpoints


def training_state(seed, is_trained):
    model = late_module(network(seed))
    optimizer = torch.optim.AdamW(model.parameters())
    if is_trained:
        for parameter in model.parameters():
            parameter.grad = parameter.detach() * 3
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    return [state["model"].state_dict(), state["optimizer"].state_dict()["state"]]


async def save_and_restore(given):
    expected = tree_map_only(torch.Tensor, torch.Tensor.cpu, tensors_of(training_state(0, True)))
    with sync.Checkpointer(given.folder / "run", store_name=given.store) as checkpoints:
        checkpoints.save(1, state := training_state(0, True))
        overwrite(tensors_of(state))
        for origin in "the store's memory", str(given.folder):
            for is_trained in False, True:
                state = training_state(1, is_trained)
                with unittest.TestCase().assertLogs("meshstore") as logs:
                    assert checkpoints.restore(state) == 1
                assert origin in logs.output[-1]
                assert_same(tensors_of(state), expected)
            sync.delete_batch(sync.keys(store_name=given.store), store_name=given.store)


async def a_step_larger_than_the_store(given):
    rank, table = dist.get_rank(), numbered((2, 600_000))
    with (
        patch.object(staging, "GPU_BUFFER_BYTES", 1 << 18),
        sync.Checkpointer(given.folder / "run", store_name=given.small_store) as checkpoints,
    ):
        local = late(table[rank : rank + 1].repeat(2, 1))  # neither part fits, so none is copied
        with pytest.warns(RuntimeWarning, match="no room for one step"):
            checkpoints.save(1, {"table": dtensor(local, Shard(0))})
        overwrite(local)
        local = late_zeros(table.repeat_interleave(2, 0).chunk(2, 1)[rank])
        checkpoints.restore({"table": dtensor(local, Shard(1))})
    assert_filled(local, table.repeat_interleave(2, 0).chunk(2, 1)[rank])


# Ranks that compare their replicas


def expert():
    """Return a weight that differs between the ranks in its last element alone."""
    weight = WEIGHT.clone()
    weight[-1, -1] = dist.get_rank()
    return weight


async def replicas_in_a_publish(given):
    publisher = sync.Publisher(given.key, store_name=given.store)
    with raises(ts.ConflictError, "differs between ranks"):
        publisher.publish(late({"w": expert()}), 1)
    publisher.publish(state := late({"w": WEIGHT}), 2)
    overwrite(state)
    assert sync.Follower(given.key, store_name=given.store).update(state) == 2
    assert_filled(state, {"w": WEIGHT})


async def replicas_in_a_save(given):
    expected = {"shared": WEIGHT, "expert": expert()}
    with sync.Checkpointer(given.folder / "run", store_name=given.store) as checkpoints:
        checkpoints.save(1, state := late(expected))
        overwrite(state)
        checkpoints.restore(state := late_zeros(expected))
    assert_filled(state, expected)


async def replicas_in_a_put(given):
    def put_as(rank, weight, version):
        with as_rank(rank, 2):
            state = late({"w": weight}) if rank else {"w": weight}
            sync.put_state_dict(state, given.key, given.store, version=version, writers=2)

    put_as(0, WEIGHT, 1)
    put_as(1, WEIGHT, 1)
    assert_same(await ts.get(given.key, store_name=given.store), {"w": WEIGHT})
    put_as(0, WEIGHT, 2)
    with raises(ts.ConflictError, "'w'"):
        put_as(1, WEIGHT.flip(0), 2)


ON_TWO_RANKS = [a_step_larger_than_the_store, replicas_in_a_publish, replicas_in_a_save]
CHECKS = [
    *(put, get, small_values, casts, overflow_checks, tied_destinations, partial_tensors),
    *(a_collective_in_flight, encoded_wrappers, tensors_inside_objects),
    *(an_object_on_meta_beside_a_module, a_new_sharded_optimizer, through_dcp, digests),
    *(replicas_in_a_put, publish_and_follow, lazy_weights, save_and_restore, *ON_TWO_RANKS),
]


@pytest.mark.parametrize("stream", ["default", "side"])
@pytest.mark.parametrize("check", CHECKS)
def test_calls_follow_the_callers_stream(run, check, stream):
    run(check, stream=stream)


def test_every_transport_serves_a_device(run, store):
    run(casts, store=store)


async def the_benchmark(given):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))
    await benchmark["main"](rows=64, columns=64)


def test_the_benchmark_for_real_gpus_runs(run):
    run(the_benchmark)


# The ring of buffers


async def memory_is_bounded(given):
    state = late({"w": numbered((8, BUFFER_BYTES // 2)), "more": [WEIGHT, WEIGHT.t()]})
    as_bf16 = {"transfer_dtype": torch.bfloat16}
    calls = [
        (1, lambda: ts.put_state_dict(state, given.key, given.store, **as_bf16)),
        (1, lambda: ts.get_state_dict(given.key, state, store_name=given.store)),
        # What may have replicas is hashed meanwhile, in a ring of its own.
        (2, lambda: ts.put_state_dict(state, given.key, given.store, version=9, writers=2)),
    ]
    for rings, call in calls:
        with peak_growth("pinned bytes") as pinned, peak_growth("device bytes") as on_device:
            await call()
        assert RING_BYTES <= pinned() <= rings * RING_BYTES
        assert on_device() <= RING_BYTES
        assert counter("pinned bytes") == 0


async def many_shards_take_one_transfer_for_each_buffer(given):
    whole = numbered((256, 128))
    for rank in range(16):
        with as_rank(rank, 16):
            await ts.put(given.key, place(whole, (16,), [Shard(0)]), given.store)
    into, box = late_zeros(whole[:, :32]), ts.TensorSlice((0, 32), (), (256, 128), (256, 32), ())
    with peak_growth("transfers") as transfers:
        await ts.get(given.key, into, box, given.store)
    assert transfers() == into.nbytes // BUFFER_BYTES
    assert_filled(into, whole[:, 32:64])


async def stage_ten_batches(move, into_tensors):
    tensor = torch.zeros(10 * BUFFER_BYTES, dtype=torch.uint8, device=device())
    streams = staging.Streams([tensor])
    await staging.stage([(tensor, tensor.dtype)], move, streams, into_tensors=into_tensors)


async def the_device_goes_on_while_the_transport_is_busy(given):
    for into_tensors in False, True:
        stuck, before = [], counter("transfers")

        async def move(batch, buffers, stuck=stuck, before=before):
            if not stuck:
                stuck.append(batch)
                await eventually(lambda: counter("transfers") - before >= 9)

        await stage_ten_batches(move, into_tensors)
        assert counter("transfers") - before == 10


async def the_transport_goes_on_while_the_device_is_busy(given):
    for into_tensors in False, True:
        moves = []

        async def move(batch, buffers, moves=moves):
            moves.append(batch)
            if len(moves) == 2:  # any earlier, and the second buffer might never be filled
                devices.pause(True)
            elif len(moves) == 1:
                try:
                    await eventually(lambda: counter("waiting threads") and len(moves) > 1)
                finally:
                    devices.pause(False)

        await stage_ten_batches(move, into_tensors)
        assert len(moves) == 10


async def a_failure_leaves_no_copy_queued(given):
    for error in ts.UnavailableError("the volume is gone"), asyncio.CancelledError():
        moves = []

        async def move(batch, buffers, moves=moves, error=error):
            moves.append(batch)
            if len(moves) == 5:
                raise error

        with peak_growth("transfers") as transfers, pytest.raises(type(error)):
            await stage_ten_batches(move, into_tensors=True)
        done = transfers()
        torch.accelerator.synchronize()
        assert 0 < done == transfers() < 10


@lazy_only
@pytest.mark.parametrize(
    "check",
    [
        memory_is_bounded,
        many_shards_take_one_transfer_for_each_buffer,
        the_device_goes_on_while_the_transport_is_busy,
        the_transport_goes_on_while_the_device_is_busy,
        a_failure_leaves_no_copy_queued,
    ],
)
def test_the_ring(run, check):
    run(check)


async def a_large_cast(given):
    await ts.put(given.key, torch.ones(1 << 27, dtype=torch.bfloat16), given.store)
    into = torch.zeros(1 << 27, device=device())
    torch.accelerator.reset_peak_memory_stats()
    with patch.object(staging, "GPU_BUFFER_BYTES", 32 << 20):
        await ts.get(given.key, into, store_name=given.store)
    extra = torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated()
    assert extra <= staging.GPU_BUFFERS * (32 << 20)
    assert into.min() == 1


@pytest.mark.skipif(not devices.IS_REAL, reason="needs a real GPU")
def test_a_large_cast_takes_little_of_a_real_gpus_memory(run):
    run(a_large_cast)


# Taking out each wait


class Hasty(torch.Stream):
    def wait_event(self, event):
        pass


class Unwatched(torch.Stream):
    def record_event(self):
        return SimpleNamespace(synchronize=lambda: None)


def side_streams_of(kind):
    return lambda: patch.object(staging, "_side_stream", kind)


def ignoring_the_caller_in(module):
    """Have one module mark an idle stream, as if it did so on some other thread."""

    def of_an_idle_stream(tensors):
        with on_stream(torch.Stream(device())):
            return staging.Streams(tensors)

    return lambda: patch(f"meshstore.{module}.Streams", of_an_idle_stream)


# For each wait: how to take it out, and the checks that must then fail.
WAITS = {
    "the side stream's for the caller's": (
        side_streams_of(Hasty),
        [put, get, small_values, casts, partial_tensors, encoded_wrappers, digests],
    ),
    "the host's for the side stream": (
        side_streams_of(Unwatched),
        [put, get, small_values, casts, partial_tensors, encoded_wrappers, digests],
    ),
    "a put's": (
        ignoring_the_caller_in("_tensors.put.put"),
        [put, a_collective_in_flight, through_dcp, publish_and_follow, save_and_restore],
    ),
    "a get's": (
        ignoring_the_caller_in("_tensors.get.get"),
        [get, tied_destinations, through_dcp],
    ),
    "a get's for what it allocates": (
        ignoring_the_caller_in("_state.destination"),
        [a_new_sharded_optimizer],
    ),
    "a lazy tensor's": (ignoring_the_caller_in("_tensors.get.mapped"), [lazy_weights]),
    "a digest's": (
        ignoring_the_caller_in("_tensors.put.replicas"),
        [digests, replicas_in_a_publish, replicas_in_a_save],
    ),
    "a streamed save's": (
        ignoring_the_caller_in("_jobs.checkpoints.streaming"),
        [a_step_larger_than_the_store],
    ),
}


@lazy_only
@pytest.mark.parametrize(
    ("wait", "check"), [(wait, check) for wait, (_, checks) in WAITS.items() for check in checks]
)
def test_a_check_fails_without_each_wait(run, wait, check):
    with pytest.raises(AssertionError, match=r"are not '?equal|not raised|hash_tensors"):
        run(check, without=wait)
