"""The groups of rows, in the order that they run. To add one, write its module and list it here."""

from importlib import import_module

from .rows import Result
from .setup import Setup

# Names of modules in `groups`, imported on use because they need torch.
GROUPS = (
    "tensor",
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
    "startup",
)


async def measure_group(name: str, setup: Setup) -> list[Result]:
    group = import_module(f".groups.{name}", __package__)
    return [result async for result in group.measure(setup)]
