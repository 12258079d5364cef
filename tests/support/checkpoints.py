"""Helpers that the checkpoint tests share. Import the fixtures by name."""

import asyncio
import collections
import contextlib
import json
import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import meshstore as ts
from meshstore._api import checkpoints
from meshstore._cli.app import main
from meshstore._tensors.checkpoint_files import disk_save, offline, series
from meshstore._tensors.checkpoint_files.files import disk_errors
from meshstore._tensors.checkpoint_files.offline import read_digests
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.checkpoint_files.plain_values import stored_object
from meshstore_core.messages.files import Import
from meshstore_core.net.link import Link
from meshstore_core.schema import Kind
from support.oracle import as_rank, make_mesh, numbered, place
from support.processes import memory_kib

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
MIB = 1 << 20
INDEX = "model.safetensors.index.json"
WEIGHTS = {"a.bias": numbered((5,), torch.bfloat16), "é.weight": numbered((7, 5))}
LAYOUTS = {
    "rows": ((3,), [Shard(0)]),
    "columns": ((3,), [Shard(1)]),
    "both": ((2, 2), [Shard(1), Shard(0)]),
    "strided": ((2,), [_StridedShard(0, split_factor=3)]),
    "replicated columns": ((2, 2), [Replicate(), Shard(1)]),
    "partial": ((2,), [Partial()]),
}


# Fixtures


@pytest.fixture
def loaded(any_store, key):
    """A function that loads a path into a store, and returns the value that the store then has."""

    async def load(path, **options):
        await ts.load(path, key, store_name=any_store, **options)
        return await ts.get(key, store_name=any_store)

    return load


@pytest.fixture
def command(monkeypatch, capsys):
    """A function that runs `meshstore` in this process, and returns its exit code and output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["meshstore", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


# Making values and files


def noise(*shape, dtype=torch.float32):
    """Return a tensor of random bits, which are the same for the same shape."""
    generator = torch.Generator().manual_seed(sum(shape))
    bits = torch.randint(
        256, (*shape[:-1], shape[-1] * dtype.itemsize), generator=generator, dtype=torch.uint8
    )
    return bits.view(dtype)


def format_1_state():
    """Return the value that `fixtures/format-1` holds. Change neither."""
    embed = torch.tensor([[1.0, -2.0, 0.5], [3.0, 0.0, 8.0]], dtype=torch.bfloat16)
    return {
        "model": collections.OrderedDict(embed=embed, head=embed, mask=torch.tensor([True, False])),
        "optim": {0: (torch.tensor(7), torch.tensor([1 - 2j], dtype=torch.complex128))},
        "list": [torch.zeros(0, 2), None],
        "plain": [True, "é", 0.1, 12, 2**70, float("-inf"), float("nan"), 1.5j, b"\0\xff"],
        "containers": [(1,), {2}, frozenset({3}), range(1, 9, 2), bytearray(b"a"), Path("a/b")],
        "mappings": {
            (0, 1): collections.OrderedDict(a=1),
            None: collections.Counter({5: 2}),
            0.5: collections.defaultdict(list, a=[1]),
            b"": collections.deque([1], 3),
            "tensor": torch.tensor([1, 2], dtype=torch.int16),
        },
        "torch": [torch.Size([2, 3]), torch.float16, torch.device("cuda:1")],
        "numpy": [np.array([[1, 2]], np.uint32), np.float32(0.25)],
    }


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return LlamaForCausalLM(config).eval()


def convert(source, target):
    """Write a checkpoint with the same writer as `ts.save`, but without a store."""
    asyncio.run(offline.convert(open_checkpoint(source, False), target, int))


def write_series(folder, write=save_file, pattern="model-{:05}-of-00002.safetensors", index=INDEX):
    """Write `WEIGHTS` as Hugging Face does: one file for each tensor here, and an index."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {name: pattern.format(at) for at, name in enumerate(WEIGHTS, 1)}
    for name, file in weight_map.items():
        write({name: WEIGHTS[name]}, folder / file)
    text = json.dumps({"weight_map": weight_map}, indent=2, ensure_ascii=False)
    (folder / index).write_text(text, encoding="utf-8")


def with_header(fields, data=bytes(8)):
    """Return the bytes of a safetensors file with this header."""
    text = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    return len(text).to_bytes(8, "little") + text + data


def with_checksum(fields):
    """Return the text of a manifest with these fields and a correct checksum."""
    text = json.dumps(fields, separators=(",", ":")).encode()
    return json.dumps({**fields, "checksum": xxhash.xxh3_128_hexdigest(text)})


