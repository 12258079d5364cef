"""`Checkpointer` in one process: steps, retention, failures, and what a state may hold."""

import asyncio
import copy
import os
import random
import shutil
import threading
import time
import warnings
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import meshstore.sync as ts
from meshstore._jobs.checkpoints import writer
from meshstore._tensors.checkpoint_files.run_folder import RunFolder
from support.forked import Script

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def opened(folder, any_store):
    return partial(ts.Checkpointer, folder, store_name=any_store)


@pytest.fixture
def forget(any_store):
    """Empties the store's memory, as a new job's would be."""
    return lambda: ts.delete_batch(ts.keys(store_name=any_store), store_name=any_store)


@pytest.fixture
def slow_disk(monkeypatch):
    """Writes wait until this event is set."""
    gate, save_step = threading.Event(), writer.save_step

    async def held(*args, **options):
        deadline = time.monotonic() + 60  # so that a test which fails before it sets this ends
        while not gate.is_set() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        return await save_step(*args, **options)

    monkeypatch.setattr(writer, "save_step", held)
    yield gate
    gate.set()


def open_once_waited_for(checkpoints, gate):
    """Set `gate` when a call starts to wait for a write, so that the call is sure to be held up."""
    condition = checkpoints._writer._changed
    wait = condition.wait

    def open_and_wait(*args):
        gate.set()
        return wait(*args)

    condition.wait = open_and_wait


def state_at(step):
    return {"w": torch.full((100,), float(step)), "step": step}


def saved(opened, *steps, **options):
    with opened(**options) as checkpoints:
        for step in steps:
            checkpoints.save(step, state_at(step))
            checkpoints.wait()
        return checkpoints.steps()


def restored(opened, step=None):
    state = state_at(-1)
    with opened() as checkpoints:
        step = checkpoints.restore(state, step)
    assert state["w"].tolist() == [state["step"]] * 100
    return step, state["step"]


def flip_a_bit(step_folder):
    file = next(step_folder.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"\1")


def trainer(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    model.unused = nn.Parameter(torch.randn(3))
    groups = [
        {"params": model[1].parameters(), "lr": 0.3},
        {"params": [model[0].weight, model.unused]},
    ]
    optimizer = torch.optim.AdamW(groups)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]),
        "random": [
            torch.Generator().manual_seed(seed),
            random.Random(seed),
            np.random.default_rng(seed),
        ],
        "log": {"losses": [], "seen": Counter()},
    }


def train(state, steps):
    for _ in range(steps):
        by_torch, by_python, by_numpy = state["random"]
        tokens = torch.randint(9, (5,), generator=by_torch)
        loss = state["model"](tokens).square().mean() * by_python.random() * by_numpy.random()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["schedule"].step()
        state["log"]["losses"].append({"loss": loss.item()})
        state["log"]["seen"].update(tokens.tolist())
    return copy.deepcopy(state["log"])


@pytest.mark.parametrize("source", ["memory", "disk"])
def test_stateful_objects_and_plain_values_go_on_exactly_as_they_would_have(opened, forget, source):
    state = trainer(0)
    train(state, 3)
    with opened() as checkpoints:
        assert checkpoints.restore(state) is None
        checkpoints.save(3, state)
        expected = train(state, 4)  # while it is being written
    if source == "disk":
        forget()
    state = trainer(1)
    log = state["log"]
    with opened() as checkpoints:
        assert checkpoints.restore(state) == 3
    assert state["log"] is log and state["model"].unused not in state["optimizer"].state
    assert train(state, 4) == expected


def test_a_step_is_an_ordinary_checkpoint_with_the_models_own_names(opened, folder, any_store, key):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    expected = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2)).backward()
    model[1] = torch.compile(model[1], backend="eager")
    with opened() as checkpoints:
        checkpoints.save(
            8, {"model": torch.compile(model, backend="eager"), "optimizer": optimizer}
        )
    found = {}
    for file in (folder / "step-8").glob("*.safetensors"):
        found |= load_file(file)
    torch.testing.assert_close(found, {f"model.{name}": each for name, each in expected.items()})
    ts.load(folder / "step-8", key, store_name=any_store)
    [group] = ts.get(key, entry="optimizer.param_groups", store_name=any_store)
    assert group["params"] == list(expected)


