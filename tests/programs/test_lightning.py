"""The Lightning strategies on real ranks. The oracle is Lightning with its own."""

import os
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch

import meshstore.sync as ts
from meshstore.integrations import lightning as ours
from support.buckets import bucket, s3_server
from support.jobs import Job, digest
from support.lightning_job import Model

__all__ = ["bucket", "s3_server"]  # fixtures

ROOT = Path(__file__).parents[2]
PRELOAD = ("support.lightning_job",)
LOSSES = [5.0, 1.0, 4.0, 3.0, 2.0, 6.0]  # at steps 2, 4 and so on
VALIDATING = {"losses": LOSSES, "arguments": {"val_check_interval": 2}}


@pytest.fixture
def run(tmp_path, any_store):
    script, address = ROOT / "tests/support/lightning_job.py", ts.address(store_name=any_store)
    return partial(Job, script, PRELOAD, tmp_path, address=address)


def listing(folder):
    """The checkpoints in a folder, each with what it links to."""
    return {path.name: path.is_symlink() and os.readlink(path) for path in folder.glob("*.ckpt")}


@pytest.mark.parametrize(
    ("kind", "kill_at", "saving", "arguments"),
    [
        ("ddp", 8, {"every_n_train_steps": 2}, {}),
        ("ddp", 6, {}, {"max_steps": 12, "max_epochs": -1}),
        ("fsdp", 4, {"every_n_train_steps": 2}, {}),
        ("fsdp", 6, {}, {}),
    ],
)
def test_a_killed_run_resumes_bit_for_bit_and_on_other_ranks(
    run, tmp_path, kind, kill_at, saving, arguments
):
    run = partial(run, kind=kind, arguments=arguments)
    saving = saving | {"filename": "{step}", "save_top_k": -1}
    path = f"out/step={kill_at}.ckpt"
    unbroken = run(2, plain=True)
    killed = run(2, saving=saving, kill_at=kill_at, at_once=kill_at == 4)
    resumed = run(2, saving=saving, resume=path, then_save="weights.ckpt")
    assert resumed.said("began") == killed.said("killed")
    assert resumed.said("ended") == unbroken.said("ended")

    model = Model(is_sharded=kind == "fsdp")
    ours.load_weights(model, tmp_path / "weights.ckpt")
    assert [digest(model)] == unbroken.said("weights")

    # Three ranks take the same examples in each step.
    other = run(3, resume=path, batch_size=2)
    assert other.said("began") == killed.said("killed")
    assert in_steps(killed.examples() + other.examples()) == in_steps(unbroken.examples())
    assert other.said("drawn", 0) == other.said("drawn", 2)  # as they were seeded alike


class Small(Model):
    """It notes its batches and the epochs that begin, and its validation never improves."""

    def __init__(self):
        super().__init__()
        self.events = []

    def on_train_epoch_start(self):
        self.events.append(self.current_epoch)

    def training_step(self, batch):
        self.events.append((self.global_step, batch[0].tolist()))
        return self.net(batch[1]).square().mean()

    def validation_step(self, batch):
        self.log("loss", 1.0, batch_size=1)


@pytest.fixture
def fit(tmp_path, any_store):
    """Train in this process, with four batches an epoch. Each call returns its trainer."""

    def fit(resume=None, saving=None, kind=Small, strategy=ours.DDPStrategy, **arguments):
        torch.manual_seed(1)
        data = torch.utils.data.TensorDataset(torch.arange(12), torch.randn(12, 3))
        saving = {"dirpath": tmp_path, "filename": "{step}", "save_top_k": -1} | (saving or {})
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=1,
            strategy=strategy(checkpoint_options={"store_name": any_store}),
            callbacks=pl.callbacks.ModelCheckpoint(enable_version_counter=False, **saving),
            logger=False,
            enable_progress_bar=False,
            **arguments,
        )
        training = torch.utils.data.DataLoader(data, 3, shuffle=True)
        validation = torch.utils.data.DataLoader([0], generator=torch.Generator())
        path = resume and tmp_path / resume
        trainer.fit(kind(), training, validation, ckpt_path=path)
        return trainer

    with warnings.catch_warnings(action="ignore"), mock.patch.dict(os.environ):
        yield fit
    torch.distributed.destroy_process_group()


