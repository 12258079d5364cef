"""From the store to disk and back, with safetensors, torch and transformers as the judges."""

import asyncio
import base64
import errno
import json
import resource
import threading
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors.torch import save_file
from torch.distributed.tensor import Shard

import meshstore as ts
from meshstore._tensors.checkpoint_files import writing
from meshstore._tensors.client.connection import Connection
from meshstore_core.messages.to_controller import Begin, Commit
from support.checkpoints import (
    FORMAT_1,
    LAYOUTS,
    MIB,
    assert_identical,
    by_safetensors,
    flip_bit,
    put_sharded,
    raw,
    round_trip,
    tiny_llama,
)
from support.oracle import as_rank, numbered, place
from support.waiting import eventually


def documented_digest(tensor):
    data = raw(tensor)
    blocks = (data[at : at + 4 * MIB] for at in range(0, len(data), 4 * MIB))
    return xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, blocks)))


@contextmanager
def small_files_only(*pids):
    """Writes past 1 MiB fail, in these processes; 0 is this one."""
    before = {pid: resource.prlimit(pid, resource.RLIMIT_FSIZE) for pid in pids}
    try:
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (MIB, before[pid][1]))
        yield
    finally:
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, before[pid])


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_any_layout_gives_the_same_tensors_and_digests(any_store, key, tmp_path, layout):
    # The large one spans two batches and five digest blocks, and no row ends with a block.
    state = {"large": numbered((1506, 3001)), "small": numbered((6, 5, 3), torch.bfloat16)}
    await put_sharded(state, key, any_store, layout)
    assert all(volume.used_bytes for volume in (await ts.usage(store_name=any_store)).volumes)
    written, read = [], []
    assert await ts.save(key, tmp_path, store_name=any_store, progress=written.append) == 1
    assert_identical(by_safetensors(tmp_path), state)
    records = json.loads((tmp_path / "meshstore.json").read_text())["tensors"]
    for name, tensor in state.items():
        assert records[name]["digest"] == documented_digest(tensor)
    blocks = base64.b64decode(records["large"]["blocks"])
    assert xxhash.xxh3_128_hexdigest(blocks) == records["large"]["digest"] and len(blocks) == 5 * 16

    await ts.delete(key, store_name=any_store)
    assert await ts.load(tmp_path, key, store_name=any_store, progress=read.append) == 1
    assert sum(written) == sum(read) == sum(tensor.nbytes for tensor in state.values())
    assert all(v.used_bytes > 8 * MIB for v in (await ts.usage(store_name=any_store)).volumes)
    with as_rank(3, 5):
        shard = place(torch.zeros(1506, 3001), (5,), [Shard(1)])
        await ts.get(key, shard, store_name=any_store, entry="large")
        assert torch.equal(shard.to_local(), state["large"].chunk(5, 1)[3])
    assert_identical(await ts.get_state_dict(key, store_name=any_store), state)


