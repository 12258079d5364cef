"""Stores what differs between ranks once for each, and shows each rank its own.

An entry that differs becomes a small dict at its own path. If 4 ranks have the same weight `w`, and
an expert `e` that pairs of them share:

    {"w": w, "e": {"__ranks__": 4, "rank0-1": e0, "rank2-3": e1}}

Containers whose keys differ are merged, since that is how pipeline stages add up to one model. But
a data loader must get back its own keys and no others, so the step's facts list each rank's.

At a restore, `RankStep` undoes both, and gives the get a step that looks as if this rank alone
had saved it. That is right only for the ranks that saved it, so on others it raises, unless the
entry is marked `PerRank`.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import nn

from meshstore._jobs.ranks import Ranks
from meshstore._jobs.replicas import Replicas
from meshstore._state.destination import Destination
from meshstore._state.entries import Entries
from meshstore._state.objects import ModuleNames
from meshstore._state.optimizers import group_key, lists_members, names_without_state
from meshstore._tensors.dtensor.tensors import describes_chunks, is_dtensor
from meshstore._tensors.values.naming import listed, parse_rank_list, rank_list
from meshstore._tensors.values.tree import RANKS, Flat, Node, flatten_at, owner, walk
from meshstore_core.errors import InvalidValueError
from meshstore_core.planner.contents import Contents
from meshstore_core.schema import CODES, METADATA, Kind, Path, entry_name

Facts = dict[str, Any]

_PARAMETER = re.compile(r"\.(weight|bias)\b")


def stored_nodes(ranks: Ranks, what: str, entries: Entries) -> tuple[list[Node], Facts]:
    """Return this rank's part of a step, and the facts that a restore needs. All ranks call it."""
    nodes = entries.flat.nodes
    members = {}
    for path, state in entries.named_optimizers.items():
        members[path] = [group["params"] for group in state["param_groups"]]
    for path, variants in ranks.variants(members).items():
        if len(variants) > 1:
            nodes = _with_groups_by_key(nodes, (*path, "param_groups"))
    # A mark spares the hashing. Shards must stay at one path to add up, so those are compared.
    own = set(entries.outline.marked)
    for path, _, value in nodes:
        if own and _is_sharded(value):
            own.discard(owner(path, own))
    replicas = Replicas(ranks, what, Flat(nodes, entries.flat.from_first_rank), own)

    stored: list[Node] = []
    for path, kind, value in replicas.nodes_to_put():
        root = owner(path, replicas.differing) if replicas.differing else None
        if root == path:
            stored += Node(path, Kind.DICT, None), Node((*path, RANKS), Kind.OBJECT, ranks.size)
        if root is not None:
            holders = rank_list(replicas.ranks_like_this(root))
            path = (*root, f"rank{holders}", *path[len(root) :])
        stored.append(Node(path, kind, value))
    return stored, _facts(ranks, entries, replicas)


def _facts(ranks: Ranks, entries: Entries, replicas: Replicas) -> Facts:
    """Note what merging the ranks' containers loses: each rank's keys.

    Modules and optimizers go by name, so less will do for those: a digest of each stage's layers,
    and the parameters that have state on other ranks and none on this one.
    """
    facts: Facts = {"ranks": ranks.size, "keys": [], "stages": [], "stateless": []}
    if not replicas.keys:
        return facts
    own: dict[str, list[Any]] = {"named": [], "stages": [], "stateless": []}
    for path, module in entries.outline.modules().items():
        if path in replicas.keys:
            own["named"].append(path)
            own["stages"].append((path, _stage_digest(module)))
    for path, state in entries.named_optimizers.items():
        own["named"] += (*path, "state"), (*path, "param_groups")
        elsewhere = _union(replicas.keys.get((*path, "state"), []))
        for name in names_without_state(entries.outline.objects[path], state):
            if name in elsewhere:
                own["stateless"].append((*path, "state", name))
    by_rank = ranks.variants(own)
    for name in "stages", "stateless":
        facts[name] = [[rank_list(holders), items] for holders, items in by_rank[name] if items]
    named = _union(by_rank["named"])
    for path, variants in replicas.keys.items():
        if path not in named and owner(path, replicas.differing) is None:
            keys_by_rank = [[rank_list(holders), keys] for holders, keys in variants]
            facts["keys"].append([path, keys_by_rank])
    return facts