def assert_goes_on(resumed, unbroken, events):
    assert resumed.lightning_module.events == unbroken.lightning_module.events[-events:]
    assert digest(resumed.lightning_module) == digest(unbroken.lightning_module)


@pytest.mark.parametrize("limit", [{"max_steps": 12}, {"max_epochs": 3}])
@pytest.mark.parametrize(("stop", "events"), [(4, 10), (6, 7)])
def test_a_run_that_was_stopped_goes_on_from_the_same_example(fit, tmp_path, limit, stop, events):
    unbroken = fit(**limit)
    fit(max_steps=stop).save_checkpoint(tmp_path / "final.ckpt")
    for name in f"step={stop}.ckpt", "final.ckpt":
        assert_goes_on(fit(name, **limit), unbroken, events)


def test_a_save_at_the_last_batch_spoils_neither_its_resume_nor_the_next(fit):
    fit = partial(fit, saving={"every_n_train_steps": 2}, max_epochs=3)
    unbroken = fit()
    assert_goes_on(fit("step=4.ckpt"), unbroken, 10)
    assert_goes_on(fit("step=6.ckpt"), unbroken, 7)


def test_a_step_whose_gradients_were_half_summed_is_done_again(fit):
    fit = partial(fit, max_epochs=2, accumulate_grad_batches=2, val_check_interval=3)
    unbroken = fit().lightning_module.events
    assert fit("step=1.ckpt").lightning_module.events == unbroken[3:]


def test_a_sharded_module_that_loads_loosely_gets_its_extra_state(fit):
    class Loose(Small):
        strict_loading = False

        def get_extra_state(self):
            return {"events": list(self.events)}

        def set_extra_state(self, state):
            self.events = state["events"]

    fit = partial(fit, kind=Loose, strategy=ours.ModelParallelStrategy, max_epochs=2)
    unbroken = fit()
    assert_goes_on(fit("step=4.ckpt"), unbroken, 10)


@pytest.mark.parametrize("limit", [{"max_steps": 12}, {"max_epochs": 3}])
@pytest.mark.parametrize(("interval", "step", "events"), [(1.0, 4, 10), (2, 4, 10), (2, 6, 7)])
def test_a_plateau_counts_the_epoch_that_was_saved(fit, limit, interval, step, events):
    class Plateau(Small):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "loss"}]

    fit = partial(fit, kind=Plateau, val_check_interval=interval, **limit)
    unbroken = fit()
    assert_goes_on(fit(f"step={step}.ckpt"), unbroken, events)


def in_steps(examples):
    return [sorted(examples[start : start + 6]) for start in range(0, len(examples), 6)]


@pytest.mark.parametrize(("kill_at", "saving"), [(4, {"every_n_train_steps": 2}), (6, {})])
def test_another_batch_size_goes_on_from_the_same_example(run, kill_at, saving):
    order = run(1, plain=True).examples()
    first = run(2, saving=saving | {"filename": "{step}"}, kill_at=kill_at)
    second = run(1, resume=f"out/step={kill_at}.ckpt")
    assert in_steps(first.examples() + second.examples()) == in_steps(order)


