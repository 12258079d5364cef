"""`CheckpointMixin` on real ranks. The oracle is the `Trainer` without it."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import meshstore.sync as ts
from meshstore.integrations.transformers import CheckpointMixin
from support.buckets import bucket, s3_server
from support.hugging_face import tiny
from support.jobs import Job, digest

__all__ = ["bucket", "s3_server"]  # fixtures

ROOT = Path(__file__).parents[2]
PRELOAD = (
    "support.trainer_job",
    "trl.trainer.sft_trainer",
    "transformers.models.llama.modeling_llama",
)
NO_SAVES = {"save_strategy": "no"}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
LOSSES = [5.0, 1.0, 4.0, 3.0, 1.0, 6.0]  # at steps 2, 4 and so on


@pytest.fixture
def run(tmp_path, any_store):
    tiny().save_pretrained(tmp_path / "base")
    script, address = ROOT / "tests/support/trainer_job.py", ts.address(store_name=any_store)
    return partial(Job, script, PRELOAD, tmp_path, base=tmp_path / "base", address=address)


def names(folder, pattern):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob(pattern))


def steps(tmp_path):
    return names(tmp_path, "out/_checkpoints/step-*")


def load(folder, base):
    if (folder / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(load(base, None), folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "kill_at"), [("ddp scaler", 8), ("fsdp", 4), ("sft lora", 6), ("fsdp lora", 2)]
)
def test_a_killed_run_resumes_bit_for_bit_and_on_other_ranks(run, tmp_path, kind, kill_at):
    unbroken = run(2, kind=kind, plain=True, arguments=NO_SAVES)
    killed = run(2, kind=kind, kill_at=kill_at, at_once=kind == "fsdp")
    resumed = run(2, kind=kind, resume="last")
    assert resumed.said("began") == killed.said("killed")
    assert resumed.said("ended") == unbroken.said("ended")
    assert [digest(load(tmp_path / "out", tmp_path / "base"))] == unbroken.said("model")

    # Three ranks take the same batches, so they must go through the same examples.
    smaller = {"per_device_train_batch_size": 2}
    other = run(3, kind=kind, resume=f"out/checkpoint-{kill_at}", arguments=smaller)
    assert other.said("began") == killed.said("killed")
    assert killed.examples() + other.examples() == unbroken.examples()

    step = tmp_path / "out/_checkpoints/step-12"
    convert = [sys.executable, "-m", "meshstore", "convert", step, tmp_path / "hf", "--entry=model"]
    if kind == "sft lora":
        subprocess.run(convert, check=True)
        assert [digest(load(tmp_path / "hf", tmp_path / "base"))] == other.said("model")
        assert b"embed_tokens" not in b"".join(map(Path.read_bytes, step.glob("*.safetensors")))


@pytest.mark.parametrize("limit", [{"num_train_epochs": 2}, {"max_steps": 18}])
def test_another_batch_size_goes_on_from_the_same_example(run, limit):
    order = run(1, plain=True, arguments=NO_SAVES | {"num_train_epochs": 3}).examples()
    first = run(2, arguments=limit, kill_at=4)
    second = run(1, arguments=limit, resume=True, kill_at=10)
    third = run(1, arguments=limit, resume=True)
    examples = first.examples() + second.examples() + third.examples()
    assert examples == order[: 4 * 6 + 14 * 3 if "max_steps" in limit else 2 * 36]


@pytest.mark.parametrize("limit", [1, 3])
def test_the_limit_and_the_best_model_are_as_the_trainers_own(run, tmp_path, limit):
    arguments = BEST | {"save_total_limit": limit, "num_train_epochs": 1}
    own = run(1, plain=True, losses=LOSSES, arguments=arguments | {"output_dir": "own"})
    # The storage hangs, so what step 8 supersedes must still be there after the kill.
    run(1, losses=LOSSES, arguments=arguments, hold_from=8, kill_at=8)
    assert steps(tmp_path) == {1: [4, 6], 3: [2, 4, 6]}[limit]
    resumed = run(1, losses=LOSSES, arguments=arguments, resume="last")
    assert resumed.said("began")[0][0] == 6
    assert resumed.said("ended") == own.said("ended")
    assert resumed.said("best") == ["out/checkpoint-4"]
    best, own_best = (load(tmp_path / name / "checkpoint-4", None) for name in ("out", "own"))
    assert digest(best) == digest(own_best)
    assert steps(tmp_path) == names(tmp_path, "own/checkpoint-*")
    assert names(tmp_path, "out/checkpoint-*") == steps(tmp_path)


def test_a_run_begun_without_meshstore_goes_on_in_a_bucket(run, tmp_path, bucket):
    losses = [5.0, 4.0, 1.0, 3.0, 2.0, 6.0]
    arguments = BEST | {"save_total_limit": 2}
    unbroken = run(2, plain=True, losses=losses, arguments=arguments | {"output_dir": "own"})
    run(2, plain=True, losses=losses, arguments=arguments, kill_at=4)
    ours = partial(run, 2, losses=losses, arguments=arguments, options={"checkpoint_path": bucket})
    assert ours(resume=True, kill_at=8).said("began")[0][0] == 4
    (tmp_path / "out").rename(tmp_path / "lost with its host")
    resumed = ours(resume=True)
    assert resumed.said("began")[0][0] == 8
    assert resumed.said("ended") == unbroken.said("ended")
    assert resumed.said("best") == ["out/checkpoint-6"]
    best, own_best = (load(tmp_path / name / "checkpoint-6", None) for name in ("out", "own"))
    assert digest(best) == digest(own_best)


def test_a_signal_to_one_rank_saves_and_stops_all(run, tmp_path):
    arguments = {"enable_jit_checkpoint": True, "save_steps": 100}
    assert run(2, arguments=arguments, signal_at=3).said("ended")[0][0] == 3
    assert steps(tmp_path) == [3]
    assert not (tmp_path / "out/config.json").exists()


# In this process


class Ours(CheckpointMixin, transformers.Trainer):
    pass


def trainer(folder, model=None, options=(), kind=Ours, **arguments):
    arguments = {"use_cpu": True, "max_steps": 2} | arguments
    args = transformers.TrainingArguments(str(folder), **arguments)
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16
    return kind(model or tiny(), args, train_dataset=data, **dict(options))


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_restart_never_takes_an_earlier_runs_checkpoint(tmp_path, any_store, rolls_back):
    options = {"checkpoint_options": {"store_name": any_store}}
    trainer(tmp_path, kind=transformers.Trainer, max_steps=3, save_steps=1).train()
    earlier = [digest(load(tmp_path / f"checkpoint-{step}", None)) for step in (2, 3)]
    run = trainer(tmp_path, options=options, max_grad_norm=1e-9)
    run.train(rolls_back and str(tmp_path / "checkpoint-1"))
    assert digest(run.model) not in earlier
    for wanted in True, get_last_checkpoint(tmp_path):
        restarted = trainer(tmp_path, options=options)
        restarted.train(wanted)
        assert digest(restarted.model) == digest(run.model)
    moved = sorted(tmp_path.glob("_set-aside-*/checkpoint-*"))
    assert [digest(load(folder, None)) for folder in moved] == earlier


def test_only_a_run_that_lost_its_first_saves_starts_afresh(tmp_path, any_store):
    options = {"checkpoint_options": {"store_name": any_store}}
    first = trainer(tmp_path, options=options)
    first.train()
    shutil.rmtree(tmp_path / "_checkpoints")  # as if a kill had come before the write
    again = trainer(tmp_path, options=options)
    again.train(get_last_checkpoint(tmp_path))
    assert digest(again.model) == digest(first.model)

    trainer(tmp_path, options=options, max_steps=3).train(True)
    shutil.rmtree(tmp_path / "_checkpoints")
    with pytest.raises(ts.CheckpointNotFoundError):
        trainer(tmp_path, options=options).train(get_last_checkpoint(tmp_path))


@pytest.fixture
def best_model(tmp_path, any_store):
    """Trains a run whose first step is its best, and returns the digest of the model at its end."""

    class Scored(Ours):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_loss"] = float(self.state.global_step)
            return output

    def run(max_steps, resume, callbacks=None, folder="out", **arguments):
        data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
        options = {"checkpoint_options": {"store_name": any_store}, "eval_dataset": data}
        options["callbacks"] = callbacks
        defaults = BEST | {"max_steps": max_steps, "save_steps": 2, "save_total_limit": 2}
        scored = trainer(tmp_path / folder, None, options, Scored, **defaults | arguments)
        scored.train(resume)
        return digest(scored.model)

    return run


def test_the_best_step_is_not_mistaken_for_another_runs_of_its_number(tmp_path, best_model):
    best = best_model(4, None, folder="first")
    assert best_model(2, None, learning_rate=0.1) != best
    assert best_model(6, str(tmp_path / "first/checkpoint-4")) == best
    assert steps(tmp_path) == [2, 6]
    assert best_model(8, True) == best
    (tmp_path / "first").rename(tmp_path / "moved")
    assert best_model(6, True, folder="moved") == best


def test_the_best_step_outlasts_a_resume_through_a_link_and_its_loss_raises(tmp_path, best_model):
    best = best_model(4, None)
    (tmp_path / "link").symlink_to(tmp_path / "out")
    assert best_model(8, str(tmp_path / "link/_checkpoints/step-4")) == best
    assert steps(tmp_path) == [2, 8]

    class Deletes(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            shutil.rmtree(tmp_path / "out/_checkpoints/step-2")

    with pytest.raises(ts.CheckpointNotFoundError, match="step-2"):
        best_model(10, True, [Deletes])


def test_a_step_that_proves_best_after_its_save_is_kept(tmp_path, best_model):
    arguments = {"eval_strategy": "epoch", "metric_for_best_model": "loss", "save_steps": 1}
    best_model(4, None, load_best_model_at_end=False, **arguments)
    assert steps(tmp_path) == [2, 4]


def test_a_weight_that_was_trained_and_then_frozen_is_saved_with_an_adapter(tmp_path, any_store):
    class Freezes(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.weight.requires_grad_(False)

    def run(resume):
        model = peft.get_peft_model(tiny(), peft.LoraConfig(r=2))
        model.lm_head.weight.requires_grad_()
        options = {"checkpoint_options": {"store_name": any_store}, "callbacks": [Freezes]}
        trainer(tmp_path, model, options).train(resume)
        return model.lm_head.weight

    assert torch.equal(run(None), resumed := run(True))
    assert not torch.equal(resumed, tiny().lm_head.weight)


def test_a_step_of_only_the_model_cannot_be_resumed(tmp_path, any_store):
    options = {"checkpoint_options": {"store_name": any_store}}
    trainer(tmp_path, options=options, save_only_model=True).train()
    with ts.Checkpointer(tmp_path / "_checkpoints", store_name=any_store) as checkpoints:
        assert (
            checkpoints.history()[0].nbytes < 1.5 * (tmp_path / "model.safetensors").stat().st_size
        )
    with pytest.raises(ts.CheckpointError, match="saved with save_only_model"):
        trainer(tmp_path, options=options).train(resume_from_checkpoint=True)
    with pytest.raises(ts.CheckpointNotFoundError, match=r"has the steps \[2\]"):
        trainer(tmp_path, options=options).train(str(tmp_path / "checkpoint-1"))


def test_what_cannot_be_honoured_is_refused_at_the_start(tmp_path, monkeypatch):
    with pytest.raises(ts.InvalidValueError, match='hub_strategy="end"'):
        trainer(tmp_path, push_to_hub=True)
    with pytest.raises(ts.InvalidValueError, match="checkpoint_path='s3://bucket/run'"):
        trainer("s3://bucket/run")
    with pytest.raises(ts.InvalidValueError, match="set save_total_limit"):
        trainer(tmp_path, options={"checkpoint_options": {"keep": 2}})
    tiny().save_pretrained(tmp_path)
    with pytest.raises(ts.InvalidValueError, match="would overwrite"):
        trainer(tmp_path, load(tmp_path, None))

    monkeypatch.setenv("WANDB_LOG_MODEL", "checkpoint")
    uploader = type("WandbCallback", (transformers.TrainerCallback,), {})
    with pytest.raises(ts.InvalidValueError, match="WANDB_LOG_MODEL=false"):
        trainer(tmp_path, options={"callbacks": [uploader]}).train()

    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", lambda self, folder: None)
    with pytest.raises(ts.InvalidValueError, match=r"_save_checkpoint takes \(self, folder\)"):
        trainer(tmp_path)


def test_the_example_runs(tmp_path):
    job = Job(ROOT / "examples" / "hf_trainer.py", PRELOAD, tmp_path, 2)
    assert "OK: out holds the model of step 30" in job.outputs[0]
    assert steps(tmp_path) == [20, 30]
