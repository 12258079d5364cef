"""Lightning's `DDPStrategy` and `ModelParallelStrategy`, saving through a `Checkpointer`.

Each `.ckpt` is a folder with an ordinary meshstore checkpoint, at the path that Lightning chose:

    state_dict, optimizer_states    what is large, by name and with no sharding
    trainer.pickle                  the rest of rank 0's checkpoint, as `torch.save` writes it
    per_rank                        each rank's random state, stateful loaders and data module

`ModelCheckpoint` looks for, deletes and links checkpoints as soon as a save returns. So during a
run it is answered from what has been asked for, and the folder follows in the same order.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning_utilities.core.apply_func import apply_to_collection
from torch.distributed.tensor import DTensor

from meshstore._jobs.checkpoints.by_path import PathCheckpointer, as_tensor, read_into
from meshstore._jobs.checkpoints.chores import Chore
from meshstore._state.objects import ModuleNames, PerRank, module_state, plain_state
from meshstore._state.optimizers import ParameterNames, named_state
from meshstore._tensors.values.tree import walk
from meshstore_core.errors import InvalidValueError
from meshstore_core.storage import location_of

from .._overrides import check_overrides
from ._resuming import Resumed, batch_size, monitored, random_state, reopen_epoch

__all__ = ["DDPStrategy", "ModelParallelStrategy", "load_from_checkpoint", "load_weights"]

TESTED = "2.6.6"

FilePath = str | Path
Module = TypeVar("Module", bound=pl.LightningModule)

_REPLACED = {
    "save_checkpoint": "self, checkpoint, filepath, storage_options",
    "load_checkpoint": "self, checkpoint_path, weights_only",
    "remove_checkpoint": "self, filepath",
    "lightning_module_state_dict": "self",
    "optimizer_state": "self, optimizer",
}
_REPLACED_IN_CALLBACK = {
    "file_exists": "self, filepath, trainer",
    "_link_checkpoint": "trainer, filepath, linkpath",
    "_save_checkpoint": "self, trainer, filepath",
}


class _Strategy(strategies.ParallelStrategy):
    """What the two strategies share. It stands before Lightning's own among their bases."""

    def __init__(
        self, *args: Any, checkpoint_options: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        check = partial(check_overrides, "lightning", TESTED)
        check(strategies.Strategy, _REPLACED, [pl.Trainer, _CheckpointConnector, ModelCheckpoint])
        check(ModelCheckpoint, _REPLACED_IN_CALLBACK, [ModelCheckpoint])
        check(_TrainingEpochLoop, {"on_run_start": "self, data_fetcher"}, [_TrainingEpochLoop])
        check(_FitLoop, {"on_advance_end": "self", "on_run_end": "self"}, [_FitLoop])
        super().__init__(*args, **kwargs)
        self._options = dict(checkpoint_options or {})
        for name in self._options.keys() - {"address", "store_name", "allow_pickle"}:
            raise InvalidValueError(
                f"checkpoint_options takes address, store_name and allow_pickle, and not {name}. "
                "ModelCheckpoint says when to save and what to keep."
            )
        self._checkpoints: PathCheckpointer | None = None
        self._is_running = False
        self._may_save_behind = False  # only for a `ModelCheckpoint`, whose next steps are queued
        self._exists: dict[str, bool] = {}  # what this run has saved, linked or removed
        self._broadcast_buffers: set[str] = set()  # DDP knows them, and is gone after a fit
        self._resumed: Resumed | None = None  # until training starts

    @property
    def _trainer(self) -> pl.Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _savers(self) -> list[ModelCheckpoint]:
        callbacks = self._trainer.checkpoint_callbacks
        return [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]

    # A run

    def setup_environment(self) -> None:
        if self._trainer.state.fn == "fit":
            self._refuse_arguments()
        super().setup_environment()
        self._is_running, self._exists, self._resumed = True, {}, None

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        assert self.model is not None
        self._broadcast_buffers |= ModuleNames(self.model).broadcast_buffers()
        if trainer.state.fn != "fit" or not self._savers or trainer.fast_dev_run:
            return
        with self._opened(None) as checkpoints:
            checkpoints.claim()
        for saver in self._savers:
            vars(saver).update(
                file_exists=partial(self._file_exists, saver),
                _link_checkpoint=self._link,
                _save_checkpoint=partial(self._save_behind, saver),
            )
        trainer.fit_loop.on_run_end = partial(self._end_training, trainer.fit_loop)

    def _end_training(self, loop: _FitLoop) -> None:
        """Scripts read or copy their checkpoints in `on_train_end`, so those must be there."""
        assert self._checkpoints is not None
        self._checkpoints.wait()
        for saver in self._savers:
            del saver._save_checkpoint
        type(loop).on_run_end(loop)

    def on_exception(self, exception: BaseException) -> None:
        if self._checkpoints is not None:
            self._checkpoints.close_after(exception)
        super().on_exception(exception)

    def teardown(self) -> None:
        checkpoints, self._checkpoints, self._is_running = self._checkpoints, None, False
        if checkpoints is not None:
            vars(self._trainer.fit_loop).pop("on_run_end", None)
            for saver in self._savers:
                for name in _REPLACED_IN_CALLBACK:
                    vars(saver).pop(name, None)
            checkpoints.close()
        super().teardown()

    def _refuse_arguments(self) -> None:
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            raise InvalidValueError("meshstore writes the checkpoints; remove the CheckpointIO")
        for logger in self._trainer.loggers:
            if getattr(logger, "_log_model", False) and self._savers:
                raise InvalidValueError(
                    f"{type(logger).__name__} uploads only checkpoints that are single files. Pass "
                    "it log_model=False."
                )

    @contextlib.contextmanager
    def _opened(self, path: FilePath | None) -> Iterator[PathCheckpointer]:
        """Yield the run's `Checkpointer`, or outside a run one for this call alone."""
        if self._checkpoints is not None:
            yield self._checkpoints
            return
        if self._is_running and self._trainer.state.fn == "fit" and self._savers:
            folder = location_of(self._savers[0].dirpath)
        else:
            folder = location_of(path).parent
        checkpoints = PathCheckpointer(str(folder), **self._options)
        if self._is_running:
            self._checkpoints = checkpoints
            yield checkpoints
        else:
            with checkpoints:
                yield checkpoints

    # Saving

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: FilePath, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise InvalidValueError("storage_options is for a CheckpointIO, and none is used")
        path = self.broadcast(os.fspath(filepath))
        rest = dict(checkpoint)
        state = {name: rest.pop(name) for name in self._large_entries() if name in rest}
        assert self.lightning_module is not None
        trainer = self.lightning_module._trainer  # None in a process that has spawned the ranks
        own = self._own_state(rest, trainer)
        if any(isinstance(value, DTensor) for value in walk(rest)):
            rest = apply_to_collection(rest, DTensor, DTensor.full_tensor)
        rest["meshstore"] = {"entries": list(state), "weights": list(state.get("state_dict", ()))}
        rest["meshstore"]["batch_size"] = None
        if trainer is not None:
            rest["meshstore"]["batch_size"] = batch_size(trainer)
            rest["meshstore"]["monitored"] = monitored(trainer)
            reopen_epoch(trainer.fit_loop, rest)
        state["trainer"] = {"pickle": _pickled(rest)} if self.is_global_zero else {}
        state["per_rank"] = PerRank(_pickled(own))
        buffers = [("state_dict", name) for name in self._broadcast_buffers]
        with self._opened(path) as checkpoints:
            checkpoints.save_to(path, checkpoint["global_step"], state, buffers)
            self._exists[path] = True
            if not self._may_save_behind:
                checkpoints.wait()

    def _save_behind(self, saver: ModelCheckpoint, trainer: pl.Trainer, filepath: str) -> None:
        self._may_save_behind = True
        try:
            type(saver)._save_checkpoint(saver, trainer, filepath)
        finally:
            self._may_save_behind = False

    def remove_checkpoint(self, filepath: FilePath) -> None:
        self._exists[os.fspath(filepath)] = False
        if self._checkpoints is not None:
            self._checkpoints.remove(os.fspath(filepath))
        elif self.is_global_zero:
            Chore(os.fspath(filepath)).do()

    def _link(self, trainer: pl.Trainer, filepath: str, linkpath: str) -> None:
        assert self._checkpoints is not None
        if os.path.abspath(filepath) != os.path.abspath(linkpath):
            self._checkpoints.link(linkpath, filepath)
            self._exists[linkpath] = True
        self.barrier()

    def _file_exists(self, saver: ModelCheckpoint, filepath: FilePath, trainer: pl.Trainer) -> bool:
        is_stored = type(saver).file_exists(saver, filepath, trainer)
        return self.broadcast(self._exists.get(os.fspath(filepath), is_stored))

    def _large_entries(self) -> list[str]:
        # Of ZeRO's state only rank 0 has anything, so that stays with the rest.
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self.optimizers):
            return ["state_dict"]
        return ["state_dict", "optimizer_states"]

    def _own_state(self, checkpoint: dict[str, Any], trainer: Any) -> dict[str, Any]:
        """Return what Lightning does not save, or takes from rank 0 although each has its own."""
        own: dict[str, Any] = {"random": random_state(self.root_device), "ranks": self.world_size}
        fit_loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        if "combined_loader" in fit_loop:
            own["loaders"] = fit_loop["combined_loader"]
        name = type(trainer and trainer.datamodule).__qualname__
        if name in checkpoint:
            own["datamodule"] = {name: checkpoint[name]}
        return own

    # Loading

    def load_checkpoint(
        self, checkpoint_path: FilePath, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = self.broadcast(os.fspath(checkpoint_path))
        with self._opened(path) as checkpoints:
            if path.startswith(("http:", "https:")) or not checkpoints.holds(path):
                return super().load_checkpoint(checkpoint_path, weights_only)
            state: dict[str, Any] = {"trainer": {"pickle": None}}
            checkpoints.restore_from(path, state)
            contents = _unpickled(state["trainer"]["pickle"], weights_only)["meshstore"]
            # The pickle is read again, so that all comes from one save even if another follows it.
            state = {"trainer": {"pickle": None}} | self._destinations(contents)
            if self._trainer.state.fn == "fit":
                state["per_rank"] = PerRank(None)
            checkpoints.restore_from(path, state)
        checkpoint: dict[str, Any] = _unpickled(state["trainer"]["pickle"], weights_only)
        note = checkpoint.pop("meshstore")
        self._resumed = Resumed(note["batch_size"], note["monitored"])
        if "per_rank" in state and state["per_rank"].value is not None:
            own = _unpickled(state["per_rank"].value, weights_only)
            # Ranks that were seeded alike must draw alike, as tensor parallelism needs.
            if self.world_size <= own["ranks"]:
                self._resumed.random_state = own["random"]
            checkpoint |= own.get("datamodule", {})
            if "loaders" in own:
                checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = own["loaders"]
        self._finish_load(checkpoint, {name: state.get(name) for name in contents["entries"]})
        return checkpoint

    def _finish_load(self, checkpoint: dict[str, Any], entries: dict[str, Any]) -> None:
        """Pass on the large entries that were read, for Lightning to load."""
        checkpoint |= {name: value for name, value in entries.items() if value is not None}

    def _destinations(self, contents: dict[str, list[str]]) -> dict[str, Any]:
        """Return where the large entries go. None asks for whole tensors, as Lightning loads."""
        entries = contents["entries"] if self._trainer.state.fn == "fit" else ["state_dict"]
        return dict.fromkeys(entries)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._resumed is not None:
            self._resumed.apply(self._trainer)
            self._resumed = None


class DDPStrategy(_Strategy, strategies.DDPStrategy):
    """Lightning's `DDPStrategy`, whose checkpoints do not stall the loop.

    It takes that class's arguments, and `checkpoint_options`: the `address`, `store_name` or
    `allow_pickle` of the `Checkpointer`. Tested with Lightning 2.6.6.

    Raises:
        InvalidValueError: This release of Lightning has changed a method that is replaced here.
    """


class ModelParallelStrategy(_Strategy, strategies.ModelParallelStrategy):
    """Like `DDPStrategy`, for a module that shards itself with FSDP2 or tensor parallelism."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self._save_distributed_checkpoint:
            raise InvalidValueError(
                "a checkpoint is a folder, so leave save_distributed_checkpoint out. It records no "
                "sharding, and load_weights fills any model from it."
            )

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        return plain_state(self.model, ModuleNames(self.model))  # type: ignore[no-any-return]

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        assert self.model is not None
        names = ParameterNames({("state_dict",): self.model}, {})
        return named_state(optimizer, names) or optimizer.state_dict()

    def _destinations(self, contents: dict[str, list[str]]) -> dict[str, Any]:
        assert self.lightning_module is not None
        destinations: dict[str, Any] = {"state_dict": self.model}
        if not self.lightning_module.strict_loading:
            own = self.lightning_module_state_dict()
            destinations["state_dict"] = {name: own.get(name) for name in contents["weights"]}
        if self._trainer.state.fn == "fit" and "optimizer_states" in contents["entries"]:
            destinations["optimizer_states"] = list(self.optimizers)
        return destinations

    def _finish_load(self, checkpoint: dict[str, Any], entries: dict[str, Any]) -> None:
        """A dict that stood for the module has filled its tensors, but not its extra state."""
        assert self.model is not None
        loaded = entries["state_dict"]
        if loaded is self.model:
            return
        names, state = ModuleNames(self.model), module_state(self.model)
        for name in list(state):
            if names.plain(name) in loaded:
                state[name] = loaded[names.plain(name)]
            else:
                del state[name]
        self.model.load_state_dict(state, strict=False)


def load_weights(module: torch.nn.Module, path: FilePath) -> None:
    """Fill a module, which may be sharded, from a checkpoint. It needs no `Trainer` and no store.

    Raises:
        MismatchError: The module has other entries than the checkpoint.
    """
    read_into(os.fspath(path), {"state_dict": module})


def load_from_checkpoint(cls: type[Module], path: FilePath, **kwargs: Any) -> Module:
    """Do what `cls.load_from_checkpoint(path, **kwargs)` does for a checkpoint that is one file."""
    if os.path.isfile(path):
        return cls.load_from_checkpoint(path, **kwargs)
    state: dict[str, Any] = {"state_dict": None, "trainer": None}
    read_into(os.fspath(path), state)
    checkpoint = _unpickled(state["trainer"]["pickle"], kwargs.get("weights_only"))
    file = io.BytesIO()
    torch.save(checkpoint | {"state_dict": state.pop("state_dict")}, file)
    file.seek(0)
    return cls.load_from_checkpoint(file, **kwargs)


def _pickled(value: object) -> torch.Tensor:
    file = io.BytesIO()
    torch.save(value, file)
    return as_tensor(file.getbuffer())


def _unpickled(pickled: torch.Tensor, weights_only: bool | None) -> Any:
    return torch.load(io.BytesIO(pickled.numpy().data), "cpu", weights_only=weights_only)
