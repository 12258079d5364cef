"""Random training states for real ranks, from wrappers, ties, groups, odd keys and layouts."""

import io
import random
from collections import OrderedDict

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

LAYOUTS = ["replicated", "ddp", "zero", "fsdp", "tp", "stages", "renumbered", "experts", "own mesh"]
KEYS = ["a", "a.b", 3, "3", 2**63, "\0metadata", "__ranks__", "rank0", ("t", 1), "", None]


class Loader:
    """An object whose state differs by rank in its values, its keys and their order."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


def build(seed, is_saved, meshes):
    """This rank's state. Both sides have the same structure, unless chance says otherwise."""
    rank, chance = dist.get_rank(), random.Random(seed)
    own = random.Random(f"{seed} {is_saved}")  # what the two sides choose apart
    layout = LAYOUTS[seed % len(LAYOUTS)]
    is_apart = layout in ("stages", "renumbered", "own mesh")
    torch.manual_seed(2 * seed + is_saved + 1000 * rank * is_apart)
    first = 3 * rank if layout == "stages" else 0
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)]
    if chance.random() < 0.4 and layout != "tp":
        layers[2].weight = layers[0].weight
    if own.random() < 0.3 and layout != "tp":
        layers[2] = checkpoint_wrapper(layers[2])
    model = nn.Sequential(OrderedDict((str(first + n), layer) for n, layer in enumerate(layers)))
    if layout == "renumbered" and chance.random() < 0.5 and rank == 0:
        model.append(nn.Linear(4, 4))
    if is_apart and is_saved:
        layers[1].running_mean += rank + 1
    if layout in ("fsdp", "experts", "own mesh"):
        fully_shard(model, mesh=meshes[layout == "own mesh"])
    elif layout == "tp":
        parallelize_module(model, meshes[0], {"0": ColwiseParallel()})
    if layout == "experts":
        model.expert = nn.Parameter(torch.randn(2) + rank // chance.choice([1, 2]))

    parameters = list(model.parameters())
    halves = [parameters[:1], parameters[1:]] if chance.random() < 0.5 else [parameters]
    rate = 0.1 + is_saved + rank * is_apart
    groups = [{"params": half, "lr": rate / (n + 1)} for n, half in enumerate(halves)]
    if own.random() < 0.25 and layout != "zero":
        groups = [{**group, "params": group["params"][::-1]} for group in groups[::-1]]
    kind, options = chance.choice([(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.5})])
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(groups, kind, lr=1.0, **options)
    else:
        optimizer = kind(groups, foreach=False, **options)
    state = {"model": model, "optimizer": optimizer}
    if chance.random() < 0.5:
        state["schedule"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    skips_one = chance.random() < 0.6
    for _ in range(2 if is_saved else own.randrange(2)):
        for parameter in parameters[:-1]:  # the last gets no state
            parameter.grad = parameter.detach().sin()
        if is_apart and rank == 1 and skips_one:  # as an expert that no token was routed to
            parameters[0].grad = None
        optimizer.step()
        if "schedule" in state:
            state["schedule"].step()
    if layout in ("ddp", "zero") and own.random() < 0.7:
        state["model"] = nn.parallel.DistributedDataParallel(model)
    if own.random() < 0.3:
        state["model"] = torch.compile(state["model"], backend="eager")

    spread = chance.choice([0, 0, 1])  # whether the rest differs by rank
    fill = float(is_saved * (1 + rank * spread))
    names = chance.sample(KEYS, 3)
    state["odd"] = {name: torch.full((2,), fill + n) for n, name in enumerate(names)}
    state["plain"] = {"losses": [fill] * (1 + rank * spread) * is_saved, "array": np.full(2, fill)}
    workers = [f"worker{n}" for n in range(1 + rank * spread)][:: -1 if rank * spread else 1]
    pending = (
        None if rank * spread == 1 else [torch.full((1 + rank * spread,), fill)] * (1 + spread)
    )
    seen = {name: torch.tensor(fill) for name in workers} | {"pending": pending, "epoch": 2}
    files = {f"shard{(rank + is_saved) * spread % 3}.tar": fill}
    state["loader"] = Loader(seen | files if is_saved else {"epoch": 0})
    state["files"] = Loader(files | {"running_mean": torch.tensor(fill)})
    if chance.random() < 0.3 and rank == 0 and layout in ("replicated", "ddp"):
        state["average"] = nn.Sequential(nn.Linear(4, 4))
    return state, model


def as_torch_saves_it(state, model):
    """What this rank's own `torch.save` and `torch.load` give, with moments by parameter."""
    optimizer = state["optimizer"]
    local = getattr(optimizer, "optim", optimizer)
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    found = {name: state[name] for name in ("odd", "plain")}
    found["model"] = list(model.state_dict().values())
    found["optimizer"] = [
        (rates[p], dict(sorted(local.state.get(p, {}).items()))) for p in model.parameters()
    ]
    for name in "loader", "files", "schedule", "average":
        if name in state:
            found[name] = state[name].state_dict()
    torch.save(_local(found), file := io.BytesIO())
    return repr(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def _local(value):
    if isinstance(value, torch.Tensor):
        local = value.to_local() if isinstance(value, DTensor) else value
        return type(value) is DTensor, str(local.dtype), local.tolist()
    if isinstance(value, dict):
        return {name: _local(item) for name, item in value.items()}
    return type(value)(map(_local, value)) if isinstance(value, list | tuple) else value
