"""A run is its folder: rollbacks, the lease, the best steps, and what a crash leaves."""

import contextlib
import errno
import gc
import json
import logging
import os
import random
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

import meshstore.sync as ts
from meshstore._jobs.checkpoints import writer
from meshstore._tensors.checkpoint_files import bucket_save, disk_save, lease, series, writing
from meshstore_core.storage import location_of
from meshstore_core.storage.cloud import CloudPath
from meshstore_core.storage.local import LocalPath
from support.buckets import bucket, s3_server
from support.checkpoints import command, flip_bit

__all__ = ["bucket", "command", "s3_server"]  # fixtures

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*(more slowly|its save has not updated)"
)


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    is_remote = request.param == "s3"
    return location_of(request.getfixturevalue("bucket") if is_remote else tmp_path) / "run"


@pytest.fixture
def opened(root, any_store):
    return partial(ts.Checkpointer, str(root), store_name=any_store)


def state_of(value):
    return {"w": torch.full((10,), float(value)), "value": value}


def restore(checkpoints, step=None):
    state = state_of(-1)
    step = checkpoints.restore(state, step)
    assert state["w"].tolist() == [state["value"]] * 10
    return step, state["value"]


def save(checkpoints, *steps, added=0):
    for step in steps:
        checkpoints.save(step, state_of(step + added))
    checkpoints.wait()


def aside(checkpoints):
    return [saved.step for saved in checkpoints.set_aside()]


def test_a_rollback_sticks_and_can_be_undone(opened):
    with opened() as checkpoints:
        save(checkpoints, 100, 200, 220, 400)
    with opened(keep=3) as reader:
        assert restore(reader, 200) == (200, 200)
    with opened(keep=3) as checkpoints:
        assert restore(checkpoints) == (400, 400) and aside(checkpoints) == []
        restore(checkpoints, 200)
        save(checkpoints, 210, added=1)
        assert checkpoints.steps() == [100, 200, 210]
        save(checkpoints, 220, 230, 240, added=1)
    with opened(keep=3) as checkpoints:
        assert restore(checkpoints) == (240, 241)
        assert (checkpoints.steps(), aside(checkpoints)) == ([220, 230, 240], [220, 400])
        checkpoints.bring_back(220)
        assert restore(checkpoints) == (220, 220)
        assert aside(checkpoints) == [400, 220, 230, 240]
        checkpoints.delete_set_aside(230)
        with pytest.raises(ts.CheckpointNotFoundError, match=r"it has \[400, 220, 240\]"):
            checkpoints.bring_back(230)
        checkpoints.delete_set_aside()
    assert (checkpoints.steps(), aside(checkpoints)) == ([220], [])


def test_a_rollback_takes_out_a_step_whose_write_failed_after_its_commit(opened, monkeypatch):
    save_step = writer.save_step

    async def failing(*args, **options):
        await save_step(*args, **options)
        raise ts.StoreError("the index was refused")

    with opened() as checkpoints:
        save(checkpoints, 10)
        with monkeypatch.context() as patch, pytest.raises(ts.StoreError, match="refused"):
            patch.setattr(writer, "save_step", failing)
            save(checkpoints, 20)
        restore(checkpoints, 10)
        save(checkpoints, 15)
    assert (checkpoints.steps(), aside(checkpoints)) == ([10, 15], [20])


def test_bring_back_takes_the_same_step_however_often_it_is_cut_short(opened, root, monkeypatch):
    faults = Faults(monkeypatch)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)
    with opened() as checkpoints:
        save(checkpoints, 1, 2)
        restore(checkpoints, 1)
        save(checkpoints, 2, added=10)
        for changes in range(100):
            faults.countdown = changes
            with contextlib.suppress(ts.DiskError):
                checkpoints.bring_back(2)
                break
        faults.countdown = None
        assert (restore(checkpoints), aside(checkpoints)) == ((2, 2), [2])


def test_a_step_can_be_saved_where_bring_back_was_cut_short(any_store, bucket, monkeypatch):
    copy_to = CloudPath.copy_to

    def failing(file, target):
        if file.name == "meshstore.json":
            raise OSError(errno.EACCES, "the storage is gone")
        copy_to(file, target)

    with ts.Checkpointer(bucket, store_name=any_store) as checkpoints:
        save(checkpoints, 2, 1)
        with monkeypatch.context() as patch, pytest.raises(ts.DiskError):
            patch.setattr(CloudPath, "copy_to", failing)
            checkpoints.bring_back(2)
        save(checkpoints, 2, added=1)
        assert restore(checkpoints) == (2, 3)


