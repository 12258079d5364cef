"""One module for each group of rows, which `--only` picks by name.

To add a group, write a module with an async generator `measure(setup)`, and list it here.
"""

from importlib import import_module

from ..rows import Result
from ..setup import Setup

# In the order that they run. Each is imported on use, because it needs torch.
GROUPS = (
    "tensor",
    "kernel",
    "first_put",
    "view",
    "reshard",
    "state_dict",
    "many_writers",
    "small",
    "batch",
    "sizes",
    "transports",
    "responsive",
    "crowd",
    "peers",
    "network",
    "checkpoint",
    "training",
    "replicas",
    "startup",
)


async def measure_group(name: str, setup: Setup) -> list[Result]:
    group = import_module(f".{name}", __package__)
    return [result async for result in group.measure(setup)]
