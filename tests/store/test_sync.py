"""`meshstore.sync`: the same API, on the calling thread."""

import asyncio
import inspect
import pickle
import pydoc
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import meshstore
import meshstore.sync as ts
from support.parked_waits import once_a_call_waits

pytestmark = pytest.mark.default_settings


def test_it_has_every_name_with_the_same_signature_and_docstring():
    assert set(meshstore.__all__) <= set(ts.__all__)
    for name in meshstore.__all__:
        ours, theirs = getattr(ts, name), getattr(meshstore, name)
        if ours is not theirs:
            assert inspect.signature(ours) == inspect.signature(theirs)
            shown = pydoc.render_doc(ours, renderer=pydoc.plaintext)  # what `help` prints
            assert all(line.strip() in shown for line in theirs.__doc__.splitlines()), name
            assert pickle.loads(pickle.dumps(ours)) is ours
        assert not inspect.iscoroutinefunction(ours)
        assert ours is not theirs or not inspect.isasyncgenfunction(getattr(ours, "__wrapped__", 0))


def test_a_with_block_releases_its_pin_even_after_an_exception(any_store, key):
    assert ts.put(key, torch.arange(4.0), any_store) == 1
    with pytest.raises(ZeroDivisionError), ts.pin(key, store_name=any_store) as version:
        ts.client(any_store).put(key, torch.ones(4))
        with ts.view(key, version=version, store_name=any_store) as old:
            assert old.tolist() == [0, 1, 2, 3]
        raise ZeroDivisionError
    with pytest.raises(ts.NotFoundError):
        ts.get(key, version=version, store_name=any_store)
    assert ts.get(key, store_name=any_store).tolist() == [1] * 4


async def test_it_works_inside_a_running_loop_which_then_goes_on(any_store, key):
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    ts.put(key, "value", any_store)
    assert (asyncio.get_running_loop(), asyncio.current_task()) == (loop, task)
    assert await meshstore.get(key, store_name=any_store) == "value"


def test_threads_call_it_side_by_side(any_store, key):
    def round_trip(number):
        ts.put(f"{key}/{number}", torch.full((3,), number), any_store)
        return ts.get(f"{key}/{number}", store_name=any_store)[0].item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(round_trip, range(20))) == list(range(20))


def test_the_users_code_runs_on_the_calling_thread_and_may_call_the_store(any_store, key):
    """That thread has the CUDA stream that a copy must follow, and its modes."""

    class Probe:
        def state_dict(self):
            return {"count": 0}

        def load_state_dict(self, state):
            self.saw = (
                threading.current_thread(),
                torch.is_grad_enabled(),
                ts.exists(key, any_store),
            )

    ts.put_state_dict({"count": 1}, key, any_store)
    with torch.no_grad():
        ts.get_state_dict(key, probe := Probe(), store_name=any_store)
    assert probe.saw == (threading.current_thread(), False, True)


def test_a_warning_points_at_the_callers_line(any_store, key):
    ts.put_state_dict({"a": torch.ones(1)}, key, any_store)
    with warnings.catch_warnings(record=True, action="always") as seen:
        ts.get_state_dict(key, {"b": torch.ones(1)}, False, any_store)
    assert [each.filename for each in seen] == [__file__]


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGUSR1, SystemExit)]
)
def test_a_signal_ends_a_call_and_the_next_one_works(any_store, key, number, raised, monkeypatch):
    def leave(*_):
        raise SystemExit(1)

    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGUSR1: leave}
    before = signal.signal(number, handlers[number])
    try:
        # It goes to a thread other than the one that waits, as the kernel may choose.
        once_a_call_waits(monkeypatch, any_store, lambda: signal.raise_signal(number))
        with pytest.raises(raised):
            ts.wait(key, store_name=any_store)
        assert signal.getsignal(number) is handlers[number]
    finally:
        signal.signal(number, before)
    assert ts.put(key, 1, any_store) == ts.wait(key, store_name=any_store) == 1
