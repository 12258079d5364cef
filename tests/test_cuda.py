"""The GPU path. Its bookkeeping and its casts are checked anywhere; the rest needs a GPU."""

import pytest
import torch

import meshstore as ts
from meshstore._transports import cuda
from oracle import numbered

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PAGE = cuda.PIN_GRANULE


class Driver:
    """Refuses what CUDA's refuses."""

    def __init__(self):
        self.ranges, self.calls, self.is_failing = {}, 0, False

    def register(self, start, size):
        self.calls += 1
        assert size > 0
        assert all(start + size <= a or b <= start for a, b in self.ranges.items())
        if not self.is_failing:
            self.ranges[start] = start + size
        return not self.is_failing

    def unregister(self, start):
        del self.ranges[start]


@pytest.fixture
def driver():
    return Driver()


@pytest.fixture
def pins(driver):
    return cuda.Pins(driver.register, driver.unregister)


def test_a_range_is_pinned_once_and_zero_bytes_never(pins, driver):
    pins.pin([(PAGE + 5, PAGE + 5)])
    assert not driver.calls
    for _ in range(2):
        pins.pin((at, at + 4096) for at in range(PAGE + 5, 2 * PAGE, 4096))
    assert (driver.ranges, driver.calls) == ({PAGE: 3 * PAGE}, 1)


def test_no_copy_crosses_the_edge_of_a_registration(pins, driver):
    pins.pin([(0, PAGE)])
    pins.pin([(2 * PAGE, 3 * PAGE)])
    pins.pin([(PAGE - 1, 2 * PAGE + 1)])
    assert driver.ranges == {0: 3 * PAGE}


def test_pins_go_when_the_volume_gives_pages_back(pins, driver):
    pins.advance(3)
    pins.pin([(0, PAGE)])
    pins.advance(2)  # a slower call's older news
    assert driver.ranges
    pins.advance(4)
    assert not driver.ranges


def test_a_failed_pin_leaves_the_range_wholly_pageable_and_is_not_repeated(pins, driver):
    pins.pin([(0, PAGE)])
    driver.is_failing = True
    pins.pin([(0, 2 * PAGE)])
    pins.pin([(0, 2 * PAGE)])
    assert (driver.ranges, pins.ranges, driver.calls) == ({}, {}, 2)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (numbered((6, 4)).t(), torch.float32),
        (numbered((6, 4))[:, 1:3], torch.bfloat16),
        (torch.complex(numbered((3,)), numbered((3,))).conj(), torch.complex64),
        (torch.tensor(True), torch.bool),
    ],
)
def test_a_queued_copy_equals_torchs(source, dtype):
    target = torch.zeros(source.shape, dtype=dtype)
    cuda.queue_copy(target, source, target.device)
    assert torch.equal(target, source.to(dtype))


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
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 4 * cuda.MAX_COPY_BYTES
    )
    assert into.min() == 1


@needs_gpu
def test_a_refused_pin_leaves_no_cuda_error():
    cuda.use_device(torch.device("cuda", 0))
    pins = cuda.Pins()
    pins.pin([(PAGE, 2 * PAGE)])  # nothing is mapped there
    assert not pins.ranges
    assert torch.ones(3, device="cuda").sum().item() == 3