def _union(variants: Iterable[tuple[Any, list[Any]]]) -> set[Any]:
    """Return all that any rank has, given each distinct list with the ranks that have it."""
    return set().union(*(items for _, items in variants))


def _is_sharded(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (is_dtensor(value) or describes_chunks(value))


def _stage_digest(value: object) -> str | None:
    """Return a digest of the layers that a module has, or None for any other object."""
    if not isinstance(value, nn.Module):
        return None
    plain = ModuleNames(value).plain
    names = sorted(plain(name) for name, _ in value.named_parameters())
    return xxhash.xxh3_64_hexdigest(ascii(names).encode())


def _with_groups_by_key(nodes: list[Node], groups: Path) -> list[Node]:
    """Turn one optimizer's list of groups into a dict, so that the stages' groups can be merged."""
    keys: list[str] = []
    changed = []
    for path, kind, value in nodes:
        if path == groups:
            keys = [group_key(index, group["params"]) for index, group in enumerate(value)]
            kind = Kind.DICT
        elif path[: len(groups)] == groups:
            index, *inner = path[len(groups) :]
            path = (*groups, keys[int(index)], *inner)
        changed.append(Node(path, kind, value))
    return changed


class RankStep:
    """A step as one rank is to see it. All ranks construct it together.

    Attributes:
        step: All that the step holds.
        contents: The entries for the get, at the paths that they have in this rank's state.
        stored_paths: For each of those, its path in the step.
        left_to_others: The step's entries that belong to other pipeline stages.
        lacking: The marked entries of which the step has nothing, or not all, for this rank.
        warnings: Which ranks got nothing for marked entries, and whose values went unused.
    """

    def __init__(
        self, ranks: Ranks, what: str, step: Contents, facts: Facts, destination: Destination
    ) -> None:
        self.step = step
        self._ranks = ranks
        self._what = what
        self._facts = facts
        self._destination = destination
        self._savers: dict[Path, set[int]] = {}  # of each entry that is kept by rank
        self.left_to_others: list[Path] = []
        self.stored_paths = self._own_entries()
        with ranks.reporting():
            own: dict[str, Any] = {
                "marked": list(destination.state.marked),
                "named": self._named_paths(),
                "recut": self._is_recut(),
            }
        self._all: dict[str, list[tuple[list[int], Any]]] = ranks.variants(own)
        highest_saver = max(map(max, self._savers.values()), default=-1)
        self._saved_size: int = facts.get("ranks") or highest_saver + 1
        is_recut = any(answer for _, answer in self._all["recut"])
        self._has_same_ranks = self._saved_size == ranks.size and not is_recut
        with ranks.together():
            if self._has_same_ranks:
                self._hide(map(tuple, self._own_facts("stateless")))
            self._keep_own_keys(set(own["named"]))
            self.warnings = self._check_ranks()
            self.lacking = self._hide_what_is_lacking()
        entries = {path: step.entries[stored] for path, stored in self.stored_paths.items()}
        self.contents = step.with_entries(entries)

    def _own_entries(self) -> dict[Path, Path]:
        """Put this rank's value in place of each entry that is kept by rank."""
        step = self.step
        by_rank = {path[:-1] for path in step.entries if path[-1:] == (RANKS,)}
        own_path: dict[Path, Path] = {(): ()}
        for path in step.below(())[1:]:
            parent = own_path.get(path[:-1])
            if parent is None:  # it is inside another rank's value
                continue
            if path[:-1] not in by_rank:
                own_path[path] = (*parent, path[-1])
            elif path[-1] != RANKS:
                savers = parse_rank_list(str(path[-1]).removeprefix("rank"))
                self._savers.setdefault(parent, set()).update(savers)
                if self._ranks.rank in savers:
                    own_path[path] = parent
        # A rank's value takes the place of its dict, and so keeps the order of the step.
        stored_paths = {own: stored for stored, own in own_path.items()}
        for path in self._savers:
            if stored_paths[path] in by_rank:
                del stored_paths[path]
        return stored_paths | _codes_of(step, stored_paths)

    def _named_paths(self) -> list[Path]:
        """Return the paths that this rank's containers, and objects of unknown kinds, have now."""
        if self._facts and not self._facts["keys"]:
            return []
        nodes = list(self._destination.state.nodes)
        for path, loader in self._destination.loaders.items():
            if not loader.is_matched_by_name:
                nodes += flatten_at(self._what, path, loader.state, is_step=True)
        return [node.path for node in nodes]

    def _is_recut(self) -> bool:
        """Whether this rank is another pipeline stage than the rank of its number was."""
        objects = self._destination.state.objects
        for path, digest in self._own_facts("stages"):
            if tuple(path) in objects and _stage_digest(objects[tuple(path)]) != digest:
                return True
        return False

    def _own_facts(self, name: str) -> list[Any]:
        """Return what the rank of this number noted under a name."""
        for holders, items in self._facts.get(name, ()):
            if self._ranks.rank in parse_rank_list(holders):
                return list(items)
        return []

    def _keep_own_keys(self, named: set[Path]) -> None:
        """Take other ranks' keys out of the containers that were merged."""
        named_by_any = _union(self._all["named"])
        if not self._facts:  # with no record of keys, an object gets those that no other has
            others = []
            for path in named_by_any - named:
                is_in_object = owner(path[:-1], self._destination.loaders) is not None
                if is_in_object and owner(path, self._savers) is None:
                    others.append(path)
            self.left_to_others = self._hide(others)
        for path, variants in self._facts.get("keys", ()):
            path = tuple(path)
            if path not in self.stored_paths or path[:1] not in named:
                continue
            key_sets = [set(names) for _, names in variants]
            all_keys = set.union(*key_sets)
            uncommon = {(*path, name) for name in all_keys - set.intersection(*key_sets)}
            if uncommon <= named_by_any and self._are_parts_of_a_whole(path, uncommon):
                self.left_to_others += self._hide(uncommon - named)
                continue
            self._savers[path] = set()
            own_keys = None
            for holders, names in variants:
                savers = parse_rank_list(holders)
                self._savers[path].update(savers)
                if self._ranks.rank in savers:
                    own_keys = names
            if own_keys is None:
                self._hide([path])
            else:
                self._hide((*path, name) for name in all_keys - set(own_keys))
                self._reorder(path, own_keys)

    def _are_parts_of_a_whole(self, container: Path, uncommon: set[Path]) -> bool:
        """Whether entries that only some ranks had may go to whichever rank asks for them by name.

        That holds for tensors that the state itself lists, and inside an object for a stage's
        parameters, which are known by their names. It does not for a data loader's open files,
        nor for the items of a list, whose positions mean something else on each rank.
        """
        kind = self.step.entries[self.stored_paths[container]].info.kind
        if kind in (Kind.LIST, Kind.TUPLE) and self._has_same_ranks:
            return False
        if owner(container, self._destination.loaders) is not None:
            return any(_PARAMETER.search(str(path[-1])) for path in uncommon)
        for path in uncommon:
            if path not in self.stored_paths:
                return False
            inside = self.step.below(self.stored_paths[path])
            if not any(self.step.entries[inner].info.is_tensor for inner in inside):
                return False
        return bool(uncommon)

    def _hide(self, paths: Iterable[Path]) -> list[Path]:
        """Remove entries with all that is in them, and return their paths in the step."""
        roots = set(paths)
        if not roots:
            return []
        hidden = [path for path in self.stored_paths if owner(path, roots) is not None]
        return [self.stored_paths.pop(path) for path in hidden]

    def _reorder(self, container: Path, keys: list[Any]) -> None:
        """Give a container's entries the order that they had on this rank."""
        positions = {name: index for index, name in enumerate([*keys, METADATA])}
        depth = len(container)
        inside = [path for path in self.stored_paths if path[:-1][:depth] == container]
        for path in sorted(inside, key=lambda path: positions[path[depth]]):
            self.stored_paths[path] = self.stored_paths.pop(path)

    def _check_ranks(self) -> list[Warning]:
        """Raise for unmarked entries that other ranks saved. Return warnings for marked ones."""
        marks: dict[Path, set[int]] = {}
        for holders, paths in self._all["marked"]:
            for path in paths:
                marks.setdefault(path, set()).update(holders)
        tops = {node.path for node in self._destination.state.nodes if len(node.path) == 1}
        wanted = {path: savers for path, savers in self._savers.items() if path[:1] in tops}
        unmarked = [path for path in wanted if owner(path, marks) is None]
        if unmarked and not self._has_same_ranks:
            raise self._other_ranks_error(unmarked)
        cases: dict[str, dict[str, None]] = {}  # the names to which each description applies
        for path, savers in wanted.items():
            mark = owner(path, marks)
            if mark is not None and savers != marks[mark]:
                case = _describe_unmatched(marks[mark] - savers, savers - marks[mark])
                cases.setdefault(case, {})[entry_name(mark)] = None
        warnings: list[Warning] = []
        for case, names in cases.items():
            message = (
                f"{self._what} was saved by other ranks. For the PerRank entries {list(names)}, "
                f"{case}. If they must carry over, as a position in the data does, save one value "
                "for the whole job, and derive each rank's from it."
            )
            warnings.append(UserWarning(message))
        return warnings

    def _other_ranks_error(self, unmarked: list[Path]) -> InvalidValueError:
        if self._saved_size == self._ranks.size:
            change = "divide the model in another way"
        else:
            change = f"are {self._ranks.size}"
        if any(map(lists_members, unmarked)):
            advice = (
                "To divide pipeline stages anew, save from there with the model and the optimizer "
                "themselves in the state, and not their state dicts."
            )
        else:
            to_mark = [owner(path, self._destination.loaders) or path for path in unmarked]
            names = list(dict.fromkeys(map(entry_name, to_mark)))
            advice = (
                f"Or wrap {listed(names, 8)} in ts.PerRank: each rank then gets what the rank of "
                "its number saved, and a new rank keeps the value that it has."
            )
        return InvalidValueError(
            f"{self._what}: {listed(list(map(entry_name, unmarked)), 8)} differed between the "
            f"{self._saved_size} ranks that saved it, and the ranks now {change}. Resume on the "
            f"ranks that saved it. {advice}"
        )

    def _hide_what_is_lacking(self) -> set[Path]:
        """Leave a marked value alone if part of it is missing, unless it is of a model."""
        lacking = set()
        for path, savers in self._savers.items():
            mark = owner(path, self._destination.state.marked)
            if mark is not None and self._ranks.rank not in savers:
                lacking.add(mark)
        self._hide(mark for mark in lacking if not self._is_of_a_model(mark))
        return lacking

    def _is_of_a_model(self, mark: Path) -> bool:
        """Whether a marked value has a module, an optimizer or a sharded tensor in it."""
        for path, _, value in self._destination.state.nodes:
            if path[: len(mark)] != mark:
                continue
            loader = self._destination.loaders.get(path)
            if loader is None:
                if _is_sharded(value):
                    return True
            elif loader.is_matched_by_name or any(map(_is_sharded, walk(loader.state))):
                return True
        return False


def _codes_of(step: Contents, stored_paths: dict[Path, Path]) -> dict[Path, Path]:
    """Rename the hidden codes of quantized tensors, which are keyed by their tensors' paths."""
    if (CODES,) not in step.entries:
        return {}
    renamed = {repr(stored): repr(own) for own, stored in stored_paths.items()}
    codes: dict[Path, Path] = {(CODES,): (CODES,)}
    for path in step.entries:
        if len(path) > 1 and path[0] == CODES and path[1] in renamed:
            codes[CODES, renamed[path[1]], *path[2:]] = path
    return codes


def _describe_unmatched(new: set[int], gone: set[int]) -> str:
    facts = []
    if new:
        facts.append(f"ranks [{rank_list(sorted(new))}] got nothing and keep their current values")
    if gone:
        facts.append(f"what ranks [{rank_list(sorted(gone))}] saved went unused")
    return ", and ".join(facts)