async def test_volumes_write_and_the_caller_takes_over(new_store, key, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MIN_FILE_BYTES", MIB)
    store, target = await new_store(2), tmp_path / "saved"
    state = {name: numbered((900, 701)) + at for at, name in enumerate("abcd")}
    await put_sharded(state, key, store, "columns")
    volumes = [volume.pid for volume in (await ts.usage(store_name=store)).volumes]
    for unable in [0], volumes, volumes[:1]:
        done = []
        with small_files_only(*unable):
            await ts.save(key, target, store_name=store, progress=done.append)
        assert len(list(target.glob("*.safetensors"))) == 2
        assert_identical(by_safetensors(target), state)
        assert sum(done) == 4 * state["a"].nbytes

    await ts.put(key, torch.ones(MIB), store)
    with small_files_only(0, *volumes), pytest.raises(ts.DiskError, match="saved") as refusal:
        await ts.save(key, target, store_name=store)
    assert refusal.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == [target]
    await ts.load(target, key, store_name=store)
    assert_identical(await ts.get_state_dict(key, store_name=store), state)


async def test_puts_go_on_during_a_save(any_store, key, tmp_path):
    first, started, resume = numbered((10 * MIB,)), threading.Event(), threading.Event()
    await ts.put_state_dict({"w": first}, key, any_store)
    lay_out = writing._lay_out

    def held_up(*args):
        started.set()
        resume.wait(30)
        return lay_out(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "_lay_out", held_up)
        saving = asyncio.create_task(ts.save(key, tmp_path, store_name=any_store))
        await eventually(started.is_set)
        for step in range(2, 5):
            assert await ts.put_state_dict({"w": -first}, key, any_store) == step
        assert not saving.done()
        resume.set()
        while not saving.done():
            await ts.put_state_dict({"w": -first}, key, any_store)
    assert await saving == 1
    assert_identical(by_safetensors(tmp_path), {"w": first})


async def test_torch_and_transformers_read_ours(any_store, key, tmp_path):
    model, tokens, ours = tiny_llama(), torch.arange(9)[None], tmp_path / "ours"
    model.save_pretrained(tmp_path / "theirs", max_shard_size="5KB")
    await ts.load(tmp_path / "theirs", "theirs", store_name=any_store)
    loaded = tiny_llama()
    await ts.get_state_dict("theirs", loaded, store_name=any_store)

    await ts.put_state_dict(loaded.state_dict(), key, any_store)
    await ts.save(key, ours, store_name=any_store)
    model.config.save_pretrained(ours)
    await ts.save(key, ours, store_name=any_store)
    again = type(model).from_pretrained(ours)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert torch.equal(again(tokens).logits, model(tokens).logits)

    expected = {name: each.detach() for name, each in model.named_parameters()}
    assert by_safetensors(ours).keys() == expected.keys()  # a tie is written once
    found = {name: torch.zeros_like(each) for name, each in expected.items()}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(ours)), no_dist=True)
    assert_identical(found, expected)


@pytest.mark.parametrize("name", ["model-00001-of-00001.safetensors", "index", "manifest"])
@pytest.mark.parametrize("harm", ["missing", "truncated", "early bit", "late bit"])
async def test_a_failed_load_names_the_file_and_changes_nothing(
    any_store, key, tmp_path, name, harm
):
    async def used():
        return (await ts.usage(store_name=any_store)).used_bytes

    async def is_freed():
        return await used() <= before

    state = {"w": numbered((700, 1000))}
    await ts.put_state_dict(state, key, any_store)
    await ts.save(key, tmp_path, store_name=any_store)
    name = {"index": "model.safetensors.index.json", "manifest": "meshstore.json"}.get(name, name)
    file, before = tmp_path / name, await used()
    good = file.read_bytes()
    if harm == "missing":
        file.unlink()
    elif harm == "truncated":
        file.write_bytes(good[:-3])
    else:
        flip_bit(file, 40 if harm == "early bit" else -12)
    for target in key, "fresh":
        with pytest.raises(ts.CheckpointError, match=name):
            await ts.load(tmp_path, target, store_name=any_store)
    await eventually(is_freed)
    found = await ts.stat(key, store_name=any_store)
    assert (found.versions, found.pending) == ([1], [])
    assert await ts.keys(store_name=any_store) == [key]
    assert_identical(await ts.get_state_dict(key, store_name=any_store), state)

    file.write_bytes(good)
    assert await ts.load(tmp_path, key, store_name=any_store) > 1


async def test_a_save_that_no_load_would_open_is_refused(any_store, key, tmp_path, monkeypatch):
    # A put applies this limit only to each rank's part.
    monkeypatch.setattr("meshstore._tensors.checkpoint_files.model.MAX_ENTRIES", 10)
    await ts.put_state_dict({"old": torch.ones(2)}, f"{key}-old", any_store)
    await ts.save(f"{key}-old", tmp_path, store_name=any_store)
    for rank in range(2):
        with as_rank(rank, 2):
            stage = {f"layer-{rank}-{index}": torch.ones(2) for index in range(6)}
            await ts.put_state_dict(stage, key, any_store, writers=2)
    with pytest.raises(ts.CheckpointError, match="over 10 entries"):
        await ts.save(key, tmp_path, store_name=any_store)
    assert list(by_safetensors(tmp_path)) == ["old"]


