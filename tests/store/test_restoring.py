"""A put and a get must leave real objects as their own `load_state_dict` would."""

import copy
import warnings
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch import nn, optim
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler
from torch.testing import assert_close

import meshstore as ts
from support.oracle import as_rank, make_mesh, numbered

pytestmark = [pytest.mark.default_settings, pytest.mark.filterwarnings("error:key ")]


def assert_same(actual, expected):
    """Equal in values, and in the types of containers and keys."""
    if isinstance(expected, torch.Tensor):
        return assert_close(actual, expected, rtol=0, atol=0)
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_same(actual[name], expected[name])
    elif isinstance(expected, list | tuple | deque):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4))


def used(module):
    module(torch.randn(5, 4))
    return module


class Extra(nn.Linear):
    """As Transformer Engine's layers, whose extra state is bytes of any length."""

    def __init__(self, extra):
        super().__init__(4, 4)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Swapping(nn.Module):
    """Its old checkpoints have two weights the other way round, and a third at half the scale."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(3)) for _ in range(3))
        self.register_buffer("loads", torch.zeros(()))
        self.register_load_state_dict_post_hook(lambda module, _: module.finish())

    def finish(self):
        self.loads += self.a.detach().sum()

    def _load_from_state_dict(self, state, prefix, *args):
        a, b, c = (prefix + name for name in "abc")
        state[a], state[b], state[c] = state[b], state[a], 2 * state[c]
        super()._load_from_state_dict(state, prefix, *args)


class Growing(nn.Linear):
    """Its hook makes, resizes and defaults buffers by what is stored, and computes in fp32."""

    def __init__(self, size=0):
        super().__init__(2, 2, dtype=torch.bfloat16)
        self.register_buffer("table", torch.zeros(size))
        self.register_buffer("newer", torch.zeros(()))

    def _load_from_state_dict(self, state, prefix, *args):
        assert state[prefix + "mask"].isfinite().all() and not hasattr(self, "mask")
        self.register_buffer("mask", torch.zeros_like(state[prefix + "mask"]))
        self.table = torch.empty_like(state[prefix + "table"])
        state.setdefault(prefix + "newer", torch.tensor(7.0))
        state[prefix + "weight"] = state[prefix + "weight"] - 1
        super()._load_from_state_dict(state, prefix, *args)


def before_growing():
    state = {"weight": torch.full((2, 2), 1.003), "bias": torch.ones(2)}
    return state | {"table": numbered((3,)), "mask": numbered((2,))}


class Scaled(nn.Module):
    """Its extra state is a live buffer, from which it derives another. It overrides with less."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale), persistent=False)
        self.inverse = 1 / scale

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.inverse = self.scale.item() / state.item()
        self.scale.copy_(state)

    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, state):
        super().load_state_dict(state)


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(4, 6))


def tied():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight = model[0].weight
    return model


def without_counters():
    state = used(network()).state_dict()
    return {name: each for name, each in state.items() if "num_batches" not in name}


MODULES = {
    "plain": (lambda: used(network()).state_dict(), network),
    "tied": (lambda: tied().state_dict(), tied),
    "lstm": (lambda: nn.LSTM(3, 4, 2).state_dict(), lambda: nn.LSTM(3, 4, 2)),
    "a hook renames": (
        lambda: old_weight_norm().state_dict(),
        lambda: parametrizations.weight_norm(nn.Linear(4, 6)),
    ),
    "a hook fills in": (without_counters, lambda: used(network())),
    "a hook resizes": (
        lambda: used(PerChannelMinMaxObserver()).state_dict(),
        PerChannelMinMaxObserver,
    ),
    "a hook computes": (lambda: Swapping().state_dict(), Swapping),
    "a hook grows": (before_growing, Growing),
    "live extra state": (lambda: Scaled(4.0).state_dict(), Scaled),
    "other extra state": (
        lambda: Extra({"a": numbered((2,))}).state_dict(),
        lambda: Extra({"c": torch.zeros(2)}),
    ),
    "lazy": (lambda: nn.Linear(4, 6).state_dict(), lambda: nn.LazyLinear(6)),
    "longer extra state": (
        lambda: Extra(numbered((9,), torch.uint8)).state_dict(),
        lambda: Extra(torch.zeros(0, dtype=torch.uint8)),
    ),
    "extra state that was None": (lambda: Extra(numbered((2,))).state_dict(), lambda: Extra(None)),
    "extra state that grows": (
        lambda: Extra({"amax": [numbered((2,))] * 3, "n": 3}).state_dict(),
        lambda: Extra({"amax": [torch.zeros(2)]}),
    ),
}