@pytest.mark.parametrize("save_last", [True, "link"])
def test_top_k_and_last_are_as_lightnings_own_even_while_storage_hangs(run, tmp_path, save_last):
    saving = {"monitor": "loss", "save_top_k": 2, "save_last": save_last, "filename": "best"}
    run = partial(run, 2, **VALIDATING)
    own = run(plain=True, saving=saving | {"dirpath": "own"})
    run(plain=True, saving=saving, kill_at=4)  # so the first checkpoints are Lightning's own files
    before = listing(tmp_path / "out")
    assert run(saving=saving, resume="last", hold_from=6, kill_at=6).said("began")[0][0] == 4
    assert listing(tmp_path / "out") == before
    assert all((tmp_path / "out" / name).is_file() for name in before)

    resumed = run(saving=saving, resume="last")
    assert resumed.said("began")[0][0] == 4
    assert resumed.said("best") == own.said("best")
    assert listing(tmp_path / "out") == listing(tmp_path / "own")
    assert set(os.listdir(tmp_path / "out")) == set(listing(tmp_path / "own"))
    weights = dict(own.said("validated")[:2] + resumed.said("validated")[:-1])
    for name in listing(tmp_path / "own"):
        step = torch.load(tmp_path / "own" / name)["global_step"]
        path = tmp_path / "out" / name
        assert digest(ours.load_from_checkpoint(Model, path).net) == weights[step]


def test_a_checkpoint_that_is_read_during_the_run_is_the_one_last_saved(run):
    saving = {"filename": "newest", "every_n_train_steps": 1, "enable_version_counter": False}
    job = run(2, saving=saving, arguments={"max_steps": 3}, reads_back=True)
    assert job.said("read", 0) == job.said("read", 1) == [True] * 4


def test_a_process_that_has_spawned_the_ranks_can_save(tmp_path, any_store):
    """There the module was never attached to the trainer."""
    strategy = ours.DDPStrategy(checkpoint_options={"store_name": any_store})
    trainer, model = pl.Trainer(devices=1, strategy=strategy, logger=False), Model()
    strategy.connect(model)
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    assert digest(ours.load_from_checkpoint(Model, tmp_path / "final.ckpt")) == digest(model)


def test_checkpoints_go_to_a_bucket(run, bucket, s3_server):
    saving = {"dirpath": f"{bucket}/run", "filename": "{step}", "every_n_train_steps": 2}
    killed = run(2, kind="fsdp", saving=saving, kill_at=4)
    resumed = run(3, kind="fsdp", saving=saving, resume=f"{bucket}/run/step=4.ckpt", batch_size=2)
    assert resumed.said("began") == killed.said("killed")
    objects = s3_server.client.list_objects_v2(Bucket=bucket.removeprefix("s3://"))["Contents"]
    assert {item["Key"].split("/")[1] for item in objects} == {"step=12.ckpt"}


def test_what_cannot_be_honoured_is_refused_at_the_start(tmp_path, monkeypatch):
    def fit(**arguments):
        trainer = pl.Trainer(devices=1, strategy=ours.DDPStrategy(), max_steps=1, **arguments)
        trainer.fit(Model(), torch.utils.data.DataLoader([0]))

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.InvalidValueError, match="remove the CheckpointIO"):
        fit(plugins=[pl.plugins.AsyncCheckpointIO()], logger=False)
    uploader = type("Uploader", (pl.loggers.CSVLogger,), {"_log_model": "all"})
    with pytest.raises(ts.InvalidValueError, match="log_model=False"):
        fit(logger=uploader(tmp_path))
    with pytest.raises(ts.InvalidValueError, match="leave save_distributed_checkpoint out"):
        ours.ModelParallelStrategy(save_distributed_checkpoint=False)
    with pytest.raises(ts.InvalidValueError, match="and not keep"):
        ours.DDPStrategy(checkpoint_options={"keep": 2})
    monkeypatch.delattr(pl.callbacks.ModelCheckpoint, "_link_checkpoint")
    with pytest.raises(ts.InvalidValueError, match="_link_checkpoint is gone"):
        ours.DDPStrategy()


def test_the_example_runs(tmp_path):
    job = Job(ROOT / "examples" / "lightning_trainer.py", PRELOAD, tmp_path, 2)
    assert "OK: the best model" in job.outputs[0]
    expected = {"epoch=3-step=32.ckpt", "epoch=4-step=40.ckpt", "last.ckpt"}
    assert set(os.listdir(tmp_path / "out")) == expected