def test_an_optimizer_over_several_modules_and_a_bare_parameter(opened, forget):
    def new():
        actor, critic, scale = nn.Linear(2, 2), nn.Linear(2, 2), nn.Parameter(torch.randn(1))
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), scale])
        return {"actor": actor, "critic": critic, "scale": scale, "optimizer": optimizer}

    state, other = new(), new()
    (state["critic"](state["actor"](torch.ones(2))) * state["scale"]).sum().backward()
    state["optimizer"].step()
    with opened() as checkpoints:
        checkpoints.save(1, state)
        checkpoints.wait()
        forget()
        checkpoints.restore(other)
    assert torch.equal(other["scale"], state["scale"])
    found, expected = (each["optimizer"].state_dict()["state"] for each in (other, state))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_old_steps_are_deleted_and_nothing_else_in_the_folder_is(opened, folder):
    (folder / "step-1").mkdir(parents=True)  # these are the user's own
    (folder / "step-1" / "notes.txt").write_text("mine")
    (folder / "step-02").mkdir()
    (folder / "log.txt").write_text("mine")
    assert saved(opened, 2, 5, 6, 10, 11, 12, keep=2, keep_every=5) == [5, 10, 11, 12]
    names = {"step-1", "step-02", "log.txt", "step-5", "step-10", "step-11", "step-12"}
    assert {each.name for each in folder.iterdir()} == names
    assert restored(opened) == (12, 12)
    assert restored(opened, 5) == (5, 5)
    with pytest.raises(ts.CheckpointNotFoundError, match=r"no step 6; it has \[5, 10, 11, 12\]"):
        restored(opened, 6)


def test_a_damaged_step_is_skipped_with_a_warning_and_then_set_aside(opened, folder, forget):
    saved(opened, 1, 2, 3)
    forget()
    flip_a_bit(folder / "step-3")
    next((folder / "step-2").glob("*.safetensors")).unlink()
    with pytest.raises(ts.CheckpointError, match="step-3"):
        restored(opened, 3)
    with opened(keep=2) as checkpoints:
        with pytest.warns(
            RuntimeWarning, match="step [23] was skipped, and step 1 restored"
        ) as seen:
            assert checkpoints.restore(state := state_at(0)) == state["step"] == 1
        assert len(seen) == 2
        checkpoints.save(4, state_at(4))
    assert checkpoints.steps() == [1, 4]
    assert [each.step for each in checkpoints.set_aside()] == [2, 3]


def test_a_run_whose_steps_are_all_damaged_does_not_start_afresh(opened, folder, forget):
    saved(opened, 1)
    forget()
    flip_a_bit(folder / "step-1")
    with pytest.raises(ts.CheckpointError, match=r"every step in .* is damaged"):
        restored(opened)


def test_memory_serves_a_step_that_the_disk_has_damaged(opened, folder):
    saved(opened, 1)
    flip_a_bit(folder / "step-1")
    assert restored(opened) == (1, 1)


def test_memory_does_not_bring_back_a_step_that_was_removed_or_replaced(opened, folder, tmp_path):
    saved(opened, 1, 2)
    shutil.move(folder / "step-2", tmp_path)
    assert restored(opened) == (1, 1)
    shutil.copytree(folder / "step-1", folder / "step-2")
    assert restored(opened) == (2, 1)
    shutil.rmtree(folder)
    assert restored(opened) == (None, -1)


def test_memory_does_not_undo_an_edit_of_a_step(opened, folder, any_store, key):
    saved(opened, 100)
    ts.load(folder / "step-100", key, store_name=any_store)
    state = ts.get_state_dict(key, store_name=any_store)
    state.update(state_at(7))
    ts.put_state_dict(state, key, store_name=any_store)
    ts.save(key, folder / "step-100", store_name=any_store)
    assert restored(opened) == (100, 7)


def test_a_pending_step_is_written_before_an_exception_leaves_the_block(opened, slow_disk, forget):
    with pytest.raises(ZeroDivisionError), opened() as checkpoints:
        checkpoints.save(1, state_at(1))
        open_once_waited_for(checkpoints, slow_disk)
        raise ZeroDivisionError
    forget()
    assert restored(opened) == (1, 1)


