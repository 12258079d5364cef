"""What `dcp.save` takes, a put takes: wrapper subclasses, and tensors with chunks of their own."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import (
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
)
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.testing import assert_close
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.optim import AdamW8bit
from torchao.optim.subclass_8bit import OptimState8bit
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import meshstore as ts
from support.oracle import as_rank, make_mesh, numbered

pytestmark = [pytest.mark.default_settings, pytest.mark.filterwarnings("error:key ")]


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 192), nn.Linear(192, 48))


def float8(seed, ranks):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = convert_to_float8_training(network(seed), config=config)
    return fully_shard(model, mesh=make_mesh((ranks,)))


async def test_float8_training_moves_between_meshes_and_to_a_plain_model(any_store, key):
    for rank in range(2):
        with as_rank(rank, 2):
            await ts.put_state_dict(float8(0, 2).state_dict(), key, any_store)
    expected = network(0).state_dict()
    assert_close(await ts.get_state_dict(key, network(1), store_name=any_store), expected)
    for rank in range(3):
        with as_rank(rank, 3):
            model = float8(1, 3)
            await ts.get_state_dict(key, model, store_name=any_store)
            wrapper = model[0].weight._local_tensor
        assert type(wrapper).__name__ == "WeightWithDynamicFloat8CastTensor"
        assert torch.equal(wrapper._tensor, expected["0.weight"].chunk(3)[rank])


def stepped(model):
    optimizer = AdamW8bit(model.parameters())
    for each in model.parameters():
        each.grad = each.detach().sin()
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    return optimizer


async def test_8_bit_adamw_resumes_on_another_mesh_with_the_same_codes(any_store, key, tmp_path):
    saved = []
    for rank in range(2):
        with as_rank(rank, 2):
            model = fully_shard(network(0), mesh=make_mesh((2,)))
            optimizer = stepped(model)
            await ts.put_state_dict({"optimizer": optimizer.state_dict()}, key, any_store)
            saved.append([optimizer.state[each.weight]["exp_avg"].to_local() for each in model])
    large, small = zip(*saved, strict=True)
    await ts.save(key, tmp_path, store_name=any_store)
    await ts.load(tmp_path, key, store_name=any_store)
    assert list(await ts.get(key, store_name=any_store)) == ["optimizer"]
    assert all(
        name.startswith("optimizer") for name in (await ts.stat(key, store_name=any_store)).entries
    )

    for rank in range(3):
        with as_rank(rank, 3):
            model = fully_shard(network(1), mesh=make_mesh((3,)))
            optimizer = AdamW8bit(model.parameters())
            await ts.get_state_dict(key, {"optimizer": optimizer}, store_name=any_store)
            first, second = (optimizer.state[each.weight]["exp_avg"].to_local() for each in model)
        for part in "codes", "scale":
            whole = torch.cat([getattr(each, part) for each in large])
            assert torch.equal(getattr(first, part), whole.chunk(3)[rank])
        # A third of the smaller weight is below the size at which torchao quantizes.
        assert type(second) is torch.Tensor
        assert torch.equal(second, torch.cat([each.dequantize() for each in small]).chunk(3)[rank])


async def test_a_wrapper_takes_plain_values_and_warns_where_codes_do_not_fit(any_store, key):
    model = network(0)
    state = stepped(model).state[model[0].weight]
    signed, unsigned = state["exp_avg"], state["exp_avg_sq"]
    await ts.put_state_dict({"plain": numbered((192, 128)), "coded": unsigned}, key, any_store)
    twin = type(signed).zeros(signed.shape)
    expected = twin.copy_(numbered((192, 128))).dequantize()
    await ts.get(key, signed, entry="plain", store_name=any_store)
    assert torch.equal(signed.dequantize(), expected)
    with pytest.warns(UserWarning, match="round differently"):
        await ts.get(key, signed, entry="coded", store_name=any_store)
    assert torch.equal(signed.codes, twin.copy_(unsigned.dequantize()).codes)


async def test_a_model_that_is_quantized_for_inference_keeps_its_codes(any_store, key):
    saved, ours = network(0), network(1)
    for model in saved, ours:
        quantize_(model, Int8WeightOnlyConfig())
    await ts.put_state_dict(saved.state_dict(), key, any_store)
    await ts.get_state_dict(key, ours, store_name=any_store)
    assert torch.equal(ours(numbered((2, 128))), saved(numbered((2, 128))))


async def test_a_wrapper_that_gives_no_values_is_refused(any_store, key):
    class Mute(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            return args[0]

    with pytest.raises(ts.InvalidTypeError, match="Mute does not copy its values"):
        await ts.put(key, torch.Tensor._make_wrapper_subclass(Mute, (3,)), any_store)


WHOLE = numbered((6, 4))
# Each rank's offsets and sizes. One has two chunks that make no box together, and one has none.
WRITTEN = [[((0, 0), (2, 3)), ((4, 0), (2, 4))], [], [((0, 3), (2, 1)), ((2, 0), (2, 4))]]
READ = [[((0, 0), (6, 1)), ((1, 1), (5, 3))], [((0, 1), (1, 3))], []]


def chunk(whole, offsets, sizes):
    return whole[
        tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
    ].clone()


def sharded_tensor(whole, boxes, rank):
    described = [
        [ShardMetadata(list(at), list(size), f"rank:{owner}/cpu") for at, size in each]
        for owner, each in enumerate(boxes)
    ]
    shards = [
        LocalShard(chunk(whole, *box), m)
        for box, m in zip(boxes[rank], described[rank], strict=True)
    ]
    metadata = ShardedTensorMetadata([each for own in described for each in own], whole.shape)
    tensor = ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata)
    return tensor, [shard.tensor for shard in shards]


def shards_in_a_dtensor(whole, boxes, rank):
    chunks = [chunk(whole, *box) for box in boxes[rank]]
    tensor = DTensor.from_local(torch.empty(2, 4), make_mesh((3,)), [Shard(0)])
    tensor._local_tensor = Described(chunks, [at for at, _ in boxes[rank]])
    return tensor, chunks


class Described(torch.Tensor):
    """Has the methods of `LocalShardsWrapper` that DCP calls, for chunks of any shapes."""

    def __new__(cls, chunks, offsets):
        self = torch.empty(0).as_subclass(cls)
        self.wrapped = [
            LocalShardsWrapper([c], [at]) for c, at in zip(chunks, offsets, strict=True)
        ]
        return self

    def __create_write_items__(self, name, value):
        return [each.__create_write_items__(name, value)[0] for each in self.wrapped]

    def __create_chunk_list__(self):
        return [each.__create_chunk_list__()[0] for each in self.wrapped]

    def __get_tensor_shard__(self, index):
        return self.wrapped[index.index].local_shards()[0]


@pytest.mark.parametrize("is_state_dict", [False, True])
@pytest.mark.parametrize("make", [sharded_tensor, shards_in_a_dtensor])
async def test_tensors_that_describe_their_own_chunks(any_store, key, make, is_state_dict):
    def value(tensor):
        return {"w": tensor} if is_state_dict else tensor

    for step in range(2):
        for rank in range(3):
            assert await ts.exists(key, any_store) == bool(step)
            with as_rank(rank, 3):
                await ts.put(key, value(make(WHOLE + step, WRITTEN, rank)[0]), any_store)
    assert_close(await ts.get(key, store_name=any_store), value(WHOLE + 1))
    for rank in range(3):
        with as_rank(rank, 3):
            tensor, chunks = make(torch.zeros(6, 4), READ, rank)
            await ts.get(key, value(tensor), store_name=any_store)
        assert_close(chunks, [chunk(WHOLE + 1, *box) for box in READ[rank]])


def uneven(whole, rows, rank):
    """A DTensor whose plain local tensor is given DCP's methods, as in Megatron's FSDP."""
    local = whole.split(rows)[rank].clone()
    tensor = DTensor.from_local(
        local, make_mesh((len(rows),)), [Shard(0)], shape=whole.shape, stride=whole.stride()
    )
    own = ChunkStorageMetadata(torch.Size([sum(rows[:rank]), 0]), local.shape)
    data = TensorWriteData(own, TensorProperties.create_from_tensor(local), whole.shape)
    tensor._local_tensor.__create_chunk_list__ = lambda: [own]
    tensor._local_tensor.__create_write_items__ = lambda name, _: [
        WriteItem(MetadataIndex(name, own.offsets), WriteItemType.SHARD, tensor_data=data)
    ]
    return tensor


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("rows", [[3, 2, 2, 1], [0, 2, 6, 0]])
async def test_a_local_tensor_that_gives_its_own_offsets(any_store, key, tmp_path, rows):
    whole = numbered((8, 3))
    dcp.save({"w": whole}, checkpoint_id=tmp_path, no_dist=True)
    for rank in range(4):
        with as_rank(rank, 4):
            await ts.put_state_dict({"w": uneven(whole, rows, rank)}, key, any_store)
    assert_close(await ts.get_state_dict(key, store_name=any_store), {"w": whole})
    for rank in range(4):
        with as_rank(rank, 4):
            ours, theirs = ({"w": uneven(torch.zeros(8, 3), rows, rank)} for _ in range(2))
            dcp.load(theirs, checkpoint_id=tmp_path, no_dist=True)
            for _ in range(2):  # a repeated get may reuse what the first found
                ours["w"]._local_tensor.zero_()
                await ts.get_state_dict(key, ours, store_name=any_store)
                assert torch.equal(ours["w"]._local_tensor, theirs["w"]._local_tensor)


async def test_chunks_that_overlap_or_stick_out_are_refused(any_store, key):
    for boxes, cause in [
        ([((0, 0), (3, 4)), ((2, 0), (3, 4))], "overlap"),
        ([((5, 0), (3, 4))], "outside"),
    ]:
        with as_rank(0, 3), pytest.raises(ts.InvalidValueError, match=cause):
            await ts.put(key, shards_in_a_dtensor(numbered((9, 4)), [boxes], 0)[0], any_store)


class Encoding(torch.Tensor):
    """One chunk, which it hands out in a new 8-bit wrapper each time."""

    def __create_write_items__(self, name, value):
        return []

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size([0, 0]), self.shape)]

    def __get_tensor_shard__(self, index):
        return OptimState8bit.zeros(self.shape).copy_(self.as_subclass(torch.Tensor))


async def test_short_lived_chunks_are_not_taken_for_ties(any_store, key):
    plain = {str(number): torch.full((2, 256), number + 1.0) for number in range(600)}
    state = {name: tensor.as_subclass(Encoding) for name, tensor in plain.items()}
    await ts.put_state_dict(state, key, any_store, version=1)
    assert_close(await ts.get_state_dict(key, store_name=any_store), plain)
