"""The GPU path. Its ring runs anywhere, on stand-in streams; the last tests need a GPU."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import meshstore as ts
from meshstore._transports import staging
from support.oracle import as_rank, make_mesh, numbered, place, seeded, shapes

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
BUFFER_BYTES = 4096


class LazyStream:
    """As late as CUDA may be: it runs an op only once somebody waits for it."""

    lock = threading.RLock()

    def __init__(self):
        self.ops, self.done = [], 0

    def record_event(self):
        return Event(self, len(self.ops))

    def wait_event(self, event):
        self.ops.append(event.synchronize)


class Event:
    def __init__(self, stream, count):
        self.stream, self.count = stream, count

    def synchronize(self):
        with LazyStream.lock, torch.inference_mode():
            while self.stream.done < self.count:
                self.stream.done += 1
                self.stream.ops[self.stream.done - 1]()


class FakeGPU:
    """Makes the memory of some CPU tensors count as a GPU's, and records what is asked of it."""

    def __init__(self, monkeypatch):
        self.current, self.side = LazyStream(), LazyStream()
        self.storages, self.pinned, self.copies = set(), [], 0
        gpu, empty = self, torch.empty

        class Queueing(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                if func.overloadpacket not in (torch.ops.aten.copy_, torch.ops.aten.fill_):
                    return func(*args, **kwargs or {})
                gpu.copies += 1
                gpu.side.ops.append(lambda: func(*args, **kwargs or {}))
                return args[0]

        def allocate(*args, pin_memory=False, **options):
            if options.get("device") == torch.device("cuda", 0):
                return self.own(empty(*args, **options | {"device": "cpu"}))
            tensor = empty(*args, **options)
            self.pinned += [tensor.nbytes] * pin_memory
            return tensor

        def device(tensor):
            is_ours = tensor.untyped_storage().data_ptr() in self.storages
            return torch.device("cuda", 0) if is_ours else torch.device("cpu")

        monkeypatch.setattr(staging, "_device", device)
        monkeypatch.setattr(staging, "_side_stream", lambda device: self.side)
        monkeypatch.setattr(staging, "GPU_BUFFER_BYTES", BUFFER_BYTES)
        monkeypatch.setattr(torch, "empty", allocate)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cuda, "stream", lambda stream: Queueing())

    def own(self, tensor):
        self.storages.add(tensor.untyped_storage().data_ptr())
        self.side.ops.append(lambda: tensor)  # keeps it alive, so that its address stays its own
        return tensor

    def is_idle(self):
        return self.side.done == len(self.side.ops)


@pytest.fixture
def gpu(monkeypatch):
    return FakeGPU(monkeypatch)


async def test_tensors_go_through_the_ring_both_ways(store, key, gpu):
    state = {
        "transposed": numbered((90, 70)).t(),
        "wide": numbered((2, 3, 1500)),
        "complex": torch.complex(numbered((40,)), numbered((40,))).conj(),
        "scalar": torch.tensor(True),
        "empty": torch.zeros(0, 3),
    }
    await ts.put_state_dict({name: gpu.own(each) for name, each in state.items()}, key, store)
    assert gpu.is_idle() and gpu.pinned == [BUFFER_BYTES] * staging.GPU_BUFFERS
    torch.testing.assert_close(await ts.get(key, store_name=store), state, rtol=0, atol=0)

    into = {name: gpu.own(torch.zeros_like(each)) for name, each in state.items()}
    into["wide"] = gpu.own(torch.zeros(2, 3, 3000, dtype=torch.bfloat16))[..., ::2]
    await ts.get_state_dict(key, into, store_name=store)
    assert gpu.is_idle() and len(gpu.pinned) == 2 * staging.GPU_BUFFERS
    expected = state | {"wide": state["wide"].bfloat16()}
    torch.testing.assert_close(into, expected, rtol=0, atol=0)


async def test_many_writers_pieces_take_one_device_copy_for_each_buffer(any_store, key, gpu):
    whole = numbered((64, 128))
    for rank in range(32):
        with as_rank(rank, 32):
            await ts.put(key, place(whole, (32,), [Shard(0)]), any_store)
    into, box = gpu.own(torch.zeros(64, 32)), ts.TensorSlice((0, 32), (), (64, 128), (64, 32), ())
    await ts.get(key, into, box, any_store)
    assert torch.equal(into, whole[:, 32:64])
    assert gpu.copies == into.nbytes // BUFFER_BYTES


