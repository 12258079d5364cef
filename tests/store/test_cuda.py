"""Puts and gets of GPU tensors. Most run anywhere, on a stand-in; the last tests need a GPU."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Shard

import meshstore as ts
from meshstore._transports import staging
from support.gpus import BUFFER_BYTES, FakeGPU
from support.oracle import as_rank, make_mesh, numbered, place

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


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


async def test_many_writers_shards_take_one_device_copy_for_each_buffer(any_store, key, gpu):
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