@pytest.mark.parametrize("place", ["top", "nested", "flat", "mapped"])
@pytest.mark.parametrize("case", MODULES)
async def test_modules(any_store, key, case, place):
    saved, make = MODULES[case]
    saved = saved()
    theirs, ours = ((torch.manual_seed(1), make())[1] for _ in range(2))
    theirs.load_state_dict(copy.deepcopy(saved))
    stored, into, mapping = {"model": saved, "step": 3}, {"model": ours, "step": 0}, None
    if place == "top":
        stored, into = saved, ours
    elif place == "flat":
        stored = {f"model.{name}": each for name, each in saved.items()} | {"step": 3}
    elif place == "mapped":
        stored, into = {f"base.{name}": each for name, each in saved.items()}, ours
        mapping = "base.{}".format
    await ts.put_state_dict(stored, key, any_store)
    returned = await ts.get_state_dict(key, into, store_name=any_store, mapping=mapping)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert getattr(ours, "inverse", None) == getattr(theirs, "inverse", None)
    if into is ours:
        assert all(returned[name] is each for name, each in ours.named_parameters())
    else:
        assert into == {"model": ours, "step": 3}


async def test_a_module_whose_own_hook_refuses_is_left_as_it_was(any_store, key):
    module = nn.Sequential(Swapping(), nn.Linear(2, 2))
    before = copy.deepcopy(module.state_dict())
    saved = nn.Sequential(Swapping(), nn.Linear(2, 2)).state_dict()
    await ts.put_state_dict(saved | {"0.stray": torch.ones(1)}, key, any_store)
    with pytest.raises(ts.MismatchError, match=r"0\.stray"):
        await ts.get_state_dict(key, module, store_name=any_store)
    assert_same(module.state_dict(), before)

    await ts.put_state_dict({"1.bias": saved["1.bias"]}, key, any_store)
    await ts.get_state_dict(key, module, False, any_store)  # the hook is not asked for its names
    assert_same([module[0].c.data, module[1].bias.data], [before["0.c"], saved["1.bias"]])


async def test_a_hook_does_not_hide_a_real_mismatch(any_store, key):
    saved = old_weight_norm().state_dict() | {"stray": torch.ones(1)}
    module = parametrizations.weight_norm(nn.Linear(4, 6))
    before = copy.deepcopy(module.state_dict())
    await ts.put_state_dict(saved, key, any_store)
    with pytest.raises(ts.MismatchError) as caught:
        await ts.get_state_dict(key, module, store_name=any_store)
    assert (caught.value.missing, caught.value.unexpected) == ([], ["stray"])
    assert_same(module.state_dict(), before)


def train(model, optimizer, steps, schedule=None):
    def closure():
        optimizer.zero_grad()
        loss = model[0](numbered((5, 4)) / 20).square().mean()  # the other layers get no state
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        if schedule is not None:
            schedule.step(*[1.0] * isinstance(schedule, lr_scheduler.ReduceLROnPlateau))


OPTIMIZERS = {
    "sgd": lambda model: optim.SGD(model.parameters(), 0.1, momentum=0.9),
    "adamw": lambda model: optim.AdamW(model.named_parameters(), amsgrad=True),
    "groups": lambda model: optim.Adam([{"params": each.parameters()} for each in model]),
    "adagrad": lambda model: optim.Adagrad(model.parameters()),
    "adafactor": lambda model: optim.Adafactor(model.parameters()),
    "nadam": lambda model: optim.NAdam(model.parameters()),
    "lbfgs": lambda model: optim.LBFGS(model.parameters(), 0.1, max_iter=2),
}