def test_a_job_that_only_restores_writes_nothing_and_a_second_saver_is_refused(
    opened, folder, slow_disk
):
    def listing():
        files = [path for path in folder.rglob("*") if ".meshstore" not in path.parts]
        return {path: path.stat().st_mtime_ns for path in files}

    slow_disk.set()
    with opened() as checkpoints:
        checkpoints.save(1, state_at(1))
        checkpoints.wait()
        slow_disk.clear()
        checkpoints.save(2, state_at(2))
        before = listing()
        assert restored(opened) == (1, 1) and listing() == before
        with (
            opened() as rival,
            pytest.raises(ts.CheckpointError, match=f"process {os.getpid()} on"),
        ):
            rival.save(3, state_at(3))
        slow_disk.set()
    assert saved(opened, 3) == [1, 2, 3]


def test_a_step_that_has_lost_its_manifest_is_named(opened, folder, forget):
    saved(opened, 1, 2)
    forget()
    (folder / "step-2" / "meshstore.json").unlink()
    with pytest.warns(RuntimeWarning, match="step-2 holds weights but no meshstore.json"):
        assert restored(opened) == (1, 1)
    (folder / "step-1" / "meshstore.json").unlink()
    with pytest.raises(ts.CheckpointError, match="every step in"):
        restored(opened)


def test_an_optimizers_groups_keep_their_settings_in_another_order(opened):
    def new(order, rates):
        model = nn.Linear(2, 2)
        groups = [
            {"params": [p], "lr": lr} for p, lr in zip(model.parameters(), rates, strict=True)
        ]
        return {"model": model, "optimizer": torch.optim.SGD(groups[::order])}

    with opened() as checkpoints:
        checkpoints.save(1, new(1, [0.25, 0.5]))
        checkpoints.restore(state := new(-1, [1, 1]))
    assert [group["lr"] for group in state["optimizer"].param_groups] == [0.5, 0.25]


def test_arrays_are_filled_and_what_could_not_be_is_refused(opened):
    class Marking:
        def state_dict(self):
            return {"position": ts.PerRank(1)}

        def load_state_dict(self, state): ...

    model, table, counts = nn.Linear(1, 1), torch.zeros(2), np.zeros(2)
    with opened(allow_pickle=True) as checkpoints:
        checkpoints.save(1, {"t": {(0, 1): torch.ones(2)}, "n": np.ones(2)})
        checkpoints.restore({"t": {(0, 1): table}, "n": counts})
        assert table.tolist() == counts.tolist() == [1, 1]
        for hidden in (SimpleNamespace(m=model), {0.9: model}, [SimpleNamespace(p=model.bias)]):
            with pytest.raises(TypeError, match="contains a parameter or a stateful object"):
                checkpoints.save(2, {"t": hidden})
            with pytest.raises(TypeError, match="contains a parameter or a stateful object"):
                checkpoints.restore({"t": hidden})
        with pytest.raises(TypeError, match="PerRank inside its state_dict"):
            checkpoints.save(2, {"app": Marking()})


def test_a_slow_disk_holds_the_loop_back_with_one_warning(opened, slow_disk, any_store):
    used = []
    with opened() as checkpoints:
        checkpoints.save(1, state_at(1))
        checkpoints.save(2, state_at(2))
        open_once_waited_for(checkpoints, slow_disk)
        with pytest.warns(RuntimeWarning, match="more slowly") as seen:
            for step in range(3, 9):
                checkpoints.save(step, state_at(step))
                used.append(len(ts.keys("checkpoints", store_name=any_store)))
                assert slow_disk.is_set()
    assert len(seen) == 1 and max(used) == 2
    assert checkpoints.steps() == list(range(1, 9))


@pytest.mark.parametrize("call", ["save", "wait", "restore", "close"])
def test_a_failed_write_is_raised_costs_no_old_step_and_is_tried_again(opened, folder, call):
    arguments = {"save": (3, state_at(3)), "restore": (state_at(0),)}.get(call, ())
    saved(opened, 1)
    (folder / "step-2").write_text("in the way")
    with opened(keep=1) as checkpoints:
        checkpoints.save(2, state_at(2))
        for thread in threading.enumerate():
            if thread.name == "meshstore-checkpoint":
                thread.join()
        with pytest.raises(ts.StoreError, match="step 2 could not be written"):
            getattr(checkpoints, call)(*arguments)
        assert checkpoints.steps() == [1]
        if call == "close":
            return
        assert checkpoints.restore(state_at(0)) == 1
        with pytest.raises(ts.StoreError, match="step 2 could not be written"):
            checkpoints.wait()
        (folder / "step-2").unlink()
    assert checkpoints.steps() == [2] and restored(opened) == (2, 2)