class Calls:
    """An object whose pickle calls a function when it is loaded."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


async def put_sharded(state, key, store, layout):
    """Put a state dict in one of the `LAYOUTS`, acting as each rank in turn."""
    mesh_shape, placements = LAYOUTS[layout]
    world = int(np.prod(mesh_shape))
    for rank in range(world):
        with as_rank(rank, world):
            if layout == "partial":
                mesh = make_mesh(mesh_shape)
                terms = {name: t - 1 if rank else torch.ones_like(t) for name, t in state.items()}
                part = {name: DTensor.from_local(t, mesh, placements) for name, t in terms.items()}
            else:
                part = {name: place(t, mesh_shape, placements) for name, t in state.items()}
            await ts.put_state_dict(part, key, store)


async def round_trip(value, key, store, path, **options):
    await ts.put(key, value, store)
    await ts.save(key, path, store_name=store, **options)
    await ts.load(path, f"{key}-back", store_name=store, **options)
    return await ts.get(f"{key}-back", store_name=store)


# Reading and comparing


def read(path):
    """Open a checkpoint and read all of it, as a load would, but without a store."""
    checkpoint = open_checkpoint(path, False)
    digests = read_digests(checkpoint, int)
    contents = []
    for item in checkpoint.items:
        name, kind, value = item
        if kind is Kind.OBJECT:
            contents.append((name, stored_object(item, checkpoint.files[0], False)))
        else:
            contents.append((name, kind or (value.dtype, value.shape, digests[value])))
    return contents


def by_safetensors(folder):
    """Return the tensors that the safetensors library finds in a folder."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def assert_identical(actual, expected):
    """Check that two nested values agree in their types, their order and their bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        is_same = raw(actual) == raw(expected)
        assert is_same
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert repr(actual) == repr(expected)


def in_name_order(value):
    if isinstance(value, dict):
        return {name: in_name_order(value[name]) for name in sorted(value)}
    return list(map(in_name_order, value)) if isinstance(value, list) else value


def assert_opens_as(folder, model, dtype):
    """Check that transformers reads the folder as this model, cast to this dtype."""
    found, report = type(model).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    assert found.lm_head.weight is found.model.embed_tokens.weight
    expected = {name: each.to(dtype) for name, each in model.state_dict().items()}
    assert_identical(dict(found.state_dict()), expected)
    assert {each.dtype for each in by_safetensors(folder).values()} == {dtype}


# Causing faults


def flip_bit(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def refusing(monkeypatch, *kinds):
    """Make these kinds of request fail, as if volumes could not reach the files or each other."""
    call = Link.call

    async def refused(self, request, *args, **options):
        if isinstance(request, Import) and Import in kinds:
            request.path = "/nowhere/on/this/host"
        elif isinstance(request, kinds):
            raise ts.UnavailableError("no route")
        return await call(self, request, *args, **options)

    monkeypatch.setattr(Link, "call", refused)


def overtaken(monkeypatch, replace, times=1):
    """Call `replace` after a load has opened its checkpoint and before it reads the tensors."""
    remaining = iter(range(times))

    def open_then_replace(*args):
        checkpoint = open_checkpoint(*args)
        if next(remaining, None) is not None:
            replace()
        return checkpoint

    monkeypatch.setattr(checkpoints, "open_checkpoint", open_then_replace)


def killed_save(target):
    """Leave what a killed save leaves: a half-written folder that nobody has locked."""
    staging = disk_save.DiskSave(target)
    staging.new_file(1, 1).put(b"half")
    os.close(staging._lock_fd)
    return staging.folder


@contextlib.contextmanager
def capped_memory():
    """Let this process allocate only 256 MiB more than it already has."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cap = (memory_kib("self", "VmData") << 10) + (256 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def doubled(pair, value=0):
    """Return a value that is tiny as a pickle, and has 2**40 leaves when it is written out."""
    for _ in range(40):
        value = pair(value)
    return value


# Replacing a checkpoint that has a user's files in it


def held_value(target):
    """Verify a checkpoint, and return the one value that its tensor "w" is filled with."""
    checkpoint = open_checkpoint(target, False)
    read_digests(checkpoint, int)
    [value] = load_file(checkpoint.files[-1])["w"].unique().tolist()
    return value


def assert_users_files(folder):
    assert (folder / "config.json").read_text() == "{}"
    assert (folder / "logs" / "run.txt").read_text() == "loss"


@pytest.fixture
def root(tmp_path):
    """A folder where `old` holds ones and a user's files, and `new.safetensors` holds twos."""
    save_file({"w": torch.full((9,), 1)}, tmp_path / "old.safetensors")
    save_file({"w": torch.full((40_000,), 2)}, tmp_path / "new.safetensors")
    convert(tmp_path / "old.safetensors", tmp_path / "old")
    (tmp_path / "old" / "config.json").write_text("{}")
    (tmp_path / "old" / "logs").mkdir()
    (tmp_path / "old" / "logs" / "run.txt").write_text("loss")
    return tmp_path


def _folders(root, wanted):
    names = root.names()
    visible = {name for name in names if not name.startswith(".")}
    return sorted(filter(wanted, visible | disk_save.targets_of_siblings(names)))


def clear_leftovers(root, wanted):
    """Clear up after killed saves and removals of the wanted checkpoints in a folder."""
    with disk_errors("list", root):
        for name in _folders(root, wanted):
            series.clear_leftovers(root / name)


def committed(root, wanted=bool):
    """The names of the checkpoints in a folder."""
    with disk_errors("list", root):
        return [name for name in _folders(root, wanted) if series.is_committed(root / name)]
