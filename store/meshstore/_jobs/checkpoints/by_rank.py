"""Stores what differs between ranks once for each, and shows each rank its own.

An entry that differs becomes a small dict at its own path. If 4 ranks have the same weight `w`, and
an expert `e` that pairs of them share:

    {"w": w, "e": {"__ranks__": 4, "rank0-1": e0, "rank2-3": e1}}

Containers whose keys differ are merged, since that is how pipeline stages add up to one model. But
a data loader must get back its own keys and no others, so the step's facts list each rank's.

At a restore, `View` undoes both, and gives the get a step that looks as if this rank alone had
saved it. That is right only for the ranks that saved it, so on others it raises, unless the entry
is marked `PerRank`.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import nn

from meshstore._jobs.ranks import Ranks, parse_rank_list, rank_list
from meshstore._jobs.replicas import Replicas
from meshstore._state.destination import Destination
from meshstore._state.entries import Entries
from meshstore._state.objects import ModuleNames
from meshstore._state.optimizers import group_key, names_without_state
from meshstore._tensors.dtensor.tensors import describes_chunks, is_dtensor
from meshstore._tensors.values.naming import listed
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
    for path, kind, value in nodes if own else ():
        if kind is None and _is_sharded(value):
            own.discard(owner(path, own))
    replicas = Replicas(ranks, what, Flat(nodes, entries.flat.from_first_rank), own)

    stored: list[Node] = []
    for path, kind, value in replicas.nodes_to_put():
        root = owner(path, replicas.differing) if replicas.differing else None
        if root == path:
            stored += Node(path, Kind.DICT, None), Node((*path, RANKS), Kind.OBJECT, ranks.size)
        if root is not None:
            path = (*root, f"rank{rank_list(replicas.ranks_like_this(root))}", *path[len(root) :])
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
    for path, value in entries.outline.objects.items():
        if isinstance(value, nn.Module) and path in replicas.keys:
            own["named"].append(path)
            own["stages"].append((path, _stage_digest(value)))
    for path, state in entries.named_optimizers.items():
        own["named"] += (*path, "state"), (*path, "param_groups")
        elsewhere = {name for _, names in replicas.keys.get((*path, "state"), ()) for name in names}
        for name in names_without_state(entries.outline.objects[path], state):
            if name in elsewhere:
                own["stateless"].append((*path, "state", name))
    by_rank = ranks.variants(own)
    for name in "stages", "stateless":
        facts[name] = [[rank_list(holders), items] for holders, items in by_rank[name] if items]
    named = {path for _, paths in by_rank["named"] for path in paths}
    for path, variants in replicas.keys.items():
        if path not in named and owner(path, replicas.differing) is None:
            facts["keys"].append([path, [[rank_list(held), keys] for held, keys in variants]])
    return facts


def _goes_by_name(value: object) -> bool:
    return isinstance(value, nn.Module | torch.optim.Optimizer)


def _is_sharded(tensor: torch.Tensor) -> bool:
    return is_dtensor(tensor) or describes_chunks(tensor)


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
            path = (*groups, keys[int(path[len(groups)])], *path[len(groups) + 1 :])
        changed.append(Node(path, kind, value))
    return changed


class View:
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
        self._ranks, self._what, self.step, self._facts = ranks, what, step, facts
        self._destination = destination
        self._savers: dict[Path, set[int]] = {}  # of each entry that is kept by rank
        self.left_to_others: list[Path] = []
        self.stored_paths = self._own_entries()
        with ranks.reporting():
            state = destination.state
            own: dict[str, Any] = {
                "marked": list(state.marked),
                "named": self._named_paths(),
                "recut": self._is_recut(),
            }
        self._all: dict[str, list[tuple[list[int], Any]]] = ranks.variants(own)
        size = facts.get("ranks") or max((max(s) + 1 for s in self._savers.values()), default=0)
        self._saved_size: int = size
        is_recut = any(answer for _, answer in self._all["recut"])
        self._has_same_ranks = size == ranks.size and not is_recut
        with ranks.together():
            if self._has_same_ranks:
                self._hide(map(tuple, self._own_facts("stateless")))
            self._keep_own_keys(set(own["named"]))
            self.warnings = self._check_ranks()
            self.lacking = self._hide_what_is_lacking()
        self.contents = step.with_entries(
            {p: step.entries[s] for p, s in self.stored_paths.items()}
        )

    def _own_entries(self) -> dict[Path, Path]:
        """Put this rank's value in place of each entry that is kept by rank."""
        step = self.step
        by_rank = {path[:-1] for path in step.entries if path[-1:] == (RANKS,)}
        own_path: dict[Path, Path] = {(): ()}
        for path in step.below(())[1:]:
            parent = own_path.get(path[:-1])
            if parent is None or (path[:-1] in by_rank and path[-1] == RANKS):
                continue
            if path[:-1] not in by_rank:
                own_path[path] = (*parent, path[-1])
                continue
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
            if not _goes_by_name(loader.target):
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
        named_by_any = {path for _, paths in self._all["named"] for path in paths}
        if not self._facts:  # with no record of keys, an object gets those that no other has
            loaders = self._destination.loaders
            others = {
                path for path in named_by_any - named if owner(path[:-1], loaders) is not None
            }
            others = {path for path in others if owner(path, self._savers) is None}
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
                self._savers[path].update(parse_rank_list(holders))
                if self._ranks.rank in parse_rank_list(holders):
                    own_keys = names
            if own_keys is None:
                self._hide([path])
            else:
                self._hide((*path, name) for name in all_keys - set(own_keys))
                self._reorder(path, own_keys)

    def _are_parts_of_a_whole(self, container: Path, uncommon: set[Path]) -> bool:
        """Whether entries that only some ranks had may go to whichever rank asks for them by name.

        That holds for tensors that the state itself lists, and inside an object for a stage's
        parameters, which are known by their names. It does not for a data loader's open files.
        """
        if owner(container, self._destination.loaders) is not None:
            return any(_PARAMETER.search(str(path[-1])) for path in uncommon)
        for path in uncommon:
            inside = self.step.below(self.stored_paths[path]) if path in self.stored_paths else []
            if not any(self.step.entries[inner].info.is_tensor for inner in inside):
                return False
        return bool(uncommon)

    def _hide(self, paths: Iterable[Path]) -> list[Path]:
        """Remove entries with all that is in them, and return their paths in the step."""
        roots = set(paths)
        hidden = (
            [path for path in self.stored_paths if owner(path, roots) is not None] if roots else []
        )
        return [self.stored_paths.pop(path) for path in hidden]

    def _reorder(self, container: Path, keys: list[Any]) -> None:
        """Give a container's entries the order that they had on this rank."""
        depth, positions = len(container), {name: index for index, name in enumerate(keys)}
        positions[METADATA] = len(keys)
        inside = [p for p in self.stored_paths if len(p) > depth and p[:depth] == container]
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
        size = self._saved_size
        unmarked = [path for path in wanted if owner(path, marks) is None]
        if unmarked and not self._has_same_ranks:
            objects = self._destination.loaders
            names = {entry_name(owner(path, objects) or path): None for path in unmarked}
            now = (
                "divide the model in another way"
                if size == self._ranks.size
                else f"are {self._ranks.size}"
            )
            advice = (
                f"Or wrap {listed(list(names), 8)} in ts.PerRank: each rank then gets what the "
                "rank of its number saved, and a new rank keeps the value that it has."
            )
            if any(path[-3::2] == ("param_groups", "params") for path in unmarked):
                advice = (
                    "To divide pipeline stages anew, save from there with the model and the "
                    "optimizer themselves in the state, and not their state dicts."
                )
            raise InvalidValueError(
                f"{self._what}: {listed(list(map(entry_name, unmarked)), 8)} differed between the "
                f"{size} ranks that saved it, and the ranks now {now}. Resume on the ranks that "
                f"saved it. {advice}"
            )
        cases: dict[str, dict[str, None]] = {}
        for path, savers in wanted.items():
            if (mark := owner(path, marks)) is not None and savers != marks[mark]:
                case = _describe_unmatched(marks[mark] - savers, savers - marks[mark])
                cases.setdefault(case, {})[entry_name(mark)] = None
        return [
            UserWarning(
                f"{self._what} was saved by other ranks. For the PerRank entries {list(names)}, "
                f"{case}. If they must carry over, as a position in the data does, save one value "
                "for the whole job, and derive each rank's from it."
            )
            for case, names in cases.items()
        ]

    def _hide_what_is_lacking(self) -> set[Path]:
        """Leave a marked value alone if part of it is missing, unless it is of a model."""
        state, loaders = self._destination.state, self._destination.loaders
        absent = (path for path, savers in self._savers.items() if self._ranks.rank not in savers)
        lacking = {mark for path in absent if (mark := owner(path, state.marked)) is not None}
        for mark in lacking:
            nodes = [node for node in state.nodes if node.path[: len(mark)] == mark]
            inner = [loaders[node.path] for node in nodes if node.path in loaders]
            values = [*(node.value for node in nodes), *walk([loader.state for loader in inner])]
            is_sharded = any(isinstance(v, torch.Tensor) and _is_sharded(v) for v in values)
            if not is_sharded and not any(_goes_by_name(loader.target) for loader in inner):
                self._hide([mark])
        return lacking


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
