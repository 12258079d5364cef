"""`CheckpointMixin`: Hugging Face's `Trainer`, saving and resuming through a `Checkpointer`.

Only what is large is taken out of the `Trainer`'s hands. Its own `_save_checkpoint` still runs, on
a scratch folder and without the model and the optimizer. The small files that it and its subclasses
leave there travel in the step, and a resume lays them out again for its own loading code:

    model, optimizer, scheduler    objects, which a restore fills on any mesh
    trainer.files                  rank 0's files: `trainer_state.json`, the scaler, and our `_Note`
    random                         each rank's other files, which is its random state

`_steps.py` packs and unpacks those files, and finds and deletes steps. `_signposts.py` keeps the
`checkpoint-N` folders that stand for them.
"""

import contextlib
import math
import os
import signal
import tempfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import has_length
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from meshstore._jobs.checkpoints.by_path import PathCheckpointer
from meshstore._state.entries import model_entries
from meshstore._state.objects import unwrapped
from meshstore._state.peft_models import describe_adapter, has_adapter
from meshstore_core.errors import InvalidValueError

from .._overrides import check_overrides
from ._steps import Steps

__all__ = ["CheckpointMixin"]

TESTED = "5.27.1"

_REPLACED = {
    "_validate_args": "self",
    "set_initial_training_values": "self, args, dataloader",
    "_init_training_state": (
        "self, max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, "
        "trial"
    ),
    "_finalize_training": "self, trial, num_train_samples, start_time",
    "_get_output_dir": "self, trial",
    "_save_checkpoint": "self, model, trial",
    "save_model": "self, output_dir, _internal_call",
    "_save_optimizer_and_scheduler": "self, output_dir",
    "_load_from_checkpoint": "self, resume_from_checkpoint, model",
    "_load_optimizer_and_scheduler": "self, checkpoint",
    "_load_best_model": "self",
}
# The reporters that can upload `checkpoint-N`, with the variable that says so and its default.
_UPLOADERS = {
    "WandbCallback": ("WANDB_LOG_MODEL", "false"),
    "MLflowCallback": ("HF_MLFLOW_LOG_ARTIFACTS", "false"),
    "ClearMLCallback": ("CLEARML_LOG_MODEL", "true"),
}


