"""One state, by a put and a get or by a save and a restore: equal to the original, or an error."""

import collections
import copy
from types import MappingProxyType

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close

import meshstore.sync as ts
from support.oracle import as_rank, make_mesh

pytestmark = [
    pytest.mark.default_settings,
    pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning"),
]


@pytest.fixture(params=["put", "memory", "files"])
def carry(request, any_store, key, tmp_path):
    """A function that takes one state into another."""

    def by_put(saved, into):
        ts.put_state_dict(saved, key, any_store)
        ts.get_state_dict(key, into, store_name=any_store)

    def by_save(saved, into):
        with ts.Checkpointer(tmp_path, store_name=any_store) as checkpoints:
            checkpoints.save(1, saved)
            checkpoints.wait()
            if request.param == "files":
                ts.delete_batch(ts.keys(store_name=any_store), store_name=any_store)
            checkpoints.restore(into)

    by_put.is_put, by_save.is_put = True, False
    return by_put if request.param == "put" else by_save


def step(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = parameter.detach().sin()
    optimizer.step()
    return optimizer


def two_groups(order, rates=(1e-1, 1e-4)):
    model = nn.Linear(2, 2)
    groups = [
        {"params": [p], "lr": rate} for p, rate in zip(model.parameters(), rates, strict=True)
    ]
    optimizer = optim.SGD(groups[::order])
    return {"model": model, "optimizer": optimizer, "schedule": LambdaLR(optimizer, lambda _: 0.5)}


def test_a_scheduler_never_gives_one_groups_rate_to_another(carry):
    into = two_groups(-1, (1, 1))
    before = copy.deepcopy(into["model"].state_dict())
    with pytest.raises(ts.InvalidValueError, match=r"\['bias'\] were saved in group 1"):
        carry(two_groups(1), into)
    assert_close(into["model"].state_dict(), before)
    carry(two_groups(1), into := two_groups(1, (1, 1)))
    into["optimizer"].step()
    into["schedule"].step()
    assert [group["lr"] for group in into["optimizer"].param_groups] == [0.5e-1, 0.5e-4]


def test_a_group_or_a_parameter_that_only_one_side_has_is_named(carry):
    def trainer(groups):
        model = nn.Linear(2, 2)
        optimizer = optim.SGD([{"params": [p]} for p in model.parameters()][:groups])
        return {"model": model, "optimizer": optimizer}

    with pytest.raises(ts.MismatchError, match=r"optimizer\.param_groups\.1\.params"):
        carry(trainer(2), trainer(1))
    with pytest.raises(ts.MismatchError, match=r"optimizer\.state\.bias"):
        carry(trainer(1), trainer(2))


def test_an_actor_and_a_critic_with_equal_names_keep_their_own_moments(carry):
    def trainer(order):
        models = {"actor": nn.Linear(2, 2), "critic": nn.Linear(2, 2)}
        parameters = [p for model in list(models.values())[::order] for p in model.parameters()]
        return models | {"optimizer": optim.Adam(parameters)}

    saved, into = trainer(1), trainer(-1)
    step(saved["optimizer"])
    carry(saved, into)
    for name in "actor", "critic":
        for ours, theirs in zip(into[name].parameters(), saved[name].parameters(), strict=True):
            assert_close(into["optimizer"].state[ours], saved["optimizer"].state[theirs])


@pytest.mark.parametrize(
    "odd", [2**63, -(2**70), "\0metadata", "\0codes", "__ranks__", (0, 1), 0.5]
)
def test_tensors_beside_any_key_are_filled_in_place(carry, odd):
    saved = {"outer": {odd: torch.ones(2), "inner": {"w": [torch.full((2,), 2.0)]}}}
    first, second = torch.zeros(2), torch.zeros(2)
    carry(saved, {"outer": {odd: first, "inner": {"w": [second]}}})
    assert (first.tolist(), second.tolist()) == ([1, 1], [2, 2])
    with pytest.raises(ts.InvalidValueError, match="shape"):
        carry(saved, {"outer": {odd: torch.zeros(3), "inner": {"w": [second.zero_()]}}})
    assert not second.any()


@pytest.mark.parametrize("make", [lambda n: [n], lambda n: {"n": n}, lambda n: np.full(2, n)])
def test_one_container_at_two_places_never_takes_the_last_value(carry, make):
    shared, weight = make(0), torch.zeros(1)
    into = {"a": shared, "b": shared, "w": weight}
    if carry.is_put and not isinstance(shared, dict):  # a get replaces those, so each has its own
        carry({"a": make(1), "b": make(2), "w": torch.ones(1)}, into)
        assert repr([into["a"], into["b"]]) == repr([make(1), make(2)])
        return
    with pytest.raises(ts.InvalidValueError, match="are one object"):
        carry({"a": make(1), "b": make(2), "w": torch.ones(1)}, into)
    assert repr(shared) == repr(make(0)) and weight == 0
    carry({"a": make(1), "b": make(1), "w": torch.ones(1)}, into)
    assert repr([shared, into["b"]]) == repr([make(1)] * 2)


@pytest.mark.parametrize("kind", ["dicts", "lists", "cycle", "marked cycle"])
def test_a_state_that_is_too_deep_is_refused_without_a_look_at_every_level(carry, kind):
    state = {"w": torch.ones(1)}
    for _ in range(5000):
        state = {"dicts": {"a": state}, "lists": [state, state]}.get(kind, state)
    if "cycle" in kind:
        state["self"] = [state, state] if kind == "cycle" else ts.PerRank(state)
    for saved, into in ({"a": state}, {"a": None}), ({"a": 1}, {"a": state}):
        with pytest.raises(ts.StoreError, match=r"nested at most 64 deep|inside another"):
            carry(saved, into)


def test_an_object_whose_state_dict_hands_out_its_own_containers_is_left_to_load_them(carry):
    class Seen:
        def __init__(self, counts):
            self.counts = counts

        def state_dict(self):
            return {"counts": self.counts}

        def load_state_dict(self, state):
            self.counts.clear()
            self.counts.update(state["counts"])

    carry({"seen": Seen({"a": 1})}, {"seen": (into := Seen({"b": 2}))})
    assert into.counts == {"a": 1}


def test_other_containers_and_random_generators_are_filled(carry):
    pair = collections.namedtuple("Pair", "weight count")
    generator, weight = torch.Generator().manual_seed(3), torch.zeros(2)
    saved = {"frozen": MappingProxyType({"w": torch.ones(1), "n": 2}), "random": generator}
    into = {"frozen": MappingProxyType({"w": torch.zeros(1), "n": 0}), "random": torch.Generator()}
    carry(saved | {"pair": pair(torch.ones(2), 5)}, into := into | {"pair": pair(weight, 0)})
    assert into["pair"].weight is weight and weight.all() and into["pair"].count == 5
    assert dict(into["frozen"]) == {"w": 1, "n": 2}
    assert torch.rand(1, generator=into["random"]) == torch.rand(1, generator=generator)


@pytest.mark.parametrize("wraps_source", [True, False])
def test_data_parallel_adds_nothing_to_names_wherever_it_is(carry, wraps_source):
    def model(is_wrapped):
        inner = nn.ModuleDict({"module": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})
        wrap = nn.DataParallel if is_wrapped else lambda module: module
        outer = wrap(nn.ModuleDict({"actor": wrap(inner)}))
        return {"model": outer, "optimizer": optim.Adam(outer.parameters())}, inner

    (saved, theirs), (into, ours) = model(wraps_source), model(not wraps_source)
    step(saved["optimizer"])
    carry(saved, into)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(into["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])


def test_a_state_dict_that_has_data_parallels_prefix_still_fills_its_wrapper(any_store, key):
    saved, into = (nn.DataParallel(nn.Linear(2, 2)) for _ in range(2))
    ts.put_state_dict(saved.state_dict(), key, any_store)
    ts.get_state_dict(key, into, store_name=any_store)
    assert_close(into.state_dict(), saved.state_dict())


class ByRow(optim.Optimizer):
    """Keeps one value for each row, as Adafactor and Muon's variants do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            rows = parameter.grad.square().sum(1)
            self.state[parameter].setdefault("rows", torch.zeros_like(rows)).add_(rows)


def test_accelerates_optimizer_gets_what_the_bare_one_does(any_store, key):
    Accelerator(cpu=True)  # its optimizer reads the process's settings
    whole = nn.Linear(4, 6, bias=False)
    saved = step(ByRow(whole.parameters()))
    ts.put_state_dict({"model": whole, "optimizer": saved}, key, any_store)
    for rank in range(2):
        with as_rank(rank, 2):
            model = fully_shard(nn.Linear(4, 6, bias=False), mesh=make_mesh((2,)))
            bare = ByRow(model.parameters())
            with pytest.raises(ts.InvalidValueError, match="an optimizer that has not stepped"):
                ts.get_state_dict(key, {"optimizer": bare.state_dict()}, "destination", any_store)
            optimizer = AcceleratedOptimizer(bare)
            ts.get_state_dict(key, {"model": model, "optimizer": optimizer}, store_name=any_store)
            rows = bare.state[model.weight]["rows"]
            assert isinstance(rows, DTensor)
            assert_close(rows.to_local(), saved.state[whole.weight]["rows"].chunk(2)[rank])
            step(optimizer)


def test_a_zero_optimizer_that_is_not_stored_stays_as_it_is(any_store, key):
    ts.put_state_dict({"model": (saved := nn.Linear(2, 2))}, key, any_store)
    with as_rank(1, 2):
        model = nn.Linear(2, 2)
        zero = step(ZeroRedundancyOptimizer(model.parameters(), optim.Adam))
        before = copy.deepcopy(zero.optim.state_dict())
        ts.get_state_dict(key, {"model": model, "optimizer": zero}, False, any_store)
    assert_close(model.weight, saved.weight)
    assert_close(zero.optim.state_dict()["state"], before["state"])


@pytest.mark.parametrize("stored_as", [tuple, list])
def test_tensors_are_filled_in_a_container_that_is_stored_as_another_type(
    any_store, key, stored_as
):
    ts.put_state_dict({"pair": stored_as([torch.ones(2), 5])}, key, any_store)
    weight = torch.zeros(2)
    into = {"pair": collections.namedtuple("Pair", "weight count")(weight, 0)}
    ts.get_state_dict(key, into, store_name=any_store)
    assert weight.tolist() == [1, 1] and into["pair"][1] == 5


def test_a_cast_that_overflows_is_refused_beside_an_odd_key_too(carry):
    narrow = torch.zeros(1, dtype=torch.float16)
    with pytest.raises(ts.InvalidValueError, match="cannot fill"):
        carry({"outer": {0.5: torch.tensor([1e6])}}, {"outer": {0.5: narrow}})
    assert narrow == 0


def test_zero_is_stored_with_the_rate_that_its_scheduler_set_after_the_last_step(any_store, key):
    with as_rank(0, 1):
        model = nn.Linear(2, 2)
        zero = ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=1.0)
        schedule = LambdaLR(zero, lambda epoch: 0.5**epoch)
        step(zero)
        schedule.step()
        ts.put_state_dict({"model": model, "optimizer": zero}, key, any_store)
    plain = optim.SGD(model.parameters(), lr=3.0)
    ts.get_state_dict(key, {"model": model, "optimizer": plain}, store_name=any_store)
    assert plain.param_groups[0]["lr"] == 0.5


def test_without_strict_a_parameter_that_is_not_stored_keeps_its_moments(any_store, key):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    theirs, ours = step(optim.Adam([saved.weight])), step(optim.Adam(model.parameters()))
    before = copy.deepcopy(ours.state[model.bias])
    ts.put_state_dict({"model": saved, "optimizer": theirs}, key, any_store)
    ts.get_state_dict(key, {"model": model, "optimizer": ours}, False, any_store)
    assert_close(ours.state[model.weight], theirs.state[saved.weight])
    assert_close(ours.state[model.bias], before)


def test_groups_with_different_rates_do_not_become_one(carry):
    saved, model = two_groups(1), nn.Linear(2, 2)
    del saved["schedule"]
    for group in saved["optimizer"].param_groups:
        del group["initial_lr"]
    with pytest.raises(ts.InvalidValueError, match="saved with different settings"):
        carry(saved, {"model": model, "optimizer": optim.SGD(model.parameters())})


def test_a_scheduler_is_loaded_without_a_write_to_its_optimizers_rates(carry):
    def scheduled(rate):
        optimizer = optim.SGD(nn.Linear(2, 2).parameters(), torch.tensor(rate))
        schedule = LambdaLR(optimizer, lambda _: 1)
        schedule.rate = optimizer.param_groups[0]["lr"]  # as `_last_lr` is in some releases
        return schedule

    carry({"schedule": scheduled(0.5)}, {"schedule": (into := scheduled(2.0))})
    assert into.rate == into.base_lrs[0] == 0.5
    assert into.optimizer.param_groups[0]["lr"] == 2  # as after `load_state_dict`


def test_two_parameters_never_get_the_same_stored_moments(any_store, key):
    def state(*names):  # each module's one parameter is called "weight"
        modules = {name: nn.Linear(2, 2, bias=False) for name in names}
        weights = [module.weight for module in modules.values()]
        return modules | {"optimizer": optim.Adam(weights)}

    saved, into = state("actor"), state("actor", "critic")
    step(saved["optimizer"])
    ts.put_state_dict(saved, key, any_store)
    with pytest.raises(ts.InvalidValueError, match="cannot be paired"):
        ts.get_state_dict(key, into, False, any_store)


def test_names_that_differ_only_by_a_wrappers_word_both_survive(carry):
    def model():
        inner = nn.ModuleDict({"linear": nn.Linear(2, 2)})
        return nn.ModuleDict({"_checkpoint_wrapped_module": inner, "linear": nn.Linear(2, 2)})

    saved, into = model(), model()
    carry({"model": saved}, {"model": into})
    assert_close(into.state_dict(), saved.state_dict())


class WithMasterWeights(optim.SGD):
    """Keeps its state in float32, which torch's own load would round to the parameters' dtype."""

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            if number in state_dict["state"]:
                self.state[parameter] = copy.deepcopy(state_dict["state"][number])


def test_an_optimizers_own_load_finds_its_parameters_by_torchs_numbers(carry):
    def trainer(order):
        model = nn.Linear(2, 2).bfloat16()
        return {"model": model, "optimizer": WithMasterWeights(list(model.parameters())[::order])}

    saved, into = trainer(1), trainer(-1)
    for parameter in saved["model"].parameters():
        saved["optimizer"].state[parameter]["master"] = torch.full(parameter.shape, 1.001)
    carry(saved, into)
    for parameter in into["model"].parameters():
        master = into["optimizer"].state[parameter]["master"]
        assert_close(master, torch.full(parameter.shape, 1.001), rtol=0, atol=0)


def test_without_strict_an_object_that_is_not_stored_is_not_loaded(any_store, key):
    model = nn.Linear(2, 2).bfloat16()
    optimizer = optim.SGD(model.parameters())
    optimizer.state[model.bias]["master"] = master = torch.full((2,), 1.001)
    ts.put_state_dict({"model": model}, key, any_store)
    ts.get_state_dict(key, {"model": model, "optimizer": optimizer}, False, any_store)
    assert optimizer.state[model.bias]["master"] is master


def test_a_layer_that_is_mapped_from_another_never_keeps_the_moments_of_its_name(any_store, key):
    def trainer(layers):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(layers)))
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    saved = trainer(3)
    step(saved["optimizer"])
    ts.put_state_dict(saved, key, any_store)
    pruned = {"model.1.weight": "model.2.weight"}
    with pytest.raises(ts.InvalidValueError, match=r"'1\.weight' from '2\.weight'"):
        ts.get_state_dict(key, trainer(2), "destination", any_store, mapping=pruned)
    into = trainer(3)
    renamed = {"policy": into["model"], "optimizer": into["optimizer"]}
    ts.get_state_dict(
        key, renamed, store_name=any_store, mapping=lambda name: name.replace("policy", "model")
    )
    assert_close(into["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])