@pytest.mark.parametrize(("is_live", "own_steps"), [(True, 0), (True, 1), (True, 5), (False, 0)])
@pytest.mark.parametrize("case", OPTIMIZERS)
async def test_optimizers(any_store, key, case, is_live, own_steps):
    def trained(steps):
        optimizer = OPTIMIZERS[case](model := network())
        train(model, optimizer, steps)
        return optimizer

    saved, ours, theirs = trained(3), trained(own_steps), trained(own_steps)
    lr_scheduler.StepLR(saved, 5)  # gives its groups an `initial_lr`
    theirs.load_state_dict(copy.deepcopy(saved.state_dict()))
    await ts.put_state_dict({"optimizer": saved.state_dict()}, key, any_store)
    state = ours if is_live else ours.state_dict()
    await ts.get_state_dict(key, {"optimizer": state}, store_name=any_store)
    if not is_live:
        ours.load_state_dict(state)
    assert_same(ours.state_dict(), theirs.state_dict())


async def test_without_strict_a_new_optimizer_still_gets_its_moments(any_store, key):
    saved, ours = (optim.Adam(network().parameters()) for _ in range(2))
    for each in saved.param_groups[0]["params"]:
        each.grad = torch.randn_like(each)
    saved.step()
    await ts.put_state_dict(saved.state_dict(), key, any_store)
    state = await ts.get_state_dict(key, ours.state_dict(), False, any_store)
    assert_same(state, saved.state_dict())


def stepped(model, parameters=None):
    optimizer = optim.AdamW(parameters or model.parameters())
    for each in model.parameters():
        each.grad = torch.randn_like(each)
    optimizer.step()
    return optimizer


def moments(model, optimizer):
    return [optimizer.state[each]["exp_avg"] for each in model.parameters()]


async def test_state_that_is_stored_by_name_goes_by_name(any_store, key):
    def stage(rank):
        return nn.ModuleDict({f"layer{2 * rank + at}": nn.Linear(2, 2) for at in range(2)})

    expected = []
    for rank in range(2):
        optimizer = stepped(model := stage(rank))
        state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
        expected.append(moments(model, optimizer))
        with as_rank(rank, 2):
            await ts.put_state_dict(state, key, any_store, writers=2)
    for rank in range(2):
        optimizer = optim.AdamW(list((model := stage(rank)).parameters())[::-1])
        state = {"model": model, "optimizer": optimizer}
        await ts.get_state_dict(key, state, "destination", any_store)
        assert_same(moments(model, optimizer), expected[rank])
    with pytest.raises(ts.InvalidValueError, match="Pass their modules in the same call"):
        await ts.get_state_dict(key, {"optimizer": optimizer}, "destination", any_store)


@pytest.mark.parametrize(
    ("mapping", "is_live"),
    [
        ("run.{}".format, True),
        ("run.{}".format, False),
        (lambda name: name.replace("optimizer.", "run.optimizer."), True),
        ({"optimizer": "run.optimizer"}, True),
    ],
)
async def test_a_mapping_reaches_a_new_optimizers_state(any_store, key, mapping, is_live):
    saved, ours = stepped(model := network()), optim.AdamW(model.parameters())
    await ts.put_state_dict({"run": {"optimizer": saved.state_dict()}}, key, any_store)
    into = {"optimizer": ours if is_live else ours.state_dict()}
    await ts.get_state_dict(key, into, "destination", any_store, mapping=mapping)
    assert_same(ours.state_dict() if is_live else into["optimizer"], saved.state_dict())
    with pytest.raises(ts.MismatchError, match="param_groups"):
        await ts.get_state_dict(key, ours, store_name=any_store)


async def test_containers_that_are_not_plain_are_filled_or_named(any_store, key):
    class Counting(dict):
        def state_dict(self):
            return {"n": 0}

        def load_state_dict(self, state):
            self.n = state["n"]

    saved = {"lazy": {"w": numbered((2, 3))}, "counting": {"n": 5}, "empty": {}}
    await ts.put_state_dict(saved, key, any_store)
    parts = [TensorDict({"w": torch.zeros(3)}) for _ in range(2)]
    into = {"lazy": lazy_stack(parts), "counting": Counting(), "empty": TensorDict({}, [2])}
    await ts.get_state_dict(key, into, store_name=any_store)
    assert_same(torch.stack([each["w"] for each in parts]), numbered((2, 3)))
    assert into["counting"].n == 5
    with pytest.raises(ts.InvalidTypeError, match="SimpleNamespace that contains a parameter"):
        await ts.get_state_dict(key, {"lazy": SimpleNamespace(m=network())}, False, any_store)


