"""Turns a state, with the objects in it, into the flat entries that a put stores.

What is stored for an object depends neither on the mesh nor on its wrappers:

    {"model": DDP(net), "optimizer": adam}      ("model", "0.weight")
                                                ("optimizer", "state", "0.weight", "exp_avg")
                                                ("optimizer", "param_groups", 0, "params")

`outline` is the first half of that, which a destination shares: it finds the objects.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

from meshstore._tensors.values.tree import Flat, Node, flatten, flatten_at, walk
from meshstore_core.errors import InvalidTypeError
from meshstore_core.schema import Kind, Path, label

from . import huggingface
from .objects import (
    ModuleNames,
    PerRank,
    hides_objects,
    is_object,
    plain_state,
    stateful_of,
    unwrapped,
)
from .optimizers import ParameterNames, lists_members, named_state


class Outline(NamedTuple):
    """A state's containers, tensors and plain values, in which each object is one node."""

    nodes: list[Node]
    objects: dict[Path, Any]  # each has `state_dict` and `load_state_dict`
    marked: dict[Path, PerRank[Any]]  # their values stand in `nodes` in their place

    def modules(self) -> dict[Path, nn.Module]:
        return {path: value for path, value in self.objects.items() if isinstance(value, nn.Module)}

    def parameter_names(self) -> ParameterNames:
        tensors = {path: value for path, kind, value in self.nodes if kind is None}
        return ParameterNames(self.modules(), tensors)


class Entries(NamedTuple):
    """A state in which each object has been replaced by the nodes of its state dict."""

    flat: Flat
    outline: Outline
    named_optimizers: dict[Path, dict[str, Any]]  # the states of those that go by name


def outline(
    key: str, state: object, *, is_state_dict: bool = True, is_step: bool = False
) -> Outline:
    """Find the objects in a state. Raise for one that lies where it could not be filled."""
    result = Outline([], {}, {})

    def add(nodes: list[Node], is_marked: bool) -> None:
        for node in nodes:
            path, kind, value = node
            if kind is Kind.OBJECT and isinstance(value, PerRank):
                if is_marked:
                    raise InvalidTypeError(f"{label(key, path)} is a PerRank inside another")
                result.marked[path] = value
                add(flatten_at(key, path, value.value, is_object, is_step), is_marked=True)
                continue
            result.nodes.append(node)
            if kind is not Kind.OBJECT:
                continue
            stateful = stateful_of(value)
            if stateful is not None:
                result.objects[path] = stateful
            elif hides_objects(value):
                raise InvalidTypeError(
                    f"{label(key, path)} is a {type(value).__name__} that contains a parameter or "
                    "a stateful object, such as a module, which could not be filled there. Put "
                    "that in the state directly, or in a list, a tuple, or a dict whose keys are "
                    "str or int."
                )

    if stateful_of(state) is not None:
        nodes = [Node((), Kind.OBJECT, state)]
    else:
        nodes = flatten(key, state, is_state_dict=is_state_dict, opens=is_object, is_step=is_step)
    add(nodes, is_marked=False)
    return result


def entries_of(key: str, state: object, *, is_step: bool = False) -> Entries:
    """Flatten a state and the state dicts of its objects. No tensor is copied."""
    outer = outline(key, state, is_step=is_step)
    if not outer.objects:
        return Entries(Flat(outer.nodes), outer, {})
    states = {}
    broadcast: set[Path] = set()
    for path, module in outer.modules().items():
        states[path], buffers = model_entries(module)
        broadcast.update((*path, name) for name in buffers)
    # The modules came first, as FSDP2 shows its sharded parameters once asked for its state dict.
    names = outer.parameter_names()
    named_optimizers = {}
    for path, target in outer.objects.items():
        by_name = named_state(target, names) if isinstance(target, torch.optim.Optimizer) else None
        if by_name is not None:
            states[path] = named_optimizers[path] = by_name
        elif path not in states:
            states[path] = target.state_dict()
            if any(isinstance(value, PerRank) for value in walk(states[path])):
                raise InvalidTypeError(
                    f"{label(key, path)} has a PerRank inside its state_dict(), where it has no "
                    "effect. Put the PerRank around the object."
                )
    nodes = []
    for node in outer.nodes:
        if node.path in states:
            nodes += flatten_at(key, node.path, states[node.path], is_step=is_step)
        else:
            nodes.append(node)
    return Entries(Flat(nodes, frozenset(broadcast)), outer, named_optimizers)


def flat_entries(key: str, state: object) -> Flat:
    """`entries_of` for a put, whose ranks cannot tell each other about their optimizers' groups.

    Pipeline stages have other members in the same group, so only the settings are compared. A get
    finds the other stages' parameters by their state.
    """
    nodes, from_first_rank = entries_of(key, state).flat
    members = set()
    for path, kind, value in nodes:
        if kind is not Kind.OBJECT or not lists_members(path):
            continue
        if isinstance(value, list) and all(isinstance(name, str) for name in value):
            members |= {path, (*path[:-1], "param_names")}
    return Flat(nodes, from_first_rank | members)


def model_entries(module: nn.Module, peft: str | None = None) -> tuple[Any, set[str]]:
    """Return the state dict to store for a module, and the names in it that DDP broadcasts."""
    names = ModuleNames(module)
    state = plain_state(module, names)
    if peft is None:
        facts = huggingface.describe(unwrapped(module))
    else:
        state, facts = huggingface.peft_form(unwrapped(module), state, peft)
    if facts is not None and hasattr(state, "_metadata"):
        state._metadata[""] = {**state._metadata.get("", {}), "meshstore": facts}
    return state, names.broadcast_buffers()
