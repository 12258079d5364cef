"""Actors as the ranks of a job."""

import os
from typing import Any

import torch
import torch.distributed as dist
from monarch.actor import current_rank

from .timing import Yardstick, first_start_to_last_end


def join(size: int, rendezvous_file: str | None = None) -> int:
    """Join a gloo group or, with no file, a fake one. Returns this actor's rank."""
    rank: int = current_rank().rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    # More threads than cores would slow the reference and flatter the store.
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    if rendezvous_file is None:
        dist.init_process_group("fake", rank=rank, world_size=size)
    else:
        dist.init_process_group("gloo", f"file://{rendezvous_file}", rank=rank, world_size=size)
    return rank


def copy_on(ranks: Any) -> Yardstick:
    async def copy() -> float:
        return first_start_to_last_end(await ranks.copy.call())

    return Yardstick("copy", copy)


async def checked_get(ranks: Any) -> float:
    """In calls of their own, so that no rank clears or checks while another is timed."""
    await ranks.clear.call()
    seconds = first_start_to_last_end(await ranks.get.call())
    await ranks.check.call()
    return seconds