def test_a_deletion_of_set_aside_steps_that_was_cut_short_can_be_repeated(
    opened, root, monkeypatch
):
    def refuse(*_, **__):
        raise OSError(errno.EACCES, "the storage is gone")

    with opened() as checkpoints:
        save(checkpoints, 400, 210)
        with monkeypatch.context() as patch, pytest.raises(ts.DiskError):
            patch.setattr(series, "finish_removal", refuse)  # once the manifest has gone
            checkpoints.delete_set_aside()
        checkpoints.delete_set_aside()
    assert root.names() == ["step-210"]


def test_reading_part_of_an_old_step_is_no_rollback(any_store, tmp_path):
    with ts.Checkpointer(tmp_path, store_name=any_store) as checkpoints:
        save(checkpoints, 1, 2)
        checkpoints.restore({"w": torch.zeros(10)}, 1)  # as for a reference model
        save(checkpoints, 3)
    assert checkpoints.steps() == [1, 2, 3]


def test_the_best_steps_stay_beside_the_newest_across_jobs(opened):
    losses = {1: 0.9, 2: 0.2, 3: float("nan"), 4: 0.5, 5: torch.tensor(0.1), 6: None, 7: 0.8}
    for steps in [1, 2, 3, 4], [5, 6, 7]:
        with opened(keep_best=2) as checkpoints:
            for step in steps:
                checkpoints.save(step, state_of(step), metric=losses[step])
                if step == 2:  # again, as on a signal
                    checkpoints.save(step, state_of(step))
    assert [saved.step for saved in checkpoints.history()] == [2, 5, 7]
    assert [(report.step, report.nbytes) for report in checkpoints.reports] == [
        (step, 40) for step in (5, 6, 7)
    ]
    with opened() as lowest, opened(best="max") as highest:
        assert (restore(lowest, "best"), restore(highest, "best")) == ((5, 5), (7, 7))
        with pytest.raises(ts.InvalidValueError, match="is for a step of the run"):
            lowest.export(lowest.history()[0].path, "w")
        with pytest.raises(ts.InvalidTypeError, match="one number"):
            lowest.save(8, state_of(8), metric=torch.ones(2))


def test_the_best_step_stays_although_a_resumed_job_saves_it_again(any_store, tmp_path):
    opened = partial(ts.Checkpointer, tmp_path, store_name=any_store, keep_best=1)
    with opened() as checkpoints:
        checkpoints.save(1, state_of(1), metric=0.1)
    with opened() as checkpoints:
        save(checkpoints, restore(checkpoints)[0])  # as on a signal
        checkpoints.save(2, state_of(2), metric=0.9)
    assert [(saved.step, saved.metric) for saved in checkpoints.history()] == [(1, 0.1), (2, 0.9)]


def test_of_equally_good_steps_the_newer_is_the_best(any_store, tmp_path):
    with ts.Checkpointer(tmp_path, store_name=any_store, keep_best=1) as checkpoints:
        for step, loss in enumerate([0.5, 0.5, 0.9]):
            checkpoints.save(step, state_of(step), metric=loss)
        assert restore(checkpoints, "best") == (1, 1)
    assert checkpoints.steps() == [1, 2]


def edit_lease(root, **changes):
    for name in (root / ".meshstore").names():
        if name.startswith("lease-"):
            file = root / ".meshstore" / name
            file.read_into(0, [memoryview(data := bytearray(file.info().size))])
            file.put(json.dumps(json.loads(data) | changes).encode())


def test_a_job_on_another_host_is_refused_while_the_first_beats_and_then_takes_over(
    opened, root, monkeypatch
):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    with pytest.raises(ts.CheckpointError, match="another job took"), opened() as first:
        save(first, 1)
        monkeypatch.setattr(lease, "_pid_space", lambda: "another host")
        with opened() as second:
            with pytest.raises(ts.CheckpointError, match=f"process {os.getpid()} on"):
                save(second, 2)
            with first._writer.lease._lock:  # so the first job is frozen
                monkeypatch.setattr(lease, "STALE_SECONDS", 0.5)
                save(second, 2)
        save(first, 3)
    assert first.steps() == [1, 2]


