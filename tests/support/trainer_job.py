"""A run of Hugging Face's `Trainer`, as the settings of a `support.jobs.Job` describe it."""

import os
import signal

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from transformers.distributed import DistributedConfig

from meshstore.integrations.transformers import CheckpointMixin
from support import jobs

EXAMPLES = 36


class Counter(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    """Counts the steps in a state of its own, reports, and ends the job when it is told to."""

    def __init__(self, settings):
        self.settings, self.steps = settings, 0

    def state(self):
        return {"args": {}, "attributes": {"steps": self.steps}}

    def on_train_begin(self, args, state, control, model, optimizer, lr_scheduler, **_):
        jobs.say("began", [state.global_step, jobs.digest(model, optimizer, lr_scheduler)])

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        if state.global_step == self.settings.get("signal_at") and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_save(self, args, state, control, model, optimizer, lr_scheduler, **_):
        if state.global_step == self.settings.get("kill_at"):
            jobs.say("killed", [state.global_step, jobs.digest(model, optimizer, lr_scheduler)])
            steps = getattr(self.trainer, "_kept_steps", None)
            jobs.kill_all_ranks(steps and steps.checkpoints)


def build_model(kind):
    options = {"attention_dropout": 0.1}
    if "fsdp" in kind:
        options["distributed_config"] = DistributedConfig(fsdp_size=int(os.environ["WORLD_SIZE"]))
    model = transformers.AutoModelForCausalLM.from_pretrained(jobs.settings()["base"], **options)
    if "lora" in kind:
        saved_whole = None if "fsdp" in kind else ["norm"]
        config = peft.LoraConfig(r=2, lora_dropout=0.1, modules_to_save=saved_whole)
        model = peft.get_peft_model(model, config)
    return model


def main(kind="ddp", plain=False, resume=None, losses=(), arguments=(), options=(), **settings):
    tokens = torch.randint(3, 40, (EXAMPLES, 6), generator=torch.Generator().manual_seed(0))
    tokens[:, 0] = torch.arange(EXAMPLES)  # each begins with its number
    data = datasets.Dataset.from_dict({"input_ids": tokens.tolist(), "labels": tokens.tolist()})
    defaults = {"output_dir": "out", "use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True}
    defaults |= {"per_device_train_batch_size": 3, "num_train_epochs": 2, "save_steps": 2}
    defaults |= {"data_seed": 1}  # or each rank would shuffle by its own seed
    defaults |= {"learning_rate": 0.01, "warmup_steps": 2, "weight_decay": 0.1, "bf16": False}
    base, args, options = transformers.Trainer, transformers.TrainingArguments, dict(options)
    if "sft" in kind:
        base, args = trl.SFTTrainer, trl.SFTConfig
        words = tokenizers.models.WordLevel({str(n): n for n in range(40)}, "0")
        options["processing_class"] = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
        )

    class Watched(base):
        def training_step(self, model, inputs, *others):
            jobs.say("batch", inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *others)

        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_loss"] = losses[self.state.global_step // 2 - 1]
            return output

    class Ours(CheckpointMixin, Watched):
        pass

    if "hold_from" in settings:
        jobs.hold_writes_from(settings["hold_from"])
    if "address" in settings and not plain:
        options["checkpoint_options"] = {"address": settings["address"]}
    args, counter = args(**defaults | dict(arguments)), Counter(settings)
    transformers.set_seed(1)
    counter.trainer = trainer = (Watched if plain else Ours)(
        model=build_model(kind),
        args=args,
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        callbacks=[counter],
        **options,
    )
    torch.manual_seed(args.process_index)
    if "scaler" in kind:  # Accelerate makes one only on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    if resume == "last":
        resume = transformers.trainer_utils.get_last_checkpoint("out")
    trainer.train(resume_from_checkpoint=resume)
    scaler = [trainer.accelerator.scaler] if "scaler" in kind else []
    state = jobs.digest(trainer.model, trainer.optimizer, trainer.lr_scheduler, *scaler)
    jobs.say("ended", [trainer.state.global_step, counter.steps, state])
    jobs.say("model", jobs.digest(trainer.model))
    jobs.say("best", trainer.state.best_model_checkpoint)


if __name__ == "__main__":
    main(**jobs.settings())
