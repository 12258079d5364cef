"""Brings back what Lightning itself does not: the random state, and the place in the data.

In the middle of an epoch, Lightning takes up its count of batches but starts the loader again. So
it repeats the epoch's first examples, and never reaches its last.
"""

import itertools
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loops.fit_loop import _FitLoop
from torch.utils import data


@dataclass
class Resumed:
    """What a checkpoint had for this rank. If any rank is new, none has a random state."""

    batch_size: int | None
    monitored: dict[str, float]
    random_state: dict[str, Any] | None = None

    def apply(self, trainer: pl.Trainer) -> None:
        """Call it as training starts, when the loader exists and the loops have their counts."""
        if self.random_state is not None:
            _set_random_state(self.random_state, trainer.strategy.root_device)
        _resume_plateaus(trainer, self.monitored)
        _complete_epoch(trainer.fit_loop)
        size = batch_size(trainer)
        if self.batch_size is not None and size is not None:
            _resume_data(trainer, self.batch_size, size)


def random_state(device: torch.device) -> dict[str, Any]:
    name, words, *others = np.random.get_state()
    state: dict[str, Any] = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    state["numpy"] = name, np.asarray(words).tolist(), *others  # `weights_only` takes no array
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def _plain_loader(loop: _FitLoop) -> Any:
    """Return the training loader, if the epoch alone decides its order and nothing resumes it."""
    loaders = loop._combined_loader.flattened if loop._combined_loader is not None else []
    if len(loaders) != 1 or type(loaders[0]) is not data.DataLoader:
        return None
    datamodule = loop.trainer.datamodule  # type: ignore[attr-defined]
    if datamodule is not None and datamodule.state_dict():
        return None
    is_plain = type(loaders[0].sampler) is data.DistributedSampler
    return loaders[0] if is_plain and type(loaders[0].batch_sampler) is data.BatchSampler else None


def batch_size(trainer: pl.Trainer) -> int | None:
    """Return how many examples all ranks take at a time, if their place can be found again."""
    loader = _plain_loader(trainer.fit_loop)
    if loader is None:
        return None
    return int(loader.batch_sampler.batch_size * loader.sampler.num_replicas)


def _complete_epoch(loop: _FitLoop) -> None:
    """If an epoch has ended, have the next begin like any other.

    With `max_steps` Lightning would cut that one short. After a save at the last batch it would not
    count it as started, so that a later resume would begin its epoch again.
    """
    epochs: Any = loop.epoch_progress.current
    is_last_batch = loop.epoch_loop.batch_progress.is_last_batch
    if loop.restarted_on_epoch_end:
        loop.epoch_progress.increment_completed()
    elif not is_last_batch or epochs.started > epochs.processed:
        return
    totals: Any = loop.epoch_progress.total
    totals.ready = totals.started
    loop.reset_restart_stage()
    loop._restarting = False
    if not loop.epoch_loop.restarted_on_train_batch_end:  # then it resets its own counts
        loop.epoch_loop.restarting = False
        loop.epoch_loop.reset_restart_stage()


def reopen_epoch(loop: _FitLoop, checkpoint: dict[str, Any]) -> None:
    """Record as unfinished an epoch that was stopped early, which Lightning counts as done."""
    loader = _plain_loader(loop)
    epochs: Any = loop.epoch_progress.current
    if loader is None or "loops" not in checkpoint or loop.epoch_loop.batch_progress.is_last_batch:
        return
    if epochs.started == epochs.processed == loader.sampler.epoch + 1:
        for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
            counts["processed"] = counts["completed"] = counts["started"] - 1


def monitored(trainer: pl.Trainer) -> dict[str, float]:
    """Return the metrics that schedulers such as `ReduceLROnPlateau` wait for."""
    metrics = {}
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and config.monitor in trainer.callback_metrics:
            metrics[config.monitor] = float(trainer.callback_metrics[config.monitor])
    return metrics


def _resume_plateaus(trainer: pl.Trainer, saved: dict[str, float]) -> None:
    """Give those schedulers their step for the checkpoint's epoch, which Lightning leaves out."""
    loop, module = trainer.fit_loop, trainer.lightning_module
    epochs: Any = loop.epoch_progress.current

    def step() -> None:
        if not module.automatic_optimization or not loop.epoch_loop.batch_progress.is_last_batch:
            return
        metrics = saved | monitored(trainer)
        for config in trainer.lr_scheduler_configs:
            is_due = config.interval == "epoch" and epochs.processed % config.frequency == 0
            if is_due and config.reduce_on_plateau and config.monitor in metrics:
                module.lr_scheduler_step(config.scheduler, metrics[config.monitor])

    def on_advance_end() -> None:
        del loop.on_advance_end
        loop.on_advance_end()
        if loop.restarting:
            step()

    if loop.restarted_on_epoch_end or loop.resumed_on_epoch_end:
        step()
    elif epochs.started > epochs.processed:
        loop.on_advance_end = on_advance_end  # type: ignore[method-assign]


def _resume_data(trainer: pl.Trainer, saved_size: int, size: int) -> None:
    """Have the first epoch go on after the examples that it has had, and not start over."""
    loop, loader = trainer.fit_loop.epoch_loop, _plain_loader(trainer.fit_loop)
    progress: Any = loop.batch_progress
    batches = progress.current.processed * saved_size // size
    batches -= batches % trainer.accumulate_grad_batches  # no checkpoint has the gradients
    has_ended = progress.is_last_batch and progress.current.processed == progress.current.ready
    if has_ended or batches > trainer.num_training_batches:
        batches = int(trainer.num_training_batches)
    progress.increment_by(batches - progress.current.processed, has_ended)
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def on_run_start(data_fetcher: Any) -> None:
        del loop.on_run_start
        batches_done = loop.batch_progress.current.ready
        if batches_done == 0:
            iter(data_fetcher)  # as at the start of any epoch, which draws a random number
        elif batches_done < trainer.num_training_batches:
            batches = loader.batch_sampler
            batches.sampler = _Remainder(loader.sampler, batches_done * batches.batch_size)
            with torch.random.fork_rng(devices=[]):
                iter(data_fetcher)
        loop.on_run_start(data_fetcher)

    loop.on_run_start = on_run_start  # type: ignore[method-assign]


class _Remainder(data.Sampler[int]):
    """A sampler whose first pass leaves out its first indices."""

    def __init__(self, sampler: data.DistributedSampler[int], skipped: int) -> None:
        self._sampler, self._skipped = sampler, skipped

    def __iter__(self) -> Iterator[int]:
        skipped, self._skipped = self._skipped, 0
        return itertools.islice(self._sampler, skipped, None)

    def __len__(self) -> int:
        return len(self._sampler)
