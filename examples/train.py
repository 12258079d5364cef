"""A plain FSDP2 training script that survives being killed, and resumes on any number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/train.py runs/demo

Kill it at any moment and start it again, with 1, 2, 3, 4 or 6 ranks. On SIGTERM it first saves the
step that it is in. The folder may also be a URL, such as s3://bucket/demo. To resume from the
memory of a `meshstore serve`, pass its address file as --address.
"""

import argparse
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import meshstore.sync as ts

BATCH = 12  # over all ranks, so that the loss does not depend on their number

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--save-every", type=int, default=20)
parser.add_argument("--address")
args = parser.parse_args()

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 250), nn.GELU(), nn.Linear(250, 10))
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def train(step: int) -> float:
    batch = torch.randn(BATCH, 10, generator=torch.Generator().manual_seed(step))
    inputs = batch.chunk(mesh.size())[dist.get_rank()]
    loss = nn.functional.mse_loss(model(inputs), inputs.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    dist.all_reduce(total := loss.detach())
    if dist.get_rank() == 0:
        print(f"step {step}: loss {total / mesh.size():.8f}", flush=True)
    return total.item() / mesh.size()


state = {"model": model, "optimizer": optimizer, "schedule": schedule}
with ts.Checkpointer(
    args.folder, keep=3, keep_best=1, signals=[signal.SIGTERM], address=args.address
) as checkpoints:
    done = checkpoints.restore(state) or 0
    for step in range(done + 1, args.steps + 1):
        loss = train(step)
        if checkpoints.should_save() or step % args.save_every == 0:
            checkpoints.save(step, state, metric=loss)
        if checkpoints.preempted:
            break

dist.destroy_process_group()