@pytest.mark.parametrize(("edit", "steps"), [("delete_set_aside", [1, 2]), ("bring_back", [1, 9])])
def test_a_failed_step_is_tried_again_unless_another_is_brought_back(opened, folder, edit, steps):
    saved(opened, 9, 1)
    (folder / "step-2").write_text("in the way")
    with opened() as checkpoints:
        checkpoints.save(2, state_at(2))
        with pytest.raises(ts.StoreError, match="step 2 could not be written"):
            checkpoints.wait()
        (folder / "step-2").unlink()
        getattr(checkpoints, edit)(9)
    assert checkpoints.steps() == steps


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_during_close_costs_no_step(folder, slow_disk, interrupt):
    def interrupt_once(*_):
        del condition.wait
        open_once_waited_for(checkpoints, slow_disk)
        raise interrupt

    with pytest.raises(interrupt), ts.Checkpointer(folder) as checkpoints:  # with its own store
        checkpoints.save(1, state_at(1))
        condition = checkpoints._writer._changed
        condition.wait = interrupt_once
    assert checkpoints.steps() == [1]


def test_a_second_interrupt_costs_no_step(folder, slow_disk):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ts.Checkpointer(folder) as checkpoints:
        checkpoints.save(1, state_at(1))
        checkpoints._writer._changed.wait = interrupt
    del checkpoints._writer._changed.wait
    slow_disk.set()
    checkpoints._writer.drain()  # as Python does before it exits
    checkpoints._hosting.close()
    assert checkpoints.steps() == [1]


def test_an_interrupt_while_the_keeper_is_told_leaves_no_endless_wait(opened):
    def interrupt_once(_):
        checkpoints._writer._tell_keeper = lambda _: None
        raise KeyboardInterrupt

    checkpoints = opened()
    checkpoints._writer._tell_keeper = interrupt_once
    with pytest.raises(KeyboardInterrupt):
        checkpoints.save(1, state_at(1))
    closing = threading.Thread(target=checkpoints.close, daemon=True)
    closing.start()
    closing.join(10)
    assert not closing.is_alive() and checkpoints.steps() == [1]


def test_a_failed_step_is_never_written_after_a_later_one(opened, folder, slow_disk):
    folder.mkdir()
    (folder / "step-1").write_text("in the way")
    with opened() as checkpoints:
        checkpoints.save(1, state_at(1))
        checkpoints.save(2, state_at(2))
        slow_disk.set()
        with pytest.raises(ts.StoreError, match="step 1 could not be written"):
            checkpoints.wait()
        (folder / "step-1").unlink()
    assert (checkpoints.steps(), checkpoints.set_aside()) == ([2], [])


@pytest.mark.parametrize("is_raised_first", [False, True])
def test_a_rollback_sticks_although_its_first_save_fails(opened, monkeypatch, is_raised_first):
    def refuse_once(folder, steps):
        monkeypatch.setattr(RunFolder, "set_aside", set_aside)
        may_fail.wait(60)
        raise ts.CheckpointError("refused")

    set_aside, may_fail = RunFolder.set_aside, threading.Event()
    saved(opened, 1, 2)
    monkeypatch.setattr(RunFolder, "set_aside", refuse_once)
    with opened() as checkpoints:
        checkpoints.restore(state_at(0), 1)
        checkpoints.save(3, state_at(3))
        if not is_raised_first:
            checkpoints.save(4, state_at(4))
        may_fail.set()
        with pytest.raises(ts.StoreError, match="step 3 could not be written"):
            checkpoints.wait()
        if is_raised_first:
            checkpoints.save(4, state_at(4))
        checkpoints.wait()
        assert checkpoints.steps() == [1, 4]
        checkpoints.save(5, state_at(5))  # and it happens only once
    assert checkpoints.steps() == [1, 4, 5]


def test_a_folder_that_is_no_whole_step_does_not_count_as_kept(opened, folder):
    saved(opened, 1, 2)
    (folder / "step-2" / "meshstore.json").unlink()
    assert saved(opened, 3, keep=2) == [1, 3]


