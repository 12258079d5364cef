"""The C kernel against the NumPy runner, and both against a list of every byte's address.

It imports no torch, so that `make test-sanitized` can run it under AddressSanitizer. Each buffer is
an allocation of its own, of just the size that is declared, so that one byte too many shows there.
"""

import ctypes
import itertools
import os
import platform
import random
import tempfile
import threading
from array import array
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshstore_core.copying import _kernel, engine, methods, numpy_runner
from meshstore_core.copying.arrays import table, wide_runs
from meshstore_core.copying.methods import LAYOUTS, METHODS, Chooser, Method
from meshstore_core.copying.plan import Buffers, Selection, Span
from meshstore_core.errors import InvalidValueError
from meshstore_core.memory import scratch
from support.waiting import wait_until

RUNNERS = [_kernel, numpy_runner]
EDGES = [-(2**63), -1, 0, 1, 2**31, 2**32, 2**62, 2**63 - 1]
WIDTHS = st.sampled_from([0, 1, 2, 3, 4, 8, 16, 63, 64, 65, 255, 256, 257, 700])
MIB = 1 << 20


def seeded(examples):
    if os.environ.get("MESHSTORE_TEST_EMULATED"):  # qemu runs Python many times slower
        examples //= 8
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def addresses(rows):
    """The buffer and offset of each selected byte, in order."""
    return [
        (buffer, start + byte)
        for first, buffers, offset, width, *dims in rows
        for buffer in range(first, first + buffers)
        for index in itertools.product(*map(range, dims[::2]))
        for start in [offset + sum(i * s for i, s in zip(index, dims[1::2], strict=True))]
        for byte in range(width)
    ]


@st.composite
def tables(draw, is_target=False):
    """A target's rows never share a byte. A source's may, and its strides may be 0."""
    dims, rows, free = draw(st.integers(1, 3)), [], 0
    for _ in range(draw(st.integers(1, 4))):
        width = reach = draw(WIDTHS)
        strided = []
        for _ in range(dims):
            count = draw(st.sampled_from([0, 1, 1, 1, 2, 2, 3, 3, 5]))
            stride = draw(st.integers(0, 70)) + reach * (is_target or draw(st.booleans()))
            strided.append((count, stride))
            reach += max(count - 1, 0) * stride
        offset = draw(st.integers(0, 70)) + free * is_target
        free = offset + reach
        strided = itertools.chain(*draw(st.permutations(strided)))
        rows.append([draw(st.integers(0, 2)), draw(st.integers(0, 2)), offset, width, *strided])
    return rows


def allocate(rows, seed):
    sizes = [0] * 4
    for buffer, offset in addresses(rows):
        sizes[buffer] = max(sizes[buffer], offset + 1)
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 256, size, np.uint8) for size in sizes]


def side(runner, rows, buffers, start):
    prepared, _ = runner.prepare(array("q", itertools.chain(*rows)).tobytes(), len(rows[0]))
    places = array("q", [n for each in buffers for n in (each.ctypes.data, each.nbytes)])
    return prepared, places.tobytes(), start


def run(runner, source, target, nbytes, threads=1, method=Method.MEMCPY, stop=None):
    sides = side(runner, *source), side(runner, *target)
    runner.copy(*sides, nbytes, threads, method, stop or bytearray(1))


def test_the_kernel_offers_every_method_that_the_processor_has():
    """A build that misses a feature still copies rightly, so no other test would notice."""
    can_stream = platform.machine() == "aarch64" or "avx2" in Path("/proc/cpuinfo").read_text()
    assert len(METHODS) == (4 if can_stream else 2)


