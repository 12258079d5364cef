"""Finding a tensor's local data and layout, and hiding the store's own work from torch's modes."""

import warnings
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _MaskPartial, _StridedShard

from meshstore._tensors.dtensor.meshes import _sibling_ranks, mesh_ranks
from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.dtensor.tensors import (
    Unwrapper,
    dtensor_layout,
    is_dtensor,
    simulated_ranks,
)
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.regions import Layout
from support.oracle import as_rank, make_mesh, numbered, place, same_shard, select


class Tagged(torch.Tensor):
    pass


class OwnShard(Shard):
    pass


def unchecked(local, mesh_shape, placements, shape, dtype=torch.float32):
    """A DTensor that says what it is told to."""
    meta = TensorMeta(torch.Size(shape), torch.empty(shape).stride(), dtype)
    spec = DTensorSpec(make_mesh(mesh_shape), tuple(placements), meta)
    return DTensor(local, spec, requires_grad=False)


def with_storage(tensor, nbytes):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.fixture
def rank_3_of_4():
    with as_rank(3, 4):
        yield


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor(1.0),
        lambda: torch.empty(0, 3),
        lambda: torch.ones(4, 4)[4:],
        lambda: torch.ones(4, 4)[1:, ::2].T,
        lambda: torch.ones(1).expand(100, 100),
        lambda: torch.ones(2, dtype=torch.complex64).conj(),
        lambda: torch.nn.Parameter(torch.ones(2)),
        lambda: torch.ones(2).as_subclass(Tagged),
    ],
)
def test_a_plain_tensor_is_its_own_local(make):
    tensor = make()
    local = Unwrapper().local(tensor)
    assert local[1:] == (Layout(tuple(tensor.shape)), (), None)
    assert type(local.tensor) in (torch.Tensor, torch.nn.Parameter)
    assert (local.tensor.data_ptr(), local.tensor.stride()) == (tensor.data_ptr(), tensor.stride())
    assert not is_dtensor(tensor)
    assert simulated_ranks([tensor]) == [None]


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: torch.ones(2, device="meta"), InvalidTypeError, "meta tensor"),
        (lambda: FakeTensorMode().from_tensor(torch.ones(2)), InvalidTypeError, "FakeTensor"),
        (lambda: torch.eye(2).to_sparse(), InvalidTypeError, "sparse_coo.*to_dense"),
        (lambda: torch.eye(2).to_sparse_csr(), InvalidTypeError, "sparse_csr.*to_dense"),
        (lambda: torch.eye(2).to_mkldnn(), InvalidTypeError, "mkldnn.*to_dense"),
        (
            lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            InvalidTypeError,
            "dequantize",
        ),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), InvalidTypeError, "unbind"),
        (
            lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged),
            InvalidTypeError,
            "unbind",
        ),
        (torch.nn.UninitializedParameter, InvalidTypeError, "lazy module"),
        (lambda: with_storage(torch.ones(4), 0), InvalidValueError, "needs 16 bytes.*has 0"),
        (lambda: with_storage(torch.ones(4)[2:], 12), InvalidValueError, "needs 16 bytes.*has 12"),
        (lambda: with_storage(torch.ones(5)[::2], 16), InvalidValueError, "needs 20 bytes"),
        (lambda: torch.ones([1] * 33), InvalidValueError, "33 dims"),
        (lambda: LocalTensor({0: torch.ones(2)}), InvalidValueError, "no data for rank"),
    ],
)
def test_tensors_without_plain_data_are_refused(make, error, cause):
    with warnings.catch_warnings(action="ignore"):  # torch's notes on prototype APIs
        tensor = make()
    with pytest.raises(error, match=cause):
        Unwrapper().local(tensor)


@pytest.mark.parametrize(
    ("placements", "error", "cause"),
    [
        ([_NormPartial(2), Replicate()], InvalidTypeError, "_NormPartial"),
        ([_MaskPartial(), Replicate()], InvalidTypeError, "_MaskPartial"),
        ([OwnShard(0), Replicate()], InvalidTypeError, "OwnShard"),
        ([Partial("median"), Replicate()], InvalidValueError, "median"),
        ([Partial("max"), Partial("sum")], InvalidValueError, "max and sum do not mix"),
        ([Replicate()], InvalidValueError, "one placement for each"),
        ([Shard(2), Replicate()], InvalidValueError, "no dim 2"),
        ([Shard(1), Replicate()], InvalidValueError, r"\(4, 4\), but.*gives this rank \(4, 2\)"),
    ],
)
def test_bad_placements_are_refused(rank_3_of_4, placements, error, cause):
    with pytest.raises(error, match=cause):
        Unwrapper().local(unchecked(torch.ones(4, 4), (2, 2), placements, (4, 4)))


def test_a_local_of_another_dtype_is_refused(rank_3_of_4):
    tensor = place(numbered((4,)), (4,), [Shard(0)])
    tensor._local_tensor = tensor._local_tensor.double()
    with pytest.raises(InvalidValueError, match=r"float32.*float64"):
        Unwrapper().local(tensor)


def test_an_empty_shard_may_have_any_empty_shape(rank_3_of_4):
    assert Unwrapper().local(unchecked(torch.empty(0), (4,), [Shard(0)], (2, 4))).coordinate == (3,)
    for local, shape in [(torch.empty(0), (8, 4)), (torch.ones(1, 4), (2, 4))]:
        with pytest.raises(InvalidValueError, match="gives this rank"):
            Unwrapper().local(unchecked(local, (4,), [Shard(0)], shape))