async def test_a_small_store_saves_and_restores_four_times_its_size(opened, new_store, slow_disk):
    small = await new_store(2, capacity="4MiB")
    state = {"large": torch.randn(3001, 1500), "small": list(torch.randn(30, 130_000)), "step": 1}
    slow_disk.set()
    with opened() as checkpoints:
        checkpoints.save(1, state)
    blank = {"large": torch.zeros(1500, 3001).T, "small": list(torch.zeros(30, 130_000)), "step": 0}
    with opened(store_name=small) as checkpoints:
        assert checkpoints.restore(blank) == 1
        torch.testing.assert_close(blank, state, rtol=0, atol=0)
        assert ts.usage(store_name=small).used_bytes == 0
        with pytest.warns(RuntimeWarning, match="no room for one step"):
            checkpoints.save(1, blank)
        blank["large"].zero_()
        assert checkpoints.restore(blank) == 1
        torch.testing.assert_close(blank, state, rtol=0, atol=0)
        slow_disk.clear()
        checkpoints.save(2, {"w": torch.zeros(700_000)})
        open_once_waited_for(checkpoints, slow_disk)
        with pytest.warns(RuntimeWarning, match="no room for two steps"):
            checkpoints.save(3, {"w": torch.ones(700_000)})
    assert checkpoints.steps() == [1, 2, 3]


@pytest.mark.parametrize("source", ["memory", "disk"])
def test_a_state_that_differs_from_the_step_is_never_silent(opened, forget, source):
    with opened() as checkpoints:
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        checkpoints.save(1, {"model": model, "data": ts.PerRank(7), "step": 1})
        checkpoints.wait()
        if source == "disk":
            forget()
        assert checkpoints.restore(state := {"step": 0}) == state["step"] == 1
        part = nn.Sequential(nn.Linear(2, 2))
        before = part[0].weight.clone()
        with pytest.raises(ts.MismatchError, match="no rank's state has a place") as raised:
            checkpoints.restore({"model": part})
        assert raised.value.unexpected == ["model.1.bias", "model.1.weight"]
        assert torch.equal(part[0].weight, before)
        with pytest.raises(ts.MismatchError, match=r"lacks \['log'\]"):
            checkpoints.restore({"model": model, "log": {}})
        with pytest.raises(ts.MismatchError, match=r"lacks \['ema'\]. Restore"):
            checkpoints.restore({"model": model, "ema": nn.Linear(2, 2)})
        checkpoints.restore(state := {"data": 0, "step": ts.PerRank(0)})
        assert (state["data"], state["step"].value) == (7, 1)


def test_a_value_that_needs_a_pickle_is_refused_by_the_save_itself(opened, forget):
    with opened() as checkpoints, pytest.raises(ts.CheckpointError, match=r"'f'.*allow_pickle"):
        checkpoints.save(1, {"f": partial(max, 3)})
    with opened(allow_pickle=True) as checkpoints:
        checkpoints.save(1, {"f": partial(max, 3), "step": 1})
        checkpoints.wait()
        forget()
        checkpoints.restore(state := {"f": None})
    assert state["f"](2) == 3
    with opened() as checkpoints:
        assert checkpoints.restore({"step": 0}) == 1
        with pytest.raises(ts.CheckpointError, match="allow_pickle"):
            checkpoints.restore({"f": None})


def test_bad_arguments_are_refused(opened, monkeypatch):
    with pytest.raises(ValueError, match="keep must be"):
        opened(keep=0)
    with opened() as checkpoints:
        with pytest.raises(TypeError, match="step must be an int"):
            checkpoints.save(state_at(1), 1)
        with pytest.raises(TypeError, match="the state must be a dict"):
            checkpoints.save(1, nn.Linear(1, 1))
    with pytest.raises(ValueError, match="is closed"):
        checkpoints.save(1, state_at(1))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="after init_process_group"):
        opened()


def test_a_script_that_just_ends_has_its_last_step_written(opened, folder, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, torch, meshstore.sync as ts\n"
        "ts.Checkpointer(sys.argv[1]).save(4, {'w': torch.full((100,), 4.0), 'step': 4})\n"
    )
    script = Script(tmp_path / "script.py", folder, log=tmp_path / "log")
    assert script.wait() == 0, script.output
    with warnings.catch_warnings(action="error"):
        assert restored(opened) == (4, 4)
