"""What meshstore assumes of torch's private APIs. A new release of torch fails here first."""

import re
from pathlib import Path

import pytest
import torch
from torch.distributed._local_tensor import LocalTensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import meshstore as ts
from meshstore._tensors.dtensor import private, tensors
from meshstore._tensors.dtensor.meshes import mesh_ranks, own_coordinate
from support.oracle import as_rank, can_flatten_inner_shards, make_mesh, numbered, place


def test_this_release_has_every_private_api():
    assert private.missing == {}


@as_rank(3, 4)
def test_the_private_torch_apis_we_rely_on():
    strided = _StridedShard(0, split_factor=2)
    plain = place(numbered((8,)), (2, 2), [Shard(0), Shard(0)])
    ordered = place(numbered((8,)), (2, 2), [strided, Shard(0)])
    mesh = plain.device_mesh
    facts = {
        "DTensor._local_tensor is the shard": lambda: plain._local_tensor.tolist() == [6, 7],
        "_StridedShard is no Shard": lambda: not isinstance(strided, Shard),
        "shard_order lists mesh dims": lambda: plain._spec.shard_order[0].mesh_dims == (0, 1),
        "shard_order is None where factors spell it": lambda: ordered._spec.shard_order is None,
        "DeviceMesh._coordinate_on_dim is the coordinate": lambda: (
            mesh._coordinate_on_dim == (1, 1)
        ),
        "DeviceMesh._rank is the global rank": lambda: mesh._rank == 3,
        "DeviceMesh._flatten_rank_map is a tuple": lambda: mesh._flatten_rank_map == (0, 1, 2, 3),
        "remap_to_tensor stacks sibling meshes": lambda: (
            mesh._layout.remap_to_tensor(torch.arange(8)).shape == (2, 2, 2)
        ),
        "LocalTensor._local_tensors is by rank": lambda: (
            list(LocalTensor({5: torch.ones(1)})._local_tensors) == [5]
        ),
        "the mode stacks have lengths": lambda: (
            torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
        ),
    }
    for fact, holds in facts.items():
        shifted = f"torch {torch.__version__} has shifted; _dtensor assumes that {fact}"
        try:
            assert holds(), shifted
        except (AttributeError, TypeError) as error:
            pytest.fail(f"{shifted}: {error}")


def test_a_views_strided_shard_is_marked_as_an_interleave():
    if not can_flatten_inner_shards():
        pytest.skip("this torch's view makes no _StridedShard")
    with as_rank(3, 4):
        assert place(numbered((3, 4)), (4,), [Shard(1)]).view(12)._spec.shard_order is not None


def test_a_shard_over_an_interleave_is_refused_only_where_fsdp_miscounts(monkeypatch):
    with as_rank(0, 4):
        module, mesh = torch.nn.Module(), make_mesh((2, 2), names=("dp", "tp"))
        fused = _StridedShard(0, split_factor=3)
        weight = distribute_tensor(numbered((24, 2)), mesh["tp"], [fused], src_data_rank=None)
        module.weight = torch.nn.Parameter(weight)
        fully_shard(module, mesh=mesh["dp"])
        is_counted = type(module.weight.placements[0]) is _StridedShard
        assert is_counted == private.FSDP_COUNTS_STRIDED_SHARDS
        monkeypatch.setattr(tensors, "FSDP_COUNTS_STRIDED_SHARDS", False)
        with pytest.raises(ts.InvalidValueError, match="fused"):
            ts.plan((24, 2), place(numbered((24, 2)), (2, 2), [Shard(0), fused]), None)
        for placements in ([Shard(1), fused], [_StridedShard(0, split_factor=2), Shard(0)]):
            tensors.dtensor_layout(place(numbered((24, 2)), (2, 2), placements))


def test_a_mesh_is_read_by_its_public_methods_where_it_must_be():
    class PublicOnly:
        def __init__(self, mesh):
            self.mesh, self.get_coordinate = mesh.mesh, mesh.get_coordinate

    with as_rank(1, 4):
        mesh = PublicOnly(place(numbered((4,)), (2, 2), [Shard(0)] * 2, [2, 3, 0, 1]).device_mesh)
        assert (mesh_ranks(mesh), own_coordinate(mesh)) == ([2, 3, 0, 1], (1, 1))


def test_no_other_package_names_a_private_torch_api():
    private = re.compile(
        r"(?<![\"'\w.])torch(\.\w+)*\._[A-Za-z]|from torch\S* import (.*\W)?_[A-Za-z]"
        r"|\._(local_tensors?|spec)\b"
    )
    root = Path(ts.__file__).parent
    strays = [
        f"{file.relative_to(root)}: {line.strip()}"
        for file in root.rglob("*.py")
        if file.parent.name != "dtensor"
        for line in file.read_text().splitlines()
        if private.search(line)
    ]
    assert strays == []