async def test_stages_load_again_if_only_a_later_one_has_metadata(any_store, key, tmp_path):
    stages = [{"head": torch.ones(2)}, torch.nn.Linear(2, 2).state_dict()]
    for rank, stage in enumerate(stages):
        with as_rank(rank, 2):
            await ts.put_state_dict(stage, key, any_store, writers=2)
    await ts.save(key, tmp_path, store_name=any_store)
    await ts.load(tmp_path, f"{key}-loaded", store_name=any_store)
    loaded = await ts.get_state_dict(f"{key}-loaded", store_name=any_store)
    assert_identical(dict(loaded), {**stages[0], **stages[1]})


async def test_an_index_may_be_as_large_as_its_manifest(any_store, key, tmp_path):
    # A save does not limit the index, which passes 100 MB at some 700,000 tensors.
    await ts.put_state_dict({"w": torch.ones(2)}, key, any_store)
    await ts.save(key, tmp_path / "saved", store_name=any_store)
    index = tmp_path / "saved" / "model.safetensors.index.json"
    with index.open("a") as file:
        file.write(" " * 100_000_000)
    assert await ts.load(tmp_path / "saved", key, store_name=any_store) == 2
    index.unlink()


async def test_stale_files_are_never_mixed_in(any_store, key, tmp_path):
    state = {"w": torch.ones(3)}
    await round_trip({"old": torch.ones(1)}, key, any_store, tmp_path)
    await round_trip(state, key, any_store, tmp_path)
    for name in "model.safetensors", "model-00002-of-00002.safetensors":
        save_file({"w": torch.zeros(3), "stale": torch.zeros(1)}, tmp_path / name)
    await ts.load(tmp_path, key, store_name=any_store)
    assert_identical(await ts.get_state_dict(key, store_name=any_store), state)
    await ts.save(key, tmp_path, store_name=any_store)
    assert_identical(by_safetensors(tmp_path), state)
    assert (tmp_path / "model.safetensors.stale").exists()


@pytest.mark.parametrize(("saved", "wanted"), [(4, 2), (2, 4)])
async def test_per_rank_entries_are_reported(any_store, key, tmp_path, saved, wanted):
    for rank in range(saved):
        with as_rank(rank, saved):
            part = {"loader": {f"rank_{rank}": torch.tensor(rank)}, "saved_only": 1}
            await ts.put_state_dict(part, key, any_store, writers=saved)
    await ts.save(key, tmp_path, store_name=any_store)
    await ts.load(tmp_path, "back", store_name=any_store)
    loader = {f"rank_{rank}": torch.tensor(-1) for rank in range(wanted)}
    with pytest.raises(ts.StoreError) as refusal:
        await ts.get_state_dict("back", {"loader": loader, "wanted_only": 0}, store_name=any_store)
    for name in "loader.rank_2", "loader.rank_3", "saved_only", "wanted_only":
        assert name in str(refusal.value)


async def test_a_load_commits_only_after_its_begin_is_answered(any_store, key, monkeypatch):
    async def recorded(self, request, *args):
        if isinstance(request, Commit):
            # A part that did not wait for its Begin describes its put again in the Commit.
            was_answered.append(request.put is None and request.ticket in answered)
        reply = await call(self, request, *args)
        if isinstance(request, Begin):
            answered.add(request.ticket)
        return reply

    call, answered, was_answered = Connection.call, set(), []
    monkeypatch.setattr(Connection, "call", recorded)
    await ts.load(FORMAT_1, key, store_name=any_store)
    assert was_answered and all(was_answered)
