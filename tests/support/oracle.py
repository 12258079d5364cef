"""Torch as the oracle: fill a tensor with its own flat indices and let torch place it."""

import io
import pickle
import sys
from contextlib import contextmanager
from math import prod

import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _StridedShard

from meshstore._tensors.dtensor.private import FSDP_COUNTS_STRIDED_SHARDS


def seeded(examples):
    """Hypothesis settings that try the same examples on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


@contextmanager
def as_rank(rank, world_size):
    """Play one rank of a job on the fake backend."""
    excepthook = sys.excepthook  # each init wraps it once more
    dist.init_process_group("fake", rank=rank, world_size=world_size)
    _clear_sharding_prop_cache()
    try:
        yield
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()
        sys.excepthook = excepthook


def numbered(shape, dtype=torch.float32):
    """A tensor in which each element is its own flat index."""
    return torch.arange(prod(shape)).reshape(shape).to(dtype)


def make_mesh(mesh_shape, ranks=None, names=None):
    """A CPU mesh over `ranks`, row-major; by default the job's first ones."""
    ranks = range(prod(mesh_shape)) if ranks is None else ranks
    grid = torch.tensor(list(ranks)).reshape(mesh_shape)
    return DeviceMesh("cpu", grid, mesh_dim_names=names)


def place(full, mesh_shape, placements, ranks=None):
    """The current rank's DTensor of `full`, made with no communication."""
    return distribute_tensor(full, make_mesh(mesh_shape, ranks), placements, src_data_rank=None)


def can_flatten_inner_shards():
    """Whether this torch's `view` makes a _StridedShard, as 2.11's does not."""
    with as_rank(0, 2):
        try:
            place(numbered((3, 4)), (2,), [Shard(1)]).view(12)
        except RuntimeError:
            return False
    return True


def loads_old_format_safely():
    """Whether this torch takes `weights_only=True` for a file that is no zip, as 2.16 does not."""
    torch.save(0, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == 0
    except pickle.UnpicklingError:
        return False


def indices(region):
    """For each dim, the global indices in a region."""
    return [[at for start, stop in runs for at in range(start, stop)] for runs in region]


def select(full, region):
    """A copy of the local tensor that a region stands for."""
    for dim, chosen in enumerate(indices(region)):
        full = full.index_select(dim, torch.tensor(chosen, dtype=torch.long))
    return full.clone()


def same_shard(actual, expected):
    """Equal, or both empty: torch's empty shards come in several shapes."""
    return actual.numel() == expected.numel() == 0 or torch.equal(actual, expected)


def shapes(min_dims=1, max_dims=3, max_size=11):
    """Tensor shapes that mostly divide unevenly over a mesh, and now and then are empty."""
    sizes = st.sampled_from([*range(max_size, 0, -1), *range(2, max_size + 1), 0])
    return st.lists(sizes, min_size=min_dims, max_size=max_dims).map(tuple)


def mesh_shapes(max_ranks=8, max_dims=3):
    dims = st.lists(st.sampled_from([2, 3, 2, 4, 1]), min_size=1, max_size=max_dims)
    return dims.filter(lambda sizes: prod(sizes) <= max_ranks).map(tuple)


@st.composite
def placements(draw, shape, mesh_shape, strided=False):
    """Shard (negative dims too) and Replicate; with `strided`, interleaving _StridedShards too."""
    drawn = []
    for _ in mesh_shape:
        kind = draw(st.sampled_from("SISR" if strided else "SSR")) if shape else "R"
        if kind == "R":
            drawn.append(Replicate())
            continue
        dim = draw(st.integers(-len(shape), len(shape) - 1))
        drawn.append(Shard(dim) if kind == "S" else _StridedShard(dim, split_factor=2))
    # A factor that is a product of later mesh sizes would mean a shard order, not an interleave.
    for at, placement in enumerate(drawn):
        if isinstance(placement, _StridedShard):
            factors = [2, 3, 5] if at == len(drawn) - 1 else [5, 7]
            drawn[at] = _StridedShard(placement.dim, split_factor=draw(st.sampled_from(factors)))
    # Where FSDP2 gives a Shard over a _StridedShard another meaning, the store refuses it.
    for at, placement in reversed(list(enumerate([] if FSDP_COUNTS_STRIDED_SHARDS else drawn))):
        if type(placement) is Shard and any(
            type(later) is _StridedShard and (later.dim - placement.dim) % len(shape) == 0
            for later in drawn[at + 1 :]
        ):
            drawn[at] = Replicate()
    return drawn


@st.composite
def shardings(draw, shape, max_ranks=8, strided=False):
    """`(mesh_shape, placements)` for a tensor of `shape`."""
    mesh_shape = draw(mesh_shapes(max_ranks))
    return mesh_shape, draw(placements(shape, mesh_shape, strided))