async def test_an_optimizer_of_other_parameters_is_refused(any_store, key):
    await ts.put_state_dict(optim.Adam(network().parameters()).state_dict(), key, any_store)
    with pytest.raises(ts.InvalidValueError, match=r"groups of \[6\] parameters.*\[2\]"):
        await ts.get_state_dict(key, optim.Adam(nn.Linear(2, 2).parameters()), store_name=any_store)


SCHEDULES = {
    "multi-step": lambda each: lr_scheduler.MultiStepLR(each, [2, 6]),
    "lambda": lambda each: lr_scheduler.LambdaLR(each, lambda step: 1 / (step + 1)),
    "one cycle": lambda each: lr_scheduler.OneCycleLR(each, 1.0, 20),
    "plateau": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=1),
    "sequential": lambda each: lr_scheduler.SequentialLR(
        each, [lr_scheduler.LinearLR(each), lr_scheduler.CosineAnnealingLR(each, 9)], [3]
    ),
}


@pytest.mark.parametrize("case", SCHEDULES)
async def test_schedules(any_store, key, case):
    def trainer():
        optimizer = OPTIMIZERS["sgd"](model := network().eval())
        return {"model": model, "optimizer": optimizer, "schedule": SCHEDULES[case](optimizer)}

    def states(state):
        return {name: each.state_dict() for name, each in state.items()}

    saved, ours = trainer(), trainer()
    train(saved["model"], saved["optimizer"], 4, saved["schedule"])
    await ts.put_state_dict(states(saved), key, any_store)
    await ts.get_state_dict(key, ours, store_name=any_store)
    for each in saved, ours:
        train(each["model"], each["optimizer"], 4, each["schedule"])
    assert_same(states(ours), states(saved))


class Loader:
    """A shuffling data loader, whose state changes in shape as it goes."""

    def __init__(self):
        self.random, self.waiting, self.recent, self.by_worker = torch.Generator(), None, [], {}

    def __next__(self):
        if self.waiting is None or not len(self.waiting):
            self.waiting = torch.randperm(7, generator=self.random)
        batch, self.waiting = self.waiting[:2], self.waiting[2:]
        self.recent.append(batch)
        self.by_worker[len(self.recent) % 3] = {"last": batch}
        return batch

    def state_dict(self):
        return vars(self) | {"random": self.random.get_state()}

    def load_state_dict(self, state):
        vars(self).update(state, random=self.random.set_state(state["random"]))


@pytest.mark.parametrize("own_steps", [0, 1, 6])
async def test_a_data_loader_goes_on_where_it_was(any_store, key, own_steps):
    saved, ours = Loader(), Loader()
    _ = [next(saved) for _ in range(2)], [next(ours) for _ in range(own_steps)]
    await ts.put_state_dict({"data": [saved.state_dict()]}, key, any_store)
    await ts.get(key, {"data": [ours]}, store_name=any_store)
    assert_same(ours.state_dict(), saved.state_dict())
    assert_same([next(ours) for _ in range(9)], [next(saved) for _ in range(9)])


@pytest.mark.parametrize(
    "put", [ts.put_state_dict, lambda value, *rest: ts.put(rest[0], value, rest[1])]
)
async def test_a_module_is_filled_whether_it_was_put_by_its_state_or_pickled(any_store, key, put):
    saved, ours = nn.Linear(2, 2), nn.Linear(2, 2)
    await put({"model": saved, "other": 3, "w": torch.ones(1)}, key, any_store)
    state = await ts.get_state_dict(key, {"model": ours}, "destination", any_store)
    assert state["model"] is ours
    assert_same(ours.state_dict(), saved.state_dict())
    into = {"w": torch.zeros(1), "other": ours}
    with pytest.raises(ts.InvalidTypeError, match="of type int, which cannot fill a Linear"):
        await ts.get_state_dict(key, into, "destination", any_store)
    assert into["w"] == 0


def compiled(model):
    return nn.Sequential(torch.compile(model[0]), *model[1:])


def checkpointed(model):
    return nn.Sequential(*map(checkpoint_wrapper, model))


