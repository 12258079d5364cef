"""A run of Lightning's `Trainer`, as the settings of a `support.jobs.Job` describe it."""

import os
import random
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from meshstore._jobs.checkpoints import by_path
from meshstore._jobs.checkpoints.writer import Writer
from meshstore.integrations import lightning as ours
from support import jobs

EXAMPLES = 36


class Model(pl.LightningModule):
    def __init__(self, width=7, is_sharded=False, losses=()):
        super().__init__()
        self.save_hyperparameters("width")
        self.is_sharded, self.losses = is_sharded, losses
        self.net = nn.Sequential(nn.Linear(3, width), nn.Dropout(0.2), nn.Linear(width, 1))
        if not is_sharded:  # it differs between ranks, until DDP broadcasts it
            self.register_buffer("last_input", torch.zeros(3))

    def configure_model(self):
        if self.is_sharded:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def training_step(self, batch):
        numbers, inputs = batch
        jobs.say("batch", numbers.tolist())
        if not self.is_sharded:
            self.last_input = inputs[0].clone()
        return self.net(inputs).square().mean()

    def validation_step(self, batch):
        jobs.say("validated", [self.global_step, jobs.digest(self.net)])
        self.log("loss", self.losses[self.global_step // 2 - 1], sync_dist=True, batch_size=1)


class Counter(pl.Callback):
    """Counts the steps in a state of its own, and reports."""

    steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]

    def on_train_start(self, trainer, model):
        self.report("began", trainer)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == jobs.settings().get("kill_at"):
            self.report("killed", trainer)
            jobs.kill_all_ranks(getattr(trainer.strategy, "_checkpoints", None))
        jobs.say("drawn", random.random())
        self.steps += 1

    def on_train_end(self, trainer, model):
        self.report("ended", trainer)

    def report(self, topic, trainer):
        others = trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler, self
        jobs.say(topic, [trainer.global_step, jobs.digest(trainer.lightning_module, *others)])


class Reader(pl.Callback):
    """Reads the newest checkpoint back on every rank, while storage is slow."""

    def setup(self, *_, **__):
        write = Writer._write
        Writer._write = lambda *args: (time.sleep(0.3), write(*args))

    def on_train_batch_start(self, trainer, model, *_):
        if trainer.global_step:
            self.compare(model)

    def on_train_end(self, trainer, model):
        by_path._saving.clear()  # so the loader does not wait, like a script that copies the files
        self.compare(model)
        trainer.strategy.barrier()
        model.net[0].bias.data += 1
        trainer.save_checkpoint(trainer.checkpoint_callback.best_model_path)
        by_path._saving.clear()
        self.compare(model)

    def compare(self, model):
        loaded = ours.load_from_checkpoint(Model, "out/newest.ckpt")
        jobs.say("read", jobs.digest(model.net) == jobs.digest(loaded.net))


def main(kind="ddp", plain=False, resume=None, losses=(), saving=None, arguments=(), **settings):
    size = int(os.environ["WORLD_SIZE"])
    module = pl.strategies if plain else ours
    options = {} if plain else {"checkpoint_options": {"address": settings["address"]}}
    if kind == "fsdp":
        strategy = module.ModelParallelStrategy(size, 1, **options)
    else:
        strategy = module.DDPStrategy(**options)
    if "hold_from" in settings:
        jobs.hold_writes_from(settings["hold_from"])
    if "s3://" in str(saving):
        from obstore.fsspec import register

        os.environ["AWS_ALLOW_HTTP"] = "true"
        register("s3")

    pl.seed_everything(1)
    model = Model(is_sharded=kind == "fsdp", losses=losses)
    data = torch.utils.data.TensorDataset(torch.arange(EXAMPLES), torch.randn(EXAMPLES, 3))
    loader = torch.utils.data.DataLoader(data, settings.get("batch_size", 3), shuffle=True)
    callbacks = [Counter(), pl.callbacks.LambdaCallback(on_fit_start=seed_each_rank)]
    if "reads_back" in settings:
        callbacks.append(Reader())
    if saving is not None:
        callbacks.append(pl.callbacks.ModelCheckpoint(**{"dirpath": "out"} | saving))
    defaults = {"max_epochs": 2, "logger": False, "num_sanity_val_steps": 0}
    defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
    defaults |= {"enable_checkpointing": saving is not None, "limit_val_batches": int(bool(losses))}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=size,
        strategy=strategy,
        callbacks=callbacks,
        **defaults | dict(arguments),
    )
    trainer.fit(model, loader, torch.utils.data.DataLoader(data), ckpt_path=resume)
    jobs.say("weights", jobs.digest(model))
    if "then_save" in settings:
        trainer.save_checkpoint(settings["then_save"], weights_only=True)
    if losses:
        trainer.validate(model, loader, ckpt_path=trainer.checkpoint_callback.best_model_path)
        jobs.say("best", jobs.digest(model))


def seed_each_rank(trainer, model):
    torch.manual_seed(trainer.global_rank)


if __name__ == "__main__":
    main(**jobs.settings())
