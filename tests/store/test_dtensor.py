"""Unwrapping tensors, hiding from modes, and telling jobs apart."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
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

from meshstore._dtensor import jobs
from meshstore._dtensor.jobs import process_group_identity
from meshstore._dtensor.modes import plain_torch
from meshstore._dtensor.tensors import (
    Unwrapper,
    _sibling_ranks,
    dtensor_layout,
    is_dtensor,
    mesh_ranks,
    simulated_ranks,
)
from meshstore_core.errors import InvalidTypeError, InvalidValueError, UnavailableError
from meshstore_core.regions import Layout
from support.oracle import (
    as_rank,
    can_flatten_inner_shards,
    make_mesh,
    numbered,
    place,
    same_shard,
    select,
)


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


def test_the_fake_backend_is_one_job():
    for rank in range(2):
        with as_rank(rank, 2):
            assert process_group_identity() == ("fake", rank)
    assert process_group_identity() is None


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")


def test_a_new_group_on_an_old_store_is_a_new_job(loopback, tmp_path):
    store, tokens = dist.FileStore(str(tmp_path / "store")), set()
    for _ in range(3):
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            with ThreadPoolExecutor(4) as threads:
                seen = set(threads.map(lambda _: process_group_identity(), range(4)))
            assert store.check([f"0//{jobs._GLOO_ADDRESS_KEY}"]), "gloo moved its address"
        finally:
            dist.destroy_process_group()
        assert len(seen) == 1
        tokens |= seen
    assert len(tokens) == 3


@pytest.mark.parametrize("sign", ["a second claim", "a restart count", "gloo's address"])
def test_runs_that_share_a_store_have_their_own_tokens(monkeypatch, sign):
    store = dist.HashStore()
    monkeypatch.setattr(jobs, "_get_default_store", lambda: store)
    first = {jobs._job_token(rank) for rank in (0, 1)}
    if sign == "a restart count":
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "7")
    elif sign == "gloo's address":
        store.set(jobs._GLOO_ADDRESS_KEY, "another port")
    # With either of those two, even a rank that never asked in the first run may ask first.
    order = (1, 2, 0) if sign == "a second claim" else (2, 0, 1)
    second = {jobs._job_token(rank) for rank in order}
    assert len(first) == len(second) == 1
    assert first != second


def test_a_dead_rendezvous_store_is_a_typed_error(monkeypatch):
    class Dead:
        def check(self, keys):
            raise dist.DistNetworkError("connection reset")

    monkeypatch.setattr(jobs, "_get_default_store", Dead)
    with pytest.raises(UnavailableError, match="rendezvous store"):
        jobs._job_token(0)


def test_a_views_strided_shard_is_marked_as_an_interleave():
    if not can_flatten_inner_shards():
        pytest.skip("this torch's view makes no _StridedShard")
    with as_rank(3, 4):
        assert place(numbered((3, 4)), (4,), [Shard(1)]).view(12)._spec.shard_order is not None


def test_the_private_torch_apis_we_rely_on(rank_3_of_4):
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