@pytest.mark.parametrize("holder", [os.getpid, os.getppid])
def test_a_lease_that_a_live_process_could_not_give_up_is_taken_over(
    opened, root, monkeypatch, holder
):
    faults = Faults(monkeypatch)
    with opened() as checkpoints:
        save(checkpoints, 1)
        faults.countdown = 0
    faults.countdown = None
    if holder is os.getppid:
        edit_lease(root, pid=holder(), started=lease._start_of(holder()), is_finishing=True)
        monkeypatch.setattr(lease, "STALE_SECONDS", 0.3)
    with opened() as checkpoints:
        save(checkpoints, 2)
    assert checkpoints.steps() == [1, 2]


def test_a_job_that_froze_in_a_write_replaces_no_step_of_its_successor(opened, monkeypatch):
    is_frozen, wakes, commit = threading.Event(), threading.Event(), writing._commit

    def freezing(*args):
        if not is_frozen.is_set():
            is_frozen.set()
            wakes.wait(30)
        commit(*args)

    monkeypatch.setattr(writing, "_commit", freezing)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.3)
    with contextlib.suppress(ts.StoreError), opened() as first:
        first.save(2, state_of(2))
        assert is_frozen.wait(30)
        monkeypatch.setattr(lease, "_pid_space", lambda: "another host")
        monkeypatch.setattr(bucket_save, "_running", set())
        with opened() as second:
            save(second, 1, added=10)
        wakes.set()
    assert first.steps() == [1]


def test_a_restart_waits_for_the_last_write_of_a_job_that_has_ended(opened, monkeypatch, caplog):
    gate, save_step = threading.Event(), writer.save_step
    monkeypatch.setattr(writer, "save_step", lambda *a, **k: gate.wait() and save_step(*a, **k))
    monkeypatch.setattr(lease.logger, "warning", lambda *_: gate.set())
    try:
        opened().save(1, state_of(1))  # and nobody closes it
        gc.collect()  # as the end of its process would
        with opened() as checkpoints:
            assert restore(checkpoints) == (1, 1) and gate.is_set()
            save(checkpoints, 2)
    finally:
        gate.set()


@pytest.mark.parametrize("error", [None, SystemExit(143)])
def test_a_restart_waits_for_a_job_that_is_closing(any_store, tmp_path, monkeypatch, error):
    gate, is_waiting, save_step = threading.Event(), threading.Event(), writer.save_step
    monkeypatch.setattr(writer, "save_step", lambda *a, **k: gate.wait() and save_step(*a, **k))
    monkeypatch.setattr(lease.logger, "warning", lambda *_: gate.set())
    first = ts.Checkpointer(tmp_path, store_name=any_store)
    first.save(1, state_of(1))
    drain = first._writer.drain
    first._writer.drain = lambda: is_waiting.set() or drain()
    closing = threading.Thread(target=first.__exit__, args=(None, error, None))
    closing.start()
    try:
        with ts.Checkpointer(tmp_path, store_name=any_store) as second:
            assert is_waiting.wait(30) and restore(second) == (1, 1)
    finally:
        gate.set()
        closing.join()


def test_a_reader_finds_a_step_although_the_writer_replaces_each_as_it_looks(opened, monkeypatch):
    is_committed, reader_thread, moves = series.is_committed, threading.current_thread(), [2, 3, 4]

    def slowly(folder):
        if moves and threading.current_thread() is reader_thread:
            save(trainer, moves.pop(0))
        return is_committed(folder)

    with opened(keep=1) as trainer, opened() as reader:
        save(trainer, 1)
        monkeypatch.setattr(series, "is_committed", slowly)
        assert restore(reader) == (4, 4)


def test_the_requests_of_a_save_do_not_grow_with_the_steps_kept(opened, root, monkeypatch):
    calls = []

    def counted(method):
        return lambda *args, **options: calls.append(1) or method(*args, **options)

    def requests_of_a_job(first_step):
        calls.clear()
        with opened(keep=2, keep_every=1) as checkpoints:
            save(checkpoints, first_step, first_step + 1)
        return len(calls)

    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)
    for name in "info", "children", "names", "read_into", "put", "delete":
        monkeypatch.setattr(type(root), name, counted(getattr(type(root), name)))
    monkeypatch.setattr(series, "is_committed", counted(series.is_committed))
    requests_of_a_job(100)
    with_few = requests_of_a_job(102)
    for step in range(60):
        (root / f"step-{step}" / "meshstore.json").put(b"{}")
    assert requests_of_a_job(104) <= with_few + 5