async def test_copies_come_after_the_callers_work(any_store, key, gpu):
    tensor = gpu.own(torch.zeros(3000))
    gpu.current.ops.append(lambda: tensor.fill_(7))
    await ts.put(key, tensor, any_store)
    gpu.current.ops.append(lambda: tensor.fill_(1))
    await ts.get(key, tensor, store_name=any_store)
    gpu.current.record_event().synchronize()
    assert tensor.unique().tolist() == [7]


@pytest.mark.parametrize("is_state_dict", [False, True])
async def test_a_put_comes_after_a_collective_in_flight(
    any_store, key, gpu, monkeypatch, is_state_dict
):
    local = gpu.own(torch.zeros(8))

    def wait(_):
        """As NCCL's: it returns at once, and the caller's stream does the waiting."""
        gpu.current.ops.append(lambda: local.fill_(7))

    with as_rank(0, 1):
        value = DTensor.from_local(local, make_mesh((1,)), [Shard(0)])
        value._local_tensor = AsyncCollectiveTensor(local)
        monkeypatch.setattr(AsyncCollectiveTensor, "trigger_wait", wait)
        if is_state_dict:
            await ts.put_state_dict({"w": value}, key, any_store)
        else:
            await ts.put(key, {"w": value}, any_store)
    assert (await ts.get(key, entry="w", store_name=any_store)).tolist() == [7] * 8


async def test_partial_sources_and_destinations_are_filled_on_the_stream(any_store, key, gpu):
    terms = [numbered((50, 30)), numbered((50, 30)) * 2]
    for rank, term in enumerate(terms):
        with as_rank(rank, 2):
            await ts.put(key, DTensor.from_local(term, make_mesh((2,)), [Partial()]), any_store)
    for rank, expected in enumerate([sum(terms), torch.zeros(50, 30)]):
        with as_rank(rank, 2):
            local = gpu.own(torch.ones(50, 30))
            gpu.current.ops.append(local.neg_)
            into = DTensor.from_local(local, make_mesh((2,)), [Partial()])
            await ts.get(key, into, store_name=any_store)
        assert gpu.is_idle() and torch.equal(local, expected)


async def test_a_failure_leaves_no_copy_queued(gpu):
    tensor, batches = gpu.own(torch.zeros(10 * BUFFER_BYTES)), []

    async def move(batch, buffers):
        batches.append(batch)
        if len(batches) == 5:
            raise ts.UnavailableError("the volume is gone")

    with pytest.raises(ts.UnavailableError):
        streams = staging.Streams([tensor])
        await staging.stage([(tensor, tensor.dtype)], move, streams, into_tensors=True)
    assert gpu.copies and gpu.is_idle()


@seeded(100)
@given(shapes(0, 4, 6).filter(all), st.sampled_from([1, 2, 8]), st.integers(8, 400))
def test_cuts_are_bounded_and_give_each_element_once_in_order(shape, itemsize, limit):
    whole, parts = np.arange(np.prod(shape, dtype=int)).reshape(shape), []
    for corner, sizes in staging._cuts(shape, itemsize, limit):
        parts.append(whole[(*map(slice, corner, np.add(corner, sizes)), ...)])
        assert parts[-1].shape == sizes
        assert 0 < parts[-1].size * itemsize <= limit
    assert np.concatenate(parts, axis=None).tolist() == whole.ravel().tolist()


@needs_gpu
async def test_gpu_tensors_round_trip_with_strides_and_casts(store, key):
    weights = torch.randn(3000, 4000, device="cuda")
    await ts.put_state_dict({"w": weights.t(), "none": weights[:0]}, key, store)
    into = {"w": weights.new_zeros(4000, 3000, dtype=torch.bfloat16), "none": weights[:0]}
    await ts.get_state_dict(key, into, store_name=store)
    assert torch.equal(into["w"], weights.t().bfloat16())


@needs_gpu
async def test_copies_wait_for_the_callers_stream(any_store, key):
    values = torch.zeros(1 << 20, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        values.fill_(7)
        await ts.put(key, values, any_store)
    assert (await ts.get(key, store_name=any_store)).unique().tolist() == [7]


@needs_gpu
async def test_a_cast_takes_little_device_memory(any_store, key):
    await ts.put(key, torch.ones(1 << 27, dtype=torch.bfloat16), any_store)
    into = torch.zeros(1 << 27, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    await ts.get(key, into, store_name=any_store)
    assert (
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        <= 2 * staging.GPU_BUFFER_BYTES
    )
    assert into.min() == 1
