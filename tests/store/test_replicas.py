"""What a put takes for a replica is one, and a state dict is never a part of the model."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import meshstore as ts
from meshstore._tensors.put import replicas
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore._tensors.values.tree import Flat, flatten
from support.oracle import as_rank, make_mesh, numbered, place
from support.ranks import own_rank
from support.stores import used_bytes, uses


class Job:
    """Plays the four ranks of a job that puts one state dict."""

    def __init__(self, store, key):
        self.store, self.key = store, key

    async def put(self, rank, state, **options):
        """`state` may be a function of the rank, which is called as that rank."""
        with as_rank(rank, 4):
            state = state(rank) if callable(state) else state
            return await ts.put_state_dict(state, self.key, self.store, **options)

    async def put_all(self, state, ranks=range(4), **options):
        [version] = {await self.put(rank, state, **options) for rank in ranks}
        return version

    async def versions(self):
        if not await ts.exists(self.key, self.store):
            return []
        return (await self.stat()).versions

    async def stat(self):
        return await ts.stat(self.key, store_name=self.store)

    async def check(self, expected):
        got = await ts.get_state_dict(self.key, store_name=self.store)
        assert_close(got, expected, rtol=0, atol=0)


@pytest.fixture
def job(any_store, key):
    return Job(any_store, key)


def full(value):
    return torch.full((4,), float(value))


def sliced(whole, names, placement=None):
    """A DTensor on the second dim of a 2x2 mesh: on ranks 0 and 1, or on ranks 2 and 3."""
    mesh = make_mesh((2, 2), names=names)[names[1]]
    return distribute_tensor(whole, mesh, [placement or Shard(0)], src_data_rank=None)


# Replicas are compared


@pytest.mark.parametrize(
    "options", [{"version": 5, "writers": 4}, {"writers": 4}, {"version": 5}, {}]
)
async def test_experts_under_one_name_are_refused_and_the_next_step_works(job, options):
    def experts(rank):
        return {"router": full(9), "expert.w": full(rank)}

    await job.put(0, experts, **options)
    for rank in (1, 2, 3):
        with pytest.raises(ts.ConflictError, match=r"'expert.w' differs between ranks 0 and 1"):
            await job.put(rank, experts, **options)
        assert await job.versions() == []
    with pytest.raises(KeyError, match="differs between ranks"):
        await job.check({})
    await uses(job.store, 0)

    options = options | ({"version": 6} if "version" in options else {})
    await job.put_all(lambda rank: {"router": full(9), f"expert{rank}.w": full(rank)}, **options)
    await job.check({"router": full(9)} | {f"expert{rank}.w": full(rank) for rank in range(4)})


@pytest.mark.parametrize("options", [{"version": 1, "writers": 4}, {}])
@pytest.mark.parametrize("kind", ["plain", "sharded", "replicated"])
async def test_stages_that_number_their_layers_from_0_are_refused(job, kind, options):
    def stage(rank):
        weight = full(rank // 2)
        if kind != "plain":
            weight = sliced(weight, ("pp", "tp"), Shard(0) if kind == "sharded" else Replicate())
        return {"layers.0.w": weight, f"only{rank // 2}": 1}

    for rank in (0, 1):
        await job.put(rank, stage, **options)
    with pytest.raises(ts.ConflictError, match=r"comes too late|'layers.0.w' differs.*0 and 2"):
        await job.put(2, stage, **options)
    with pytest.raises(ts.ConflictError, match="refused"):
        await job.put(3, stage, **options)
    assert await job.versions() == []


async def test_one_bit_in_one_rank_stops_a_later_step_before_it_appears(job):
    weight = numbered((1500, 700))
    await job.put_all({"w": weight, "step": 1})
    drifted = weight.clone()
    drifted.view(torch.int32)[1234, 567] ^= 1
    await job.put_all({"w": weight, "step": 2}, ranks=(3, 1, 0))
    with pytest.raises(ts.ConflictError, match="'w' differs between ranks 2 and 3"):
        await job.put(2, {"w": drifted, "step": 2})
    await job.check({"w": weight, "step": 1})
    assert (
        await job.put_all(lambda rank: {"w": weight.t().contiguous().t() if rank else weight}) == 3
    )
    assert await job.versions() == [3]


async def test_values_are_compared_beside_shards_in_any_order_and_in_batches(job):
    def state(rank):
        values = {"w": place(full(1), (4,), [Shard(0)]), "a": full(2), "b": full(3), "lr": {1, 2}}
        return dict(reversed(values.items())) if rank % 2 else values

    await job.put_all(state)
    await job.put(0, state)
    with pytest.raises(ts.ConflictError, match="'lr' differs"):
        await job.put(1, lambda rank: state(rank) | {"lr": {1, 3}})
    assert await job.versions() == [1]

    for rank, outcome in enumerate(
        [nullcontext(), pytest.raises(ts.ConflictError, match="'loss'")]
    ):
        with as_rank(rank, 2), outcome:
            batch = {"rows": place(full(1), (2,), [Shard(0)]), "loss": torch.tensor(rank)}
            await ts.put_batch(batch, job.store)
    assert await ts.keys(store_name=job.store) == [job.key]


async def test_placements_are_believed_within_a_mesh(job):
    await job.put_all(lambda rank: {"w": place(full(rank), (4,), [Replicate()])}, writers=4)
    await job.put_all(lambda r: {"w": sliced(full(r % 2), ("dp", "tp"), Replicate())}, writers=4)
    assert await job.versions() == [2]


async def put_half(job, monkeypatch, run, half, version):
    """Put a slice as a process that is in no job. Each run has other processes and values."""
    monkeypatch.setattr("meshstore._tensors.put.put.process_token", lambda: f"{run}-{half}")
    spec = ts.TensorSlice((4 * half,), (half,), (8,), (4,), (2,))
    await ts.put(job.key, full(run), job.store, tensor_slice_spec=spec, version=version)


async def test_a_slice_from_no_job_is_not_replaced_by_an_earlier_runs(job, monkeypatch):
    await put_half(job, monkeypatch, run=1, half=0, version=5)
    with pytest.raises(ts.ConflictError, match="differs"):
        await put_half(job, monkeypatch, run=2, half=0, version=5)
    assert await job.versions() == []


@pytest.mark.parametrize("version", [1, 40])
async def test_a_slice_from_no_job_is_no_replica_of_an_earlier_runs(job, monkeypatch, version):
    for step in range(1, 41):
        for half in 0, 1:
            await put_half(job, monkeypatch, 1, half, step)
    with pytest.raises(ts.ConflictError, match=r"differs|reused"):
        await put_half(job, monkeypatch, 2, 0, version)
    assert await job.versions() == [40]


async def test_what_torch_takes_from_the_first_rank_comes_from_there(job):
    def trained(rank):
        norm = nn.BatchNorm1d(2)
        for _ in range(rank + 1):
            norm(numbered((3, 2)))
        state = norm.state_dict()
        state._metadata["rank"] = rank
        return state

    await job.put_all(trained)
    await job.put_all(trained, ranks=(2, 3, 0, 1))
    await job.check(trained(0))

    def marking(key, state):
        return Flat(flatten(key, state, is_state_dict=True), frozenset({("buffer",)}))

    for unchecked in ({"flatten": marking}, {"check_replicas": False}):
        for rank in (1, 0):
            with as_rank(rank, 2):
                options = PutOptions(None, 1, 2, **unchecked)
                await put_values(job.store, {"other": {"buffer": full(rank)}}, options)
        assert_close(await ts.get("other", store_name=job.store), {"buffer": full(0)})


async def test_nothing_is_hashed_that_has_nothing_to_be_compared_with(job, monkeypatch):
    hashed, hash_tensors = [], replicas.hash_tensors

    async def recording(tensors, streams):
        hashed.extend(tensors)
        return await hash_tensors(tensors, streams)

    monkeypatch.setattr(replicas, "hash_tensors", recording)
    await job.put_all(lambda _: {"w": place(full(1), (2, 2), [Replicate(), Shard(0)])})
    await job.put(0, {"w": full(1)}, writers=1)
    with as_rank(0, 1):
        await ts.put_state_dict({"w": full(1)}, job.key, job.store, version=9)
    with as_rank(0, 2):
        await ts.put(job.key, full(1), job.store)
    assert not hashed
    await job.put(0, {"w": full(1)})
    assert len(hashed) == 1


async def test_actors_with_no_process_group_are_compared_too(ranks, job):
    store, key = job.store, job.key

    async def put(value):
        return await ts.put_state_dict({"w": full(value * own_rank())}, key, store)

    assert await ranks.all(put, 0) == [1, 1, 1]
    await ranks.one(0, put, 1)
    with pytest.raises(Exception, match="'w' differs between ranks 0 and 2"):
        await ranks.one(2, put, 1)
    assert await job.versions() == [1]


# Which ranks a state dict waits for


@pytest.mark.parametrize("ranks", [(0, 1, 2, 3), (3, 2, 1, 0)])
async def test_ddp_ranks_make_one_version_and_one_copy_for_each_step(job, ranks):
    for step in (1, 2, 3):
        state = {"w": torch.full((1 << 18,), float(step))}
        await job.put_all(state, ranks[:-1])
        assert await job.versions() == [max(step - 1, 1)]
        assert round(await used_bytes(job.store) / state["w"].nbytes) == min(step, 2)
        assert await job.put(ranks[-1], state) == step
        await job.check(state)
    assert (await job.stat()).nbytes == state["w"].nbytes


@pytest.mark.parametrize("names", [("pp", "fsdp"), ("ep", "tp")])
async def test_stages_on_slices_of_a_mesh_make_the_whole_model(job, names):
    def stage(rank):
        return {f"layers.{rank // 2}.w": sliced(full(rank // 2), names)}

    for step in (1, 2):
        await job.put_all(stage, ranks=(0, 1))
        assert [pending.missing for pending in (await job.stat()).pending] == [(2, 3)]
        assert await job.put_all(stage, ranks=(2, 3)) == step
        await job.check({"layers.0.w": full(0), "layers.1.w": full(1)})


async def test_a_stage_that_comes_late_withdraws_what_appeared_without_it(job):
    def stage(rank):
        return {f"layers.{rank}.w": full(rank)}

    await ts.put(job.key, {"old": full(7)}, job.store)
    for _ in range(2):
        await job.put(0, stage, keep=3)
    async with ts.pin(job.key, store_name=job.store) as pinned:
        with pytest.raises(ts.ConflictError, match=r"'layers.1.w' comes too late.*writers="):
            await job.put(1, stage)
        with pytest.raises(KeyError, match="too late"):
            await ts.get(job.key, store_name=job.store, version=pinned)
    await job.check({"old": full(7)})
    with pytest.raises(TimeoutError, match="too late"):
        await ts.wait(job.key, after=pinned, timeout=0, store_name=job.store)
    with pytest.raises(ts.ConflictError, match="refused"):
        await job.put(1, stage)
    assert await job.put_all(stage, ranks=(0, 1)) == 4
    await job.check(stage(0) | stage(1))


@pytest.mark.parametrize("options", [{}, {"version": 1}])
async def test_stages_that_are_sharded_in_different_ways_replace_nothing(job, options):
    def stage(rank):
        return {"tail": place(full(1), (2,), [Shard(0)], [2, 3])} if rank else {"head": full(0)}

    await job.put(0, stage, **options)
    for rank in (2, 3):
        with pytest.raises(ts.ConflictError, match="writers="):
            await job.put(rank, stage, **options)
    assert await job.versions() == []
    await job.put(0, stage, version=5)
    assert await job.versions() == []
    await job.put_all(stage, ranks=(2, 3), version=5)
    await job.check({"head": full(0), "tail": full(1)})


async def test_a_stage_whose_put_is_turned_down_is_still_waited_for(job):
    def half(rank):
        return {"w": place(full(1), (2,), [Shard(0)])}

    await job.put(0, half)
    with pytest.raises(ts.ConflictError, match="agree"):
        await job.put(2, lambda _: {"w": place(torch.ones(6), (2,), [Shard(0)], [2, 3])})
    await job.put(1, half)
    assert await job.versions() == []


@pytest.mark.parametrize(
    ("ranks", "make"),
    [
        ((0,), full),
        ((3,), lambda step: place(full(step), (4,), [Replicate()])),
        ((1, 2), lambda step: place(full(step), (2,), [Shard(0)], [1, 2])),
        ((0, 1), lambda step: sliced(full(step), ("dp", "tp"))),
        ((2, 3), lambda step: sliced(full(step), ("role", "fsdp"))),
    ],
)
async def test_some_of_a_jobs_ranks_may_put_a_whole_model(job, ranks, make):
    for step in (1, 2):
        assert await job.put_all(lambda _, step=step: {"w": make(step)}, ranks) == step
        await job.check({"w": full(step)})


async def test_a_key_may_move_between_one_rank_and_meshes(job):
    for step, size in enumerate([1, 4, 2, 1, 4], 1):

        def state(_, step=step, size=size):
            return {"w": full(step) if size == 1 else place(full(step), (size,), [Shard(0)])}

        assert await job.put_all(state, range(size)) == step
        await job.check({"w": full(step)})


async def test_a_rank_that_puts_alone_goes_on_after_a_failure_and_others_do_not(job):
    async def fail(rank):
        with pytest.raises(ts.InvalidTypeError):
            await job.put(rank, {"w": full(1).to_sparse()})

    await fail(0)
    assert await job.put_all({"w": full(1)}, ranks=(0, 1)) == 1
    await job.put_all({"w": full(2)}, ranks=(0, 1), version=2)
    await fail(1)
    with pytest.raises(ts.ConflictError, match="rank 1 failed"):
        await job.put(1, {"w": full(3)})


async def test_a_rank_that_stops_is_reported_and_writers_1_goes_on_without_it(job, caplog):
    await job.put_all({"w": full(1)})
    for step in (2, 3, 4):
        assert not caplog.text
        await job.put_all({"w": full(step)}, ranks=(0, 1, 2))
    assert "ranks [3] are missing" in caplog.text and "writers=" in caplog.text
    assert await job.versions() == [1]
    for rank in (1, 0):
        await job.put(rank, {"w": full(rank)}, writers=1)
        await job.check({"w": full(rank)})
    assert (await job.stat()).pending == []