async def test_finished_runs_give_their_room_in_a_standing_store_to_others(new_store, tmp_path):
    store = await new_store(1, capacity="8MiB")
    for run in range(5):
        with ts.Checkpointer(tmp_path / f"run-{run}", store_name=store) as checkpoints:
            checkpoints.save(1, {"w": torch.zeros(700_000)})
    assert all("/run-" in key for key in ts.keys(store_name=store))
    ts.put("weights", torch.zeros(1_900_000), store)
    assert ts.keys(store_name=store) == ["weights"]


def test_a_link_to_nowhere_is_no_new_run(any_store, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    for path in tmp_path / "link", tmp_path / "link" / "run":
        with pytest.raises(ts.DiskError, match="is a link to"):
            ts.Checkpointer(path, store_name=any_store)


def test_a_flipped_format_number_costs_one_step_and_the_commands_show_it(
    any_store, tmp_path, command
):
    folder = tmp_path / "run"
    with ts.Checkpointer(folder, store_name=any_store) as checkpoints:
        for step in 1, 9, 2, 3:
            checkpoints.save(step, state_of(step), metric=step / 4)
    assert command("verify", folder)[0] == 0
    assert command("convert", folder, tmp_path / "newest")[0] == 0
    assert command("diff", folder / "step-3", tmp_path / "newest")[0] == 0
    steps = json.loads(command("inspect", folder, "--json")[1])["steps"]
    assert [(s["step"], s["metric"], s["is_set_aside"]) for s in steps] == [
        (1, 0.25, False), (2, 0.5, False), (3, 0.75, False), (9, 2.25, True),
    ]  # fmt: skip
    manifest = folder / "step-3" / "meshstore.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 9'))
    flip_bit(next((folder / "step-1").glob("*.safetensors")), -1)
    code, output = command("verify", folder)[:2]
    assert code == 1 and output.count("DAMAGED") == 2
    reader = ts.Checkpointer(folder, store_name=any_store)
    with reader, pytest.warns(RuntimeWarning, match="step 3 was skipped"):
        assert restore(reader) == (2, 2)


def test_verify_passes_no_run_with_a_step_that_it_did_not_read(any_store, tmp_path, command):
    with ts.Checkpointer(tmp_path / "run", store_name=any_store) as checkpoints:
        for step in 1, 2:
            checkpoints.save(step, state_of(step))
    (tmp_path / "run/step-2/meshstore.json").unlink()
    code, output = command("verify", tmp_path / "run")
    assert (code, output.count("OK"), output.count("DAMAGED")) == (1, 1, 1)
    assert "step-2 holds weights but no meshstore.json" in output
    (tmp_path / "unwritten/step-1").mkdir(parents=True)
    code, output = command("verify", tmp_path / "unwritten", "--json")
    assert code == 1 and '"ok": false' in output


def test_a_handler_is_installed_only_on_request_and_time_is_counted_from_the_last_save(
    any_store, tmp_path, monkeypatch, caplog
):
    heard, opened = [], partial(ts.Checkpointer, tmp_path, store_name=any_store)
    before = signal.signal(signal.SIGUSR1, own := lambda *_: heard.append(1))
    try:
        with opened() as checkpoints:
            save(checkpoints, 1)
            assert signal.getsignal(signal.SIGUSR1) is own and not checkpoints.should_save()
        with opened(signals=[signal.SIGUSR1], minutes=30) as checkpoints:
            assert not checkpoints.should_save()
            checkpoints._triggers._last_save -= 1800
            assert checkpoints.should_save() and not checkpoints.preempted
            signal.raise_signal(signal.SIGUSR1)  # between the question and the save
            with caplog.at_level(logging.INFO, "meshstore"):
                save(checkpoints, 2)
            assert checkpoints.should_save() and checkpoints.preempted and heard == [1]
            save(checkpoints, 3)
            assert not checkpoints.should_save()
        assert signal.getsignal(signal.SIGUSR1) is own
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert any("step 2: stalled" in line and "40 bytes" in line for line in caplog.messages)


# A plain model of the folder, against random saves, rollbacks, crashes and faults.


class Faults:
    """Makes every change to storage fail, from the n-th on. Nothing then runs, as after a kill."""

    def __init__(self, monkeypatch):
        self.countdown = None
        changes = [(CloudPath, ["put", "put_unless_changed", "delete", "copy_to"])]
        changes += [(LocalPath, ["put", "delete"]), (Path, ["rename"]), (os, ["rename"])]
        for owner, names in [*changes, (disk_save, ["_exchange"]), (shutil, ["rmtree"])]:
            for name in names:
                monkeypatch.setattr(owner, name, self.guarded(getattr(owner, name)))

    def guarded(self, change):
        def call(*args, **options):
            if self.countdown is not None:
                self.countdown -= 1
                if self.countdown < 0 and options.get("ignore_errors"):
                    return None
                if self.countdown < 0:
                    raise OSError(errno.EACCES, "the storage is gone")
            return change(*args, **options)

        return call


class Model:
    def __init__(self):
        self.steps, self.aside, self.parent = {}, set(), None

    def after_save(self, step, value, keep):
        """Return the run's steps once this save has ended, and those that it sets aside."""
        last = step if self.parent is None else min(step, self.parent)
        line = {n: v for n, v in self.steps.items() if n <= last} | {step: value}
        later = {(n, v) for n, v in self.steps.items() if n > last}
        return dict(sorted(line.items())[-keep:]), later


@pytest.mark.parametrize("seed", range(int(os.environ.get("MESHSTORE_TEST_SEEDS", 1))))
def test_no_confirmed_step_is_lost_and_no_abandoned_one_comes_back(
    opened, root, any_store, key, monkeypatch, seed
):
    chance, faults, model, keep = random.Random(seed), Faults(monkeypatch), Model(), 3
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)

    def look():
        """What a second job finds, in the run and set aside."""
        if chance.random() < 0.5:
            ts.delete_batch(ts.keys(store_name=any_store), store_name=any_store)
        with opened() as reader:
            steps = dict(restore(reader, step) for step in reader.steps())
            assert restore(reader) == max(steps.items(), default=(None, -1))
            found = set()
            for saved in reader.set_aside():
                ts.load(saved.path, key, store_name=any_store)
                found.add((saved.step, ts.get(key, entry="value", store_name=any_store)))
        return steps, found

    job, step = opened(keep=keep), 0
    for value in range(10 if root.is_remote else 60):
        if model.steps and chance.random() < 0.4:
            step = model.parent = chance.choice(list(model.steps))
            assert restore(job, step) == (step, model.steps[step])
        step += chance.randint(1, 2)
        expected, later = model.after_save(step, value, keep)
        fate = chance.choice(["written", "fault", "crash"])
        job._writer.lease.acquire()
        faults.countdown = None if fate == "written" else chance.randrange(14)
        is_confirmed = False
        try:
            job.save(step, state_of(value))
            job.wait()
            is_confirmed = True
        except ts.DiskError:
            assert fate != "written"
        if fate == "crash":
            try:
                job.close()
            except ts.DiskError:
                assert not is_confirmed
            faults.countdown = None
            edit_lease(root, started="another process with this pid")
            job = opened(keep=keep)
        else:
            faults.countdown = None
            job.wait()  # a save that has returned gets written once the storage is back
            is_confirmed = True
            with opened() as rival, pytest.raises(ts.CheckpointError, match="another job saves"):
                save(rival, 1000)

        steps, found_aside = look()
        has_rolled_back = later <= found_aside
        if is_confirmed or steps.get(step) == value:
            assert has_rolled_back and max(steps) == step and expected.items() <= steps.items()
            assert fate != "written" or steps == expected
        else:  # a rollback has happened for all its steps or for none
            assert steps.items() == model.steps.items() - (later if has_rolled_back else set())
        assert steps.items() <= {*model.steps.items(), (step, value)}
        assert not steps.items() & found_aside
        assert found_aside == model.aside | (later if has_rolled_back else set())
        model.steps, model.aside, model.parent = steps, found_aside, None
        if fate == "crash":
            model.parent = restore(job)[0]
            step = model.parent or 0
        if len(found_aside) > 3:
            job.delete_set_aside()
            model.aside = set()
    job.close()