@seeded(400)
@given(st.data(), tables(), tables(is_target=True), st.sampled_from(METHODS))
def test_the_nth_byte_goes_to_the_nth_byte_and_no_other_changes(data, source, target, method):
    origins, places = addresses(source), addresses(target)
    first, at = (data.draw(st.integers(0, len(each) // 3)) for each in (origins, places))
    most = min(len(origins) - first, len(places) - at)
    nbytes = most - data.draw(st.integers(0, most // 3))
    sources, expected = allocate(source, 1), allocate(target, 2)
    for (old, offset), (new, place) in zip(origins[first:], places[at : at + nbytes], strict=False):
        expected[new][place] = sources[old][offset]
    for runner in RUNNERS:
        targets = allocate(target, 2)
        run(runner, (source, sources, first), (target, targets, at), nbytes, 1, method)
        assert all(map(np.array_equal, targets, expected))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_share_a_copy_whose_runs_cross_their_slices(method, threads):
    source = np.random.default_rng(0).integers(0, 256, (3, 1501, 1200), np.uint8)
    wanted = source[:, :, 7:1106].transpose(1, 0, 2)
    rows = [[0, 1, 7, 1099, 1501, 1200, 3, 1501 * 1200]]
    for runner in RUNNERS:
        targets = [np.zeros(wanted.size // 19 + 3, np.uint8) for _ in range(19)]
        into = [[0, 19, 3, wanted.size // 19, 1, 0]]
        run(runner, (rows, [source], 0), (into, targets, 0), wanted.size, threads, method)
        assert np.array_equal(np.stack(targets)[:, 3:].ravel(), wanted.ravel())
        assert not np.stack(targets)[:, :3].any()


@pytest.mark.parametrize("width", [65_535, 65_536, 65_536 + 16_384 + 63, 200_001])
@pytest.mark.parametrize("lead", [0, 1, 63])
@pytest.mark.parametrize("method", METHODS)
def test_a_long_run_is_copied_whole_at_any_alignment(width, lead, method):
    source = np.random.default_rng(0).integers(0, 256, width + 5, np.uint8)
    target = np.zeros(width + 192, np.uint8)
    at = -target.ctypes.data % 64 + lead
    rows, into = [[0, 1, 5, width, 1, 0]], [[0, 1, at, width, 1, 0]]
    run(RUNNERS[0], (rows, [source], 0), (into, [target], 0), width, 1, method)
    assert np.array_equal(target, np.pad(source[5:], (at, len(target) - at - width)))


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)
@pytest.mark.parametrize("method", METHODS)
def test_a_trial_times_a_real_copy_and_eviction_loses_no_byte(method, layout):
    source, target = scratch(4 * MIB), scratch(4 * MIB)
    values = np.random.default_rng(0).integers(0, 256, 4 * MIB, np.uint8)
    source[:] = values
    assert methods._time_trial(method, layout, source, target) > 0
    _kernel.evict(target)
    wanted = values[layout.source_offset :]
    if layout.run_bytes:
        wanted = wanted.reshape(-1, 2, layout.run_bytes)[:, 0].ravel()
    margins = layout.target_offset, 4 * MIB - layout.target_offset - methods.TRIAL_BYTES
    assert np.array_equal(target, np.pad(wanted[: methods.TRIAL_BYTES], margins))


def outcome(runner, source, sources, target, targets, start, nbytes):
    targets = [each.copy() for each in targets]
    try:
        run(runner, (source, sources, start), (target, targets, 0), nbytes, 2, Method.STREAMED)
    except ValueError as error:
        return str(error), [each.tobytes() for each in targets]
    return None, [each.tobytes() for each in targets]


@seeded(600)
@given(tables(), tables(is_target=True), st.integers(0))
def test_hostile_rows_are_refused_alike_before_any_byte_moves(source, target, seed):
    chance, sources, targets = random.Random(seed), allocate(source, 1), allocate(target, 2)
    nbytes = min(len(addresses(source)), len(addresses(target)))
    is_source = chance.random() < 0.7
    for _ in range(chance.randint(1, 3)):
        row = chance.choice(source if is_source else target)
        column = chance.randrange(len(row))
        # Small changes to a target could make its rows overlap, which has no one right result.
        near = [row[column] + 1, row[column] + 64] if is_source and row[column] < 2**62 else []
        row[column] = chance.choice([e for e in EDGES if is_source or e not in (0, 1)] + near * 4)
    start = chance.choice([0] * 20 + EDGES)
    nbytes = chance.choice([nbytes] * 20 + [nbytes + 1, -1, 2**63 - 1])
    ours, theirs = (outcome(r, source, sources, target, targets, start, nbytes) for r in RUNNERS)
    assert ours == theirs
    if ours[0] is not None:
        assert ours[1] == [each.tobytes() for each in targets]


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_row_may_reach_its_buffers_last_byte_and_no_further(runner):
    rows, into = [[0, 2, 5, 3, 4, 10]], ([[0, 1, 0, 24, 1, 0]], [np.zeros(24, np.uint8)], 0)
    fitting = np.ones(38, np.uint8)
    for buffers in [fitting, np.ones(37, np.uint8)], [fitting]:
        with pytest.raises(ValueError, match="outside"):
            run(runner, (rows, buffers, 0), into, 24)
    assert not into[1][0].any()
    run(runner, (rows, [fitting, fitting], 0), into, 24)
    assert into[1][0].all()


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("size", "columns"), [(40, 6), (48, 5), (32, 4), (0, -2), (688, 86)])
def test_a_table_is_whole_rows(runner, size, columns):
    with pytest.raises(ValueError, match="whole rows"):
        runner.prepare(bytes(size), columns)


@pytest.mark.parametrize("runner", RUNNERS)
def test_another_thread_runs_meanwhile_and_can_stop_a_copy(runner):
    """The copy is of an exabyte, so it ends in no other way."""
    source, target, stop = np.ones(MIB, np.uint8), np.zeros(MIB, np.uint8), bytearray(1)
    rows = [[0, 1, 0, MIB, 1 << 40, 0]]
    sides = (rows, [source], 0), (rows, [target], 0)
    copying = threading.Thread(target=run, args=(runner, *sides, 1 << 60, 2, 0, stop), daemon=True)
    copying.start()
    wait_until(target.all)
    stop[0] = 1
    copying.join(60)
    assert not copying.is_alive()


def span_over(rows, buffers):
    places = [n for each in buffers for n in (each.ctypes.data, each.nbytes)]
    return Span(Selection.of(rows), Buffers(places, buffers))


@seeded(200)
@given(st.data(), tables())
def test_a_range_of_a_selection_can_be_sent_viewed_and_listed(data, rows):
    every, buffers = addresses(rows), allocate(rows, 1)
    start = data.draw(st.integers(0, len(every)))
    stop = min(len(every), start + data.draw(st.integers(0, 9) | st.integers(0, 9000)))
    whole = span_over(rows, buffers)
    sent = whole.selection.rows(start, stop)
    received = np.frombuffer(sent.cells, np.int64).reshape(-1, sent.columns).tolist()
    assert addresses(received)[sent.start : sent.stop] == every[start:stop]

    runs = zip(*(each.tolist() for each in wide_runs(sent, 1)), strict=True)
    listed = {
        at + n: (buffer, offset + n) for buffer, offset, size, at in runs for n in range(size)
    }
    assert listed == dict(enumerate(every[start:stop]))

    windows = whole.part(start, stop).windows(most=MIB)
    firsts = [ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in windows]
    viewed = [at + n for at, each in zip(firsts, windows, strict=True) for n in range(len(each))]
    assert viewed == [buffers[buffer].ctypes.data + offset for buffer, offset in every[start:stop]]
    assert (whole.part(start, stop).window() is not None) == (len(windows) == 1)


def test_a_window_is_checked_like_a_copy():
    for rows in [[0, 1, 1, 8]], [[1, 1, 0, 8]]:
        with pytest.raises(InvalidValueError, match="outside"):
            span_over(rows, [np.zeros(8, np.uint8)]).window()


@seeded(200)
@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 2, 4, 6, 12])), max_size=4))
def test_merging_dims_keeps_the_bytes_and_their_order(dims):
    counts, strides = np.array(dims, np.int64).reshape(1, -1, 2).transpose(2, 0, 1)
    merged = table(1, 2, np.array([5]), 2, counts, strides).tolist()
    assert addresses(merged) == addresses([[1, 2, 5, 2, *itertools.chain(*dims)]])
    assert merged[0][-2] == 1 or merged[0][-1] != merged[0][3]


# The choice of a method. A `Chooser` stands for a process.


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A host with a clock that stands still, whose trials take `seconds[method]`."""
    host = SimpleNamespace(now=1000.0, trials=0, seconds=[4.0, 3.0, 2.0, 1.0], meanwhile=None)

    def trial(method, *_):
        host.trials += 1
        if host.meanwhile:
            host.meanwhile()
        return host.seconds[method]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(methods, "METHODS", [Method(number) for number in range(4)])
    monkeypatch.setattr(methods, "_time_trial", trial)
    monkeypatch.setattr(methods, "time", SimpleNamespace(time=lambda: host.now))
    return host


@pytest.mark.parametrize("fastest", range(4))
def test_one_process_finds_the_fastest_method_and_the_others_take_its_word(host, fastest):
    host.seconds[fastest] = 0.5
    assert Chooser().best_method() == fastest
    host.trials, host.seconds = 0, [1.0] * 4
    assert Chooser().best_method() == fastest
    assert host.trials == 0


def test_a_busy_moment_does_not_fix_a_slow_choice_nor_spoil_a_good_one(host):
    first, second = Chooser(), Chooser()
    host.seconds = [5.0, 9.0, 9.0, 9.0]
    assert first.best_method() == second.best_method() == Method.MEMCPY
    host.now, host.seconds = host.now + 61, [4.0, 3.0, 1.0, 2.0]
    assert second.best_method() == Method.STREAMED
    host.trials = 0
    assert first.best_method() == Method.STREAMED
    assert host.trials == 0
    host.now, host.seconds = host.now + 601, [5.0, 9.0, 9.0, 9.0]
    assert first.best_method() == Method.STREAMED
    assert host.trials > 0


def test_a_process_neither_waits_for_a_measurement_nor_disturbs_it(host):
    other, answers = Chooser(), set()
    host.meanwhile = lambda: answers.add(other.best_method())
    assert Chooser().best_method() == Method.INTERLEAVED
    assert answers == {Method.STREAMED}
    host.now += 2
    assert other.best_method() == Method.INTERLEAVED
    assert host.trials == methods.ROUNDS * len(LAYOUTS) * 4


@pytest.mark.parametrize(
    "contents", [b"\xff", b'{"seconds":[[1', b'{"seconds":[[1]],"measurements":9,"due":1e99}']
)
def test_a_damaged_file_is_replaced(host, contents):
    methods.shared_path().write_bytes(contents)
    assert Chooser().best_method() == Method.INTERLEAVED
    host.trials = 0
    assert Chooser().best_method() == Method.INTERLEAVED
    assert host.trials == 0


def test_a_file_that_another_user_could_have_written_is_left_alone(host):
    assert Chooser().best_method() == Method.INTERLEAVED
    path = methods.shared_path()
    contents = path.read_bytes()
    path.parent.chmod(0o777)
    host.seconds[Method.PREFETCHED] = 0.1
    chooser = Chooser()
    assert chooser.best_method() == Method.PREFETCHED
    host.now, host.trials = host.now + 30, 0
    assert chooser.best_method() == Method.PREFETCHED
    assert host.trials == 0
    assert path.read_bytes() == contents


def test_a_large_copy_runs_on_the_method_that_this_processor_measures(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    chooser, used = Chooser(), []

    def copy(source, target, nbytes, threads, method, stop):
        used.append(method)
        _kernel.copy(source, target, nbytes, threads, method, stop)

    monkeypatch.setattr(engine, "best_method", chooser.best_method)
    monkeypatch.setattr(engine, "runner", SimpleNamespace(copy=copy))
    source = np.random.default_rng(0).integers(0, 256, 8 * MIB, np.uint8)
    for nbytes in 8 * MIB - 1, 8 * MIB:
        assert not methods.shared_path().exists()
        target = np.zeros(nbytes, np.uint8)
        spans = Span.of(source[:nbytes].data), Span.of(target.data)
        engine.copy_now(*spans, engine.method_for(nbytes))
        assert np.array_equal(target, source[:nbytes])
    timings = msgspec.json.decode(methods.shared_path().read_bytes(), type=methods.Timings)
    assert used == [Method.PREFETCHED, timings.fastest()]