@pytest.mark.parametrize("wraps_source", [True, False])
@pytest.mark.parametrize("wrap", [compiled, checkpointed, torch.compile])
async def test_names_that_torchs_wrappers_add_match(any_store, key, wrap, wraps_source):
    saved, ours, parameters = used(network()), network(), network()
    source, *wrapped = (
        wrap(each) if (each is saved) == wraps_source else each
        for each in (saved, ours, parameters)
    )
    await ts.put_state_dict(source.state_dict(), key, any_store)
    await ts.get_state_dict(key, wrapped[0], store_name=any_store)
    assert_same(ours.state_dict(), saved.state_dict())
    await ts.get_state_dict(key, dict(wrapped[1].named_parameters()), "destination", any_store)
    assert_same(list(parameters.parameters()), list(saved.parameters()))


async def test_a_tensordict_is_a_mapping_like_any(any_store, key):
    saved, ours = used(network()), network()
    await ts.put_state_dict(TensorDict.from_module(saved), key, any_store)
    await ts.get_state_dict(key, TensorDict.from_module(ours), store_name=any_store)
    assert_same(ours.state_dict(), saved.state_dict())
    await ts.get_state_dict(key, ours := network(), store_name=any_store)
    assert_same(ours.state_dict(), saved.state_dict())


def sharded(ranks, seed=0):
    torch.manual_seed(seed)
    return fully_shard(nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 4)), mesh=make_mesh((ranks,)))


async def test_sharded_live_objects_are_put_and_resume_on_another_mesh(any_store, key):
    def step(model):
        optimizer = optim.AdamW(model.parameters())
        for each in model[0].parameters():
            each.grad = each.detach() * 3
        optimizer.step()
        return optimizer

    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 4))
    expected = step(whole).state
    for rank in range(2):
        with as_rank(rank, 2):
            model = sharded(2)
            await ts.put_state_dict({"model": model, "optimizer": step(model)}, key, any_store)
    for rank in range(3):
        with as_rank(rank, 3):
            model = sharded(3, seed=1)
            state = {"model": model, "optimizer": optim.AdamW(model.parameters())}
            await ts.get_state_dict(key, state, store_name=any_store)
            assert len(state["optimizer"].state) == 2
            for ours, theirs in zip(model[0].parameters(), whole[0].parameters(), strict=True):
                moment = state["optimizer"].state[ours]["exp_avg"]
                assert isinstance(moment, DTensor) and moment.placements == ours.placements
                assert_close(moment.to_local(), expected[theirs]["exp_avg"].chunk(3)[rank])
                assert_close(ours.to_local(), theirs.chunk(3)[rank])


@pytest.mark.parametrize("destination", ["lone tensors", "an earlier state dict"])
async def test_a_gathered_parameter_and_its_shard_are_both_filled(any_store, key, destination):
    saved = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 4))
    await ts.put_state_dict(saved.state_dict(), key, any_store)
    with as_rank(1, 2), torch.no_grad():
        model = sharded(2, seed=1)
        state = model.state_dict()
        model(torch.ones(1, 4))
        if destination == "lone tensors":
            for name, parameter in model.named_parameters():
                await ts.get(f"{key}/{name}", parameter.data, store_name=any_store)
        else:
            await ts.get_state_dict(key, state, store_name=any_store)
        assert_same(model(torch.ones(1, 4)), saved(torch.ones(1, 4)))
        model.reshard()
        for ours, theirs in zip(model.parameters(), saved.parameters(), strict=True):
            assert_same(ours.to_local().data, theirs.data.chunk(2)[1])


async def test_parameters_that_fsdp2_has_gathered_keep_their_update(any_store, key):
    saved = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 4))
    await ts.put_state_dict(saved.state_dict(), key, any_store)
    with as_rank(1, 2):
        model = sharded(2)
        model(torch.ones(1, 4))
        gathered = dict(model.named_parameters())
        assert not isinstance(gathered["0.weight"], DTensor)
        await ts.get_state_dict(key, gathered, store_name=any_store)
        assert_same(gathered["0.weight"].data, saved[0].weight.data)
        with pytest.raises(ts.InvalidValueError, match="FSDP2 has gathered"):
            rows, mapping = {"w": gathered["0.weight"][:2]}, {"w": ts.Slice("0.weight", 0, 0, 2)}
            await ts.get_state_dict(key, rows, "destination", any_store, mapping=mapping)
        model.reshard()
        for ours, theirs in zip(model.parameters(), saved.parameters(), strict=True):
            assert_same(ours.to_local().data, theirs.data.chunk(2)[1])
