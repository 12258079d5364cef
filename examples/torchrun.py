"""Reshard through a store that the ranks of a torchrun job start together.

On one node:    torchrun --standalone --nproc-per-node 2 examples/torchrun.py
On each of two: torchrun --nnodes 2 --node-rank <0 or 1> --master-addr <node 0's address> \\
                    --nproc-per-node 2 examples/torchrun.py
"""

import asyncio

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor, zeros

import meshstore as ts


async def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    await ts.initialize_spmd()  # a volume for each rank, on that rank's node

    weights = torch.arange(1001.0 * 515).view(1001, 515)
    await ts.put("weights", distribute_tensor(weights, mesh, [Shard(0)], src_data_rank=None))
    await ts.wait("weights", timeout=60)  # it appears once every rank has put its rows

    columns = zeros(weights.shape, device_mesh=mesh, placements=[Shard(1)])
    await ts.get("weights", columns)
    torch.testing.assert_close(columns.full_tensor(), weights, rtol=0, atol=0)

    if dist.get_rank() == 0:
        for volume in (await ts.usage()).volumes:
            print(f"volume {volume.rank}: {volume.used_bytes:,} bytes, by {volume.transport}")
        print(f"OK: {mesh.size()} ranks put rows and got columns")

    await ts.shutdown()  # from every rank; the volumes stay until the last has called it
    dist.destroy_process_group()


if __name__ == "__main__":
    asyncio.run(main())
