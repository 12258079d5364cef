"""Train a Llama under FSDP2 while tensor-parallel generators on another mesh follow it.

The trainers publish the model at every step. The generators read each version while the trainers
work on the next, and must then give the logits that the trainers gave.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from monarch.actor import Actor, current_rank, current_size, endpoint, this_host
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, LlamaConfig

import meshstore as ts

KEY = "policy"
PROMPT = torch.arange(1, 17).unsqueeze(0)
TOLERANCE = 1e-3  # relative to the largest logit, as the two meshes round their sums differently
SMALL = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


class Rank(Actor):
    """One rank of a mesh, which is a gloo process group of its own."""

    @endpoint
    async def join(self, model_name: str | None, rendezvous_file: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)  # as torchrun does: the ranks share the cores
        rank, size = current_rank().rank, current_size()["gpus"]
        dist.init_process_group(
            "gloo", init_method=f"file://{rendezvous_file}", rank=rank, world_size=size
        )
        torch.manual_seed(0)
        if model_name:
            self.model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
        else:
            config = LlamaConfig(**SMALL, num_attention_heads=4, num_key_value_heads=2)
            self.model = AutoModelForCausalLM.from_config(config)
        self.parallelize(init_device_mesh("cpu", (size,)))
        torch.manual_seed(rank)

    @endpoint
    async def leave(self) -> None:
        dist.destroy_process_group()

    @torch.no_grad()
    def logits(self) -> torch.Tensor:
        return self.model(PROMPT).logits


class Trainer(Rank):
    def parallelize(self, mesh: DeviceMesh) -> None:
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    @endpoint
    async def train(self) -> torch.Tensor:
        tokens = torch.randint(self.model.config.vocab_size, (2, 16))
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.logits()

    @endpoint
    async def publish(self, step: int) -> None:
        await ts.put_state_dict(self.model.state_dict(), KEY, version=step)


class Generator(Rank):
    def parallelize(self, mesh: DeviceMesh) -> None:
        # If the heads do not divide among the ranks, shard the weights but replicate attention.
        heads = Replicate() if self.model.config.num_key_value_heads % mesh.size() else None
        plan = {
            "self_attn.[qkv]_proj": ColwiseParallel(output_layouts=heads),
            "self_attn.o_proj": RowwiseParallel(input_layouts=heads),
            "mlp.gate_proj": ColwiseParallel(use_local_output=False),
            "mlp.up_proj": ColwiseParallel(use_local_output=False),
            "mlp.down_proj": RowwiseParallel(),
        }
        for layer in self.model.model.layers:
            parallelize_module(layer, mesh, plan, src_data_rank=None)

    @endpoint
    async def load(self, version: int) -> torch.Tensor:
        await ts.get_state_dict(KEY, self.model, version=version)
        return self.logits()


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found - expected).abs().max() / expected.abs().max()).item()


async def sync(trainers: Any, generators: Any, steps: int) -> None:
    expected: dict[int, torch.Tensor] = {}
    failures: list[str] = []
    # This is here only to check every version. Without it, slow generators skip to the newest.
    may_publish = asyncio.Semaphore(1)

    async def train() -> None:
        for step in range(1, steps + 1):
            expected[step] = (await trainers.train.call()).item(gpus=0)
            await may_publish.acquire()
            await trainers.publish.call(step)

    async def follow() -> None:
        version = 0
        while version < steps:
            await ts.wait(KEY, after=version)
            async with ts.pin(KEY) as version:  # keeps this version while newer ones appear
                may_publish.release()
                logits = torch.stack(list((await generators.load.call(version)).values()))
            errors = {step: relative_error(logits, each) for step, each in expected.items()}
            if [step for step, error in errors.items() if error < TOLERANCE] == [version]:
                print(f"version {version}: logits match within {errors[version]:.1e}", flush=True)
            else:  # the logits must match this step's and no other's
                failures.append(f"version {version}: the errors against each step are {errors}")

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(train())
        tasks.create_task(follow())
    if failures:
        raise SystemExit("\n".join(failures))
    print(f"OK: {generators.size()} generators followed {trainers.size()} trainers, {steps} steps")


async def run(model_name: str | None, trainer_count: int, generator_count: int, steps: int) -> None:
    await ts.initialize(num_storage_volumes=trainer_count)
    trainer_procs = this_host().spawn_procs({"gpus": trainer_count})
    generator_procs = this_host().spawn_procs({"gpus": generator_count})
    try:
        with tempfile.TemporaryDirectory() as folder:
            trainers = trainer_procs.spawn("trainers", Trainer)
            generators = generator_procs.spawn("generators", Generator)
            await trainers.join.call(model_name, f"{folder}/trainers")
            await generators.join.call(model_name, f"{folder}/generators")
            await sync(trainers, generators, steps)
            await trainers.leave.call()
            await generators.leave.call()
    finally:
        await trainer_procs.stop()
        await generator_procs.stop()
        await ts.shutdown()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Llama's Hugging Face name (default: a small random one)")
    parser.add_argument("--trainers", type=int, default=2, help="FSDP2 ranks (default: 2)")
    parser.add_argument("--generators", type=int, default=2, help="TP ranks (default: 2)")
    parser.add_argument("--steps", type=int, default=3, help="versions to publish (default: 3)")
    args = parser.parse_args(argv)
    if min(args.trainers, args.generators, args.steps) < 1:
        parser.error("--trainers, --generators and --steps must be at least 1")
    asyncio.run(run(args.model, args.trainers, args.generators, args.steps))


if __name__ == "__main__":
    main()