def test_one_unwrapper_keeps_lookalikes_apart(rank_3_of_4):
    mesh, unwrapper = make_mesh((4,)), Unwrapper()

    def over(placement, mesh=mesh):
        return unwrapper.local(DTensor.from_local(torch.ones(4), mesh, [placement]))

    factors = [over(_StridedShard(0, split_factor=k)).layout.steps[0].split_factor for k in (2, 4)]
    assert factors == [2, 4]
    assert [over(Partial(op)).layout.partial[0][1] for op in ("max", "sum")] == ["max", "sum"]
    assert over(Shard(0)).coordinate == (3,)
    assert over(Shard(0), make_mesh((4,), [3, 2, 1, 0])).coordinate == (0,)
    for lookalike in (_NormPartial(2), OwnShard(0)):
        with pytest.raises(InvalidTypeError):
            over(lookalike)


def test_a_replicated_dtensor_is_whole(rank_3_of_4):
    tensor = torch.nn.Parameter(place(numbered((3,)), (2, 2), [Replicate()] * 2))
    local = Unwrapper().local(tensor)
    assert local[1:] == (Layout((3,), (2, 2)), (1, 1), tensor.device_mesh)
    assert local.tensor.data_ptr() == tensor.to_local().data_ptr()
    assert is_dtensor(tensor)
    assert simulated_ranks([tensor]) == [None]


def test_a_pending_collective_is_waited_for(rank_3_of_4):
    tensor = place(numbered((4,)), (4,), [Shard(0)])
    gathered = tensor.redistribute(placements=[Replicate()], async_op=True)
    pending = gathered._local_tensor
    assert type(pending) is AsyncCollectiveTensor
    assert not pending.completed
    assert Unwrapper().local(gathered).tensor is pending.elem
    assert pending.completed


def test_meta_and_fake_dtensors_have_a_layout_and_no_data(rank_3_of_4):
    mesh = make_mesh((4,))
    expected = dtensor_layout(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]))
    for mode, cause in [(torch.device("meta"), "meta tensor"), (FakeTensorMode(), "FakeTensor")]:
        with mode:
            meta = TensorMeta(torch.Size([8]), (1,), torch.float32)
            spec = DTensorSpec(mesh, (Shard(0),), meta)
            tensor = DTensor(torch.ones(2), spec, requires_grad=False)
            assert dtensor_layout(tensor) == expected
            _sibling_ranks.cache_clear()
            assert mesh_ranks(mesh) == [0, 1, 2, 3]
            with pytest.raises(InvalidTypeError, match=cause):
                Unwrapper().local(tensor)


def test_every_simulated_rank_has_its_own_local():
    full = numbered((5, 3))
    with as_rank(0, 6), LocalTensorMode(6):
        mesh = dist.init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))
        both = distribute_tensor(full, mesh, [Shard(1), Shard(0)], src_data_rank=None)
        sliced = distribute_tensor(full, mesh["tp"], [Shard(0)], src_data_rank=None)
        assert simulated_ranks([full]) == [None]
        assert simulated_ranks([full, both]) == list(range(6))
        assert [mesh_ranks(mesh["tp"], rank) for rank in (None, 4)] == [[0, 1, 2], [3, 4, 5]]
        found = [[Unwrapper(rank).local(each) for each in (both, sliced)] for rank in range(6)]
    assert simulated_ranks([both]) == list(range(6))
    for rank, (of_both, of_sliced) in enumerate(found):
        assert (of_both.coordinate, of_sliced.coordinate) == (divmod(rank, 3), (rank % 3,))
        for local in (of_both, of_sliced):
            assert same_shard(local.tensor, select(full, local.layout.region(local.coordinate)))


def test_simulated_ranks_outside_the_mesh_hold_nothing():
    with as_rank(0, 4):
        shards = LocalTensor({0: torch.ones(2), 2: torch.ones(2)})
        tensor = DTensor.from_local(shards, make_mesh((2,), [2, 0]), [Shard(0)])
    found = [Unwrapper(rank).local(tensor) for rank in range(3)]
    assert [local.coordinate for local in found] == [(1,), None, (0,)]
    assert found[1].tensor.numel() == 0


def test_a_dtensor_from_before_the_mode_is_simulated_too(rank_3_of_4):
    tensor = place(numbered((4,)), (4,), [Replicate()])
    with LocalTensorMode(4):
        assert simulated_ranks([tensor]) == [0, 1, 2, 3]
        assert Unwrapper(1).local(tensor).coordinate == (1,)


@pytest.mark.parametrize(
    ("make_mode", "shows"),
    [
        (lambda: LocalTensorMode(2), lambda tensor: isinstance(tensor, LocalTensor)),
        (FakeTensorMode, lambda tensor: isinstance(tensor, FakeTensor)),
        (lambda: torch.device("meta"), attrgetter("is_meta")),
    ],
)
def test_plain_torch_hides_a_mode_and_puts_it_back(make_mode, shows):
    with make_mode():
        with pytest.raises(ZeroDivisionError), plain_torch(), plain_torch():
            made = torch.ones(2) + torch.tensor([1, 2])
            raise ZeroDivisionError
        assert shows(torch.ones(2))
    assert not shows(made)
    assert made.tolist() == [2, 3]


def test_unwrapping_uses_no_collective(rank_3_of_4):
    tensor = place(numbered((8,)), (4,), [Partial()])
    with CommDebugMode() as mode:
        Unwrapper().local(tensor)
    assert mode.get_total_counts() == 0