class CheckpointMixin(Trainer):
    """Makes a `Trainer` save without stalling, and resume on any number of ranks.

    Put it before `Trainer`, or a subclass such as TRL's `SFTTrainer`, among the bases of your
    class. It takes that class's arguments and two more. Tested with transformers 5.27.1,
    accelerate 1.16.0, PEFT 0.22.0 and TRL 1.20.0.

    Args:
        checkpoint_path: The folder or URL for the steps. By default `output_dir/_checkpoints`,
            which a push to the Hub leaves out.
        checkpoint_options: Further arguments of the `Checkpointer`, such as `address` or `minutes`.

    Raises:
        InvalidValueError: A training argument cannot be honoured, or this release of transformers
            has changed a method that is replaced here.
    """

    def __init__(
        self,
        *args: Any,
        checkpoint_path: str | os.PathLike[str] | None = None,
        checkpoint_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        check_overrides("transformers", TESTED, Trainer, _REPLACED, [Trainer])
        self._checkpoint_path = checkpoint_path
        self._checkpoint_options = dict(checkpoint_options or {})
        self._kept_steps: Steps | None = None  # during `train`
        self._scratch_output: str | None = None
        self._hidden_arguments: dict[str, Any] = {}
        for name in self._checkpoint_options.keys() & {"keep", "keep_every", "keep_best", "best"}:
            raise InvalidValueError(f"in place of {name}, set save_total_limit in the arguments")
        try:
            super().__init__(*args, **kwargs)
        finally:
            for name, value in self._hidden_arguments.items():
                setattr(self.args, name, value)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Train, wait until every step is durable, and write the model to `output_dir`."""
        if trial is not None:
            raise InvalidValueError("search hyperparameters with a Trainer without CheckpointMixin")
        _refuse_uploaders(self.callback_handler.callbacks)
        path = self._checkpoint_path or os.path.join(str(self.args.output_dir), "_checkpoints")
        options = self._checkpoint_options
        if self.args.enable_jit_checkpoint:
            options = {"signals": [signal.SIGTERM]} | options
        saves = self.args.save_strategy != "no"
        with contextlib.ExitStack() as stack:
            checkpoints = stack.enter_context(PathCheckpointer(path, **options))
            if saves:
                checkpoints.claim()
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="meshstore-trainer-"))
            self._kept_steps = steps = Steps(checkpoints, path, Path(scratch), self.args)
            stack.callback(setattr, self, "_kept_steps", None)
            triggers = _Triggers(checkpoints)
            self.add_callback(triggers)
            stack.callback(self.remove_callback, triggers)
            folder = steps.resume(resume_from_checkpoint) if resume_from_checkpoint else None
            result = super().train(folder, None, *args, **kwargs)
            if not checkpoints.preempted:
                best = self.state.best_model_checkpoint
                steps.finish(steps.behind(best))
                steps.export(best, self.processing_class)
        if saves and not checkpoints.preempted:
            self._write_final_model()
        return result

    # Setting up

    def _validate_args(self) -> None:
        super()._validate_args()
        _refuse_arguments(self)
        # The rest of the constructor must not see these. It refuses to save the optimizer of a
        # model that was sharded as it loaded, and lets each rank save when it gets a signal.
        hidden = {"enable_jit_checkpoint": False}
        if self.is_distributed_loading_by_transformers:
            hidden["save_only_model"] = True
        for name, value in hidden.items():
            self._hidden_arguments[name] = getattr(self.args, name)
            setattr(self.args, name, value)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        epochs, per_epoch, examples, samples, batch_size, batches_per_epoch, max_steps = values
        if self._kept_steps is None:
            return values
        true_size = batch_size
        if self.accelerator.split_batches:
            true_size = self._train_batch_size * args.gradient_accumulation_steps
        lead = self._kept_steps.find_place(true_size, per_epoch if has_length(dataloader) else None)
        if args.max_steps < 0:
            max_steps -= lead
        elif has_length(dataloader):
            epochs = math.ceil((max_steps + lead) / per_epoch)
        else:
            per_epoch += lead
            batches_per_epoch = per_epoch * args.gradient_accumulation_steps
        return epochs, per_epoch, examples, samples, batch_size, batches_per_epoch, max_steps

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        start = super()._init_training_state(max_steps, num_update_steps_per_epoch, *args, **kwargs)
        if self.state.global_step and not self.args.restore_callback_states_from_checkpoint:
            _restore_attributes(self.callback_handler.callbacks, self.state.stateful_callbacks)
        steps = self._kept_steps
        if steps is None or steps.note is None:
            return start
        self.state.best_model_checkpoint = steps.shown(steps.best)
        position = self.state.global_step + steps.place.lead
        epoch, steps_done = divmod(position, num_update_steps_per_epoch)
        if self.args.ignore_data_skip:
            return epoch, 0
        return epoch, steps_done * self.args.gradient_accumulation_steps

    # Saving

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        steps, state = self._kept_steps, self.state
        if steps is None:
            return super()._save_checkpoint(model, trial)
        best = steps.behind(state.best_model_checkpoint)
        best_step = state.best_global_step  # an epoch's evaluation follows the save of its step
        if best_step is not None and best_step in (state.global_step, steps.last_saved):
            best = steps.path(best_step)
        with self._on_scratch(steps):
            super()._save_checkpoint(model, trial)
        state.best_model_checkpoint = steps.shown(best)
        steps.save(state.global_step, self._objects(self.args.save_only_model), best)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        finalize: Any = super()._finalize_training
        if self._kept_steps is None:
            return finalize(*args, **kwargs)
        with self._on_scratch(self._kept_steps):  # it would delete the signposts
            return finalize(*args, **kwargs)

    @contextlib.contextmanager
    def _on_scratch(self, steps: Steps) -> Iterator[None]:
        self._scratch_output = str(steps.saving)
        try:
            yield
        finally:
            self._scratch_output = None

    def _get_output_dir(self, trial: Any) -> str:
        return self._scratch_output or super()._get_output_dir(trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if output_dir is not None and os.path.dirname(output_dir) == self._scratch_output:
            os.makedirs(output_dir, exist_ok=True)
        else:
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if os.path.dirname(output_dir) != self._scratch_output:
            super()._save_optimizer_and_scheduler(output_dir)

    def _objects(self, only_model: bool) -> dict[str, Any]:
        model = self.model_wrapped
        objects: dict[str, Any] = {"model": model}
        if has_adapter(unwrapped(model)):
            objects["model"] = _adapter_entries(model, self.optimizer)
        if not only_model:
            objects |= {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
            # TRL moves its reference model towards the trained one.
            if getattr(self.args, "sync_ref_model", False) and getattr(self, "ref_model", None):
                objects["ref_model"] = self.ref_model  # type: ignore[attr-defined]
        return objects

    def _write_final_model(self) -> None:
        if not self.is_fsdp_enabled:
            self.save_model(_internal_call=True)
        else:  # there `save_model` writes nothing unless the state dict type is the full one
            state_dict = self.accelerator.get_state_dict(self.model)
            self._save(self.args.output_dir, state_dict=state_dict)
        self.accelerator.wait_for_everyone()

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # A step's model is restored with its optimizer, once it has been wrapped and sharded.
        if self._kept_steps is None or self._kept_steps.note is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._kept_steps is not None and self._kept_steps.note is not None:
            self._kept_steps.restore(self._objects(only_model=False))
        super()._load_optimizer_and_scheduler(checkpoint)  # a subclass may read its own files

    def _load_best_model(self) -> None:
        steps = self._kept_steps
        best = steps and steps.behind(self.state.best_model_checkpoint)
        if steps and best and os.path.basename(best).startswith("step-"):
            steps.checkpoints.restore_from(best, self._objects(only_model=True))
        else:
            super()._load_best_model()


class _Triggers(TrainerCallback):
    """Saves when the `Checkpointer`'s `signals` or `minutes` say so, and stops after a signal."""

    def __init__(self, checkpoints: PathCheckpointer) -> None:
        self._checkpoints = checkpoints

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save |= self._checkpoints.should_save()
        control.should_training_stop |= self._checkpoints.preempted

    # With `save_strategy="best"`, an evaluation may have called off the save of the last step.
    on_epoch_end = on_step_end


def _refuse_arguments(trainer: Any) -> None:
    args = trainer.args
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled or is_torch_xla_available() or is_sagemaker_mp_enabled():
        raise InvalidValueError(
            "DeepSpeed, XLA and SageMaker's model parallelism keep their state where meshstore "
            "cannot reach it. Use DDP or FSDP2, or a Trainer without CheckpointMixin."
        )
    if fsdp is not None and fsdp.fsdp_version != 2:
        raise InvalidValueError('CheckpointMixin needs FSDP2. Set fsdp_config={"version": 2}.')
    if args.push_to_hub and args.hub_strategy != "end":
        raise InvalidValueError(
            'steps cannot be pushed to the Hub as they are saved. Set hub_strategy="end".'
        )
    if "://" in args.output_dir:
        raise InvalidValueError(
            f"output_dir must be a local folder. Pass checkpoint_path={args.output_dir!r} to the "
            "trainer to keep the steps there."
        )
    source = getattr(trainer.model, "name_or_path", None)
    is_source = source and os.path.realpath(source) == os.path.realpath(args.output_dir)
    if is_source and args.save_strategy != "no":
        raise InvalidValueError(
            f"the model was loaded from {source}, which the trained model would overwrite. Choose "
            "another output_dir."
        )


def _refuse_uploaders(callbacks: list[Any]) -> None:
    for name in {type(callback).__name__ for callback in callbacks} & _UPLOADERS.keys():
        variable, default = _UPLOADERS[name]
        if os.environ.get(variable, default).lower() in ("checkpoint", "1", "on", "yes", "true"):
            raise InvalidValueError(
                f"{name} would upload checkpoints without their weights. Set {variable}=false."
            )


def _restore_attributes(callbacks: list[Any], states: Any) -> None:
    """Give callbacks their progress back, and leave them the settings that they have now."""
    for name, saved in states.items():
        alike = [callback for callback in callbacks if type(callback).__name__ == name]
        # For several of one class, the Trainer appends to a list at each save.
        newest = saved[-len(alike) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(alike, newest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _adapter_entries(model: Any, optimizer: Any) -> Any:
    """Return a PEFT model's state dict without the base model's frozen weights."""
    entries, _ = model_entries(model)
    peft_model: Any = unwrapped(model)
    saved_by_peft = describe_adapter(peft_model)["names"] or {}
    stepped = set(map(id, optimizer.state))  # some may have been frozen since
    kept: Any = OrderedDict()
    for name, value in entries.items():
        is_adapter = name in saved_by_peft or peft_model.peft_config.keys() & name.split(".")
        is_statistic = name.endswith(("running_mean", "running_var", "num_batches_tracked"))
        is_trained = id(value) in stepped or getattr(value, "requires_grad", False)
        if is_adapter or is_statistic or is_trained:
            kept[name] = value
    kept._metadata = OrderedDict({"": entries._metadata.get("", {})})  # for an export
    return kept
