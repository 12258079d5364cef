"""Times how long each save holds Hugging Face's `Trainer`, with `CheckpointMixin` and without.

    python benchmarks/trainer_stall.py
    torchrun --standalone --nproc-per-node 2 benchmarks/trainer_stall.py

The model has the shape of SmolLM2-135M, in float32 with AdamW, and the files go where TMPDIR says.
A real run trains for minutes between saves. In place of that, each step first waits until the last
save is on the disk. The Trainer's own save returns without syncing its files, which favours it.
"""

import argparse
import os
import statistics
import tempfile
import time
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments

from meshstore.integrations.transformers import CheckpointMixin

SHAPE = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}


def stalls(base: type[Trainer], model: LlamaForCausalLM, saves: int) -> list[float]:
    """Return the seconds from the start of each save until all ranks can go on."""
    seconds = []

    class Timed(base):
        def _save_checkpoint(self, *args: Any) -> None:
            self.accelerator.wait_for_everyone()
            started = time.perf_counter()
            super()._save_checkpoint(*args)
            self.accelerator.wait_for_everyone()
            seconds.append(time.perf_counter() - started)
            if base is CheckpointMixin:
                self._kept_steps.checkpoints.wait()
            else:
                os.sync()

    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, max_steps=saves, save_steps=1, save_total_limit=2)
        args.per_device_train_batch_size, args.disable_tqdm = 1, True
        [args.output_dir] = broadcast_object_list([folder])
        data = [{"input_ids": [1, 2], "labels": [1, 2]}] * saves * args.world_size
        trainer = Timed(model, args, train_dataset=data)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.accelerator.wait_for_everyone()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--saves", type=int, default=5, help="the first is shown apart")
    options = parser.parse_args()
    if not torch.accelerator.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=options.layers, **SHAPE))
    own_first, *own = stalls(Trainer, model, options.saves)
    our_first, *ours = stalls(CheckpointMixin, model, options.saves)
    if os.environ.get("RANK", "0") != "0":
        return
    print(f"{12 * model.num_parameters() / 1e9:.2f} GB a step. The stall of a save, in seconds:")
    print(f"{'':16}{'Trainer':>10}{'meshstore':>10}{'ratio':>8}")
    rows = {"first": (own_first, our_first)}
    rows["median of later"] = statistics.median(own), statistics.median(ours)
    for name, (theirs, with_mixin) in rows.items():
        print(f"{name:16}{theirs:10.3f}{with_mixin:10.3f}{with_mixin / theirs:8.2f}")


if __name__ == "__main__":
    main()
