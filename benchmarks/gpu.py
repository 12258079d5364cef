"""Check and time the GPU path against a pinned `copy_`. Needs torch, NumPy and a GPU, and no store.

It runs the real ring and the real copy kernel between a GPU tensor and host memory that stands for
the volumes, of whose rows the tensor is a column shard. Without the compiled kernel
the check still holds, and the times mean little.
"""

import asyncio
import runpy
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

STORE = Path(__file__).parent.parent / "store"
sys.path.append(str(STORE))

from meshstore_core.copying import engine  # noqa: E402
from meshstore_core.copying.plan import Selection, Span  # noqa: E402

# By its path, so that none of the client's other dependencies need be installed.
staging = SimpleNamespace(**runpy.run_path(str(STORE / "meshstore/_tensors/transports/staging.py")))

ROWS, COLUMNS, SHARDS = 65_536, 16_384, 2  # of bf16, which makes a shard of 1 GiB


async def transfer(stored, tensor, *, into_tensors):
    """Between `tensor` and the first columns of `stored`."""
    width, pitch = tensor.shape[1] * stored.itemsize, stored.shape[1] * stored.itemsize
    memory = Span.of(stored.view(torch.uint8).view(-1).numpy().data).buffers
    columns = Span(Selection.of([(0, 1, 0, width, len(stored), pitch)]), memory)

    async def move(batch, buffers):
        [box] = batch
        theirs = columns.part(box.corner[0] * width, box.corner[0] * width + box.nbytes)
        ours = Span(Selection.of([(0, 1, 0, box.nbytes)]), buffers)
        ends = (theirs, ours) if into_tensors else (ours, theirs)
        await engine.copy(*ends, engine.method_for(box.nbytes), torch.get_num_threads())

    streams = staging.Streams([tensor])
    await staging.stage([(tensor, stored.dtype)], move, streams, into_tensors=into_tensors)


async def seconds(copy):
    samples = []
    for _ in range(7):
        torch.accelerator.synchronize()
        start = time.perf_counter()
        await copy()
        torch.accelerator.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[2:])


def keep_busy(shard):
    """Queue slow work, so that whatever does not wait for this stream overtakes it."""
    scratch = shard.clone()
    for _ in range(200):
        scratch.neg_()


async def check(stored, shard):
    """Behind slow work on a side stream, with a cast, and into a strided tensor."""
    with torch.Stream(shard.device):
        late = torch.zeros_like(shard)
        keep_busy(shard)
        late.copy_(shard)
        await transfer(stored.zero_(), late, into_tensors=False)
        arrived = torch.empty(shard.shape[::-1], device=shard.device).t()
        keep_busy(shard)
        arrived.zero_()
        await transfer(stored, arrived, into_tensors=True)
    torch.accelerator.synchronize()
    is_put_right = torch.equal(stored[:, : shard.shape[1]], shard.cpu())
    if not (is_put_right and torch.equal(arrived, shard.float())):
        sys.exit("Wrong values arrived.")
    print("The values are right.")


async def main(rows=ROWS, columns=COLUMNS):
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        sys.exit("This needs a GPU, or another device of torch.accelerator.")
    print("The copy kernel is", "compiled." if engine.IS_COMPILED else "not compiled.")
    stored = torch.empty(rows, columns, dtype=torch.bfloat16)
    shard = torch.randn(rows, columns // SHARDS, dtype=torch.bfloat16).to(device)
    pinned = shard.cpu().pin_memory()
    await check(stored, shard)
    for name, into_tensors, pair in ("put", False, (pinned, shard)), ("get", True, (shard, pinned)):

        async def reference(pair=pair):
            torch.Tensor.copy_(*pair)

        taken = await seconds(lambda into=into_tensors: transfer(stored, shard, into_tensors=into))
        ratio = taken / await seconds(reference)
        print(
            f"{name}: {shard.nbytes / taken / 1e9:.1f} GB/s, {ratio:.2f} of a pinned copy_'s time"
        )


if __name__ == "__main__":
    asyncio.run(main())
