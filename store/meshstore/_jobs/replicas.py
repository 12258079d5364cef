"""Finds out which entries the ranks of a group hold alike, and which only share a name.

The store keeps one copy of an entry that several ranks put. That is right for DDP's weights, and
would lose all experts but one. So before a publish or a save, each rank fingerprints its entries,
from every byte, and the ranks compare them. A `Publisher` refuses what differs, and a
`Checkpointer` keeps it for each rank. What is alike is put only by the first rank that has it.

A DTensor's placements are believed within its mesh, so its bytes are not hashed, unless more ranks
hold its name than its mesh has. Then two meshes share the name, and are compared shard by shard.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from meshstore._tensors.client import bridge
from meshstore._tensors.dtensor import wrappers
from meshstore._tensors.dtensor.meshes import mesh_ranks
from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.dtensor.tensors import PLAIN_TYPES, Local, Unwrapper, unwrap
from meshstore._tensors.put.replicas import hash_tensors, is_from_first_rank, value_digest
from meshstore._tensors.values.naming import rank_list
from meshstore._tensors.values.tree import Flat, Node, owner
from meshstore_core.errors import InvalidValueError
from meshstore_core.regions import Layout
from meshstore_core.schema import METADATA, Kind, Path, label

from .ranks import Ranks


class _Print(NamedTuple):
    """What ranks compare of one entry."""

    kind: str  # "value", "first", "dtensor", "chunks", "own", or the kind of a container
    digest: object = None
    mesh_size: int = 0


_CONTAINERS = {Kind.DICT: "dict", Kind.ORDERED_DICT: "dict", Kind.LIST: "list", Kind.TUPLE: "tuple"}


class Replicas:
    """The comparison of one state across ranks. All ranks construct it together.

    The entries below the paths in `own` are taken to differ, and are not hashed.

    Attributes:
        differing: The outermost entries that differ, each with the sets of ranks that agree.
        keys: The containers that do not have the same keys everywhere, with each rank's.
    """

    def __init__(self, ranks: Ranks, what: str, flat: Flat, own: Collection[Path] = ()) -> None:
        self._ranks, self._what, self._nodes = ranks, what, flat.nodes
        self._dtensors: dict[Path, Local] = {}
        self._absent: set[Path] = set()  # DTensors on meshes that this rank is not in
        self._holders: dict[Path, dict[_Print, list[int]]] = {}
        self.keys: dict[Path, list[tuple[list[int], list[Any]]]] = {}
        with ranks.reporting():
            self._prints = {path: _Print("own", ranks.rank) for path in own}
            if dist.is_initialized() and dist.get_world_size() > 1:
                self._prints = self._fingerprints(flat)
        self._merge(ranks.variants(_by_unit(self._prints)))
        self.differing = self._find_differences()

    def ranks_like_this(self, path: Path) -> list[int]:
        """Return the ranks that hold the same value as this one, for an entry that differs."""
        fingerprint = self._prints[path]
        if path in self._dtensors:
            return self._ranks.from_global(mesh_ranks(self._dtensors[path].mesh))  # type: ignore[arg-type]
        if fingerprint.kind == "value":
            return sorted(self._holders[path][fingerprint])
        return [self._ranks.rank]

    def nodes_to_put(self) -> list[Node]:
        """Return this rank's nodes, without the values that a lower rank puts."""
        nodes = []
        for node in self._nodes:
            path, fingerprint = node.path, self._prints.get(node.path)
            outer = owner(path, self.differing) if self.differing else None
            if path in self._absent:
                continue
            if fingerprint is not None and outer in (None, path):
                is_shared = fingerprint.kind == "value" or (
                    fingerprint.kind == "first" and outer is None
                )
                if is_shared and min(self._holders[path][fingerprint]) != self._ranks.rank:
                    continue
            nodes.append(node)
        return nodes

    def _fingerprints(self, flat: Flat) -> dict[Path, _Print]:
        own, prints, plain = self._prints, {}, {}
        unwrapper, paths = Unwrapper(), {node.path for node in flat.nodes}
        for path, kind, value in flat.nodes:
            is_first = path in flat.from_first_rank or is_from_first_rank(path, paths)
            if own and (root := owner(path, own)) is not None:
                prints[root] = own[root]
            elif kind is Kind.OBJECT:
                prints[path] = _Print("first") if is_first else _Print("value", value_digest(value))
            elif kind is not None:
                prints[path] = _Print(_CONTAINERS[kind])
            else:
                with plain_torch():
                    local = unwrap(unwrapper, self._what, path, value)[0]
                facts = _describe(local.tensor.dtype, local.layout)
                if local.coordinate is None:
                    self._absent.add(path)
                elif local.mesh is not None:
                    self._dtensors[path] = local
                    prints[path] = _Print("dtensor", facts, local.mesh.size())
                elif local.layout.box is not None:
                    prints[path] = _Print("chunks", f"{local.tensor.dtype}{local.layout.shape}")
                elif is_first or self._ranks.size == 1:  # a rank alone need not hash
                    prints[path] = _Print("first", facts)
                else:
                    prints[path], plain[path] = _Print("value", facts), local
        for path, digest in _hashes(plain).items():
            prints[path] = _Print("value", (prints[path].digest, digest))
        return prints

    def _merge(self, variants: dict[Path, list[tuple[list[int], dict[Path, _Print]]]]) -> None:
        for of_unit in variants.values():
            keys: dict[Path, dict[tuple[Any, ...], list[int]]] = {}
            for ranks, prints in of_unit:
                children: dict[Path, list[Any]] = {}
                for path, fingerprint in prints.items():
                    holders = self._holders.setdefault(path, {})
                    holders[fingerprint] = (
                        holders[fingerprint] + ranks if fingerprint in holders else ranks
                    )
                    if path[:-1] in children and path[-1] != METADATA:
                        children[path[:-1]].append(path[-1])
                    if path and fingerprint.kind in _CONTAINERS.values():
                        children[path] = []
                for path, names in children.items():
                    keys.setdefault(path, {}).setdefault(tuple(names), []).extend(ranks)
            for path, by_names in keys.items():
                if len(by_names) > 1:
                    self.keys[path] = [
                        (sorted(ranks), list(names)) for names, ranks in by_names.items()
                    ]

    def _find_differences(self) -> dict[Path, list[list[int]]]:
        differing, on_several_meshes = {}, []
        for path, holders in self._holders.items():
            (fingerprint, ranks), *others = holders.items()
            if others or fingerprint.kind == "own":
                differing[path] = [sorted(ranks) for ranks in holders.values()]
            elif len(ranks) < fingerprint.mesh_size:
                raise InvalidValueError(
                    f"{label(self._what, path)} is sharded over {fingerprint.mesh_size} ranks, but "
                    f"only ranks {rank_list(sorted(ranks))} of the group passed it. Use a group= "
                    "that has all ranks of its mesh."
                )
            elif len(ranks) > fingerprint.mesh_size > 0:
                on_several_meshes.append(path)
        if on_several_meshes:
            differing |= self._compare_meshes(on_several_meshes)
        # Running statistics are the first rank's only if the ranks have the same model. Beside
        # weights that differ, they are those of another stage or expert.
        parents = {path[:-1] for path in differing}
        for path, holders in self._holders.items() if parents else ():
            (fingerprint, ranks), *_ = holders.items()
            is_statistic = fingerprint.kind == "first" and path[-1] != METADATA
            if is_statistic and path[:-1] in parents and len(ranks) > 1:
                differing.setdefault(path, [[rank] for rank in sorted(ranks)])
        return {p: ranks for p, ranks in differing.items() if owner(p[:-1], differing) is None}

    def _compare_meshes(self, paths: list[Path]) -> dict[Path, list[list[int]]]:
        """Compare the shards at equal coordinates of DTensors that several meshes hold."""
        with self._ranks.reporting():
            own = {path: self._dtensors[path] for path in paths if path in self._dtensors}
            shards = {path: (own[path].coordinate, digest) for path, digest in _hashes(own).items()}
        holders: dict[tuple[Path, object], dict[int, list[int]]] = {}
        for ranks, theirs in self._ranks.variants({"shards": shards})["shards"]:
            for path, (coordinate, digest) in theirs.items():
                holders.setdefault((path, coordinate), {}).setdefault(digest, []).extend(ranks)
        differing = {}
        for (path, _), by_digest in holders.items():
            if len(by_digest) > 1:
                differing[path] = [sorted(ranks) for ranks in by_digest.values()]
        return differing


@lru_cache(maxsize=4096)
def _describe(dtype: torch.dtype, layout: Layout) -> str:
    """Tensors that are alike share one string, which is then pickled only once."""
    return f"{dtype}{layout}"


def _hashes(shares: dict[Path, Local]) -> dict[Path, int]:
    tensors = []
    with plain_torch():
        for share in shares.values():
            is_plain = type(share.tensor) in PLAIN_TYPES
            tensors.append(share.tensor if is_plain else wrappers.decode(share.tensor))
    return dict(zip(shares, bridge.block(hash_tensors(tensors)), strict=True))


def _by_unit(prints: dict[Path, _Print]) -> dict[Path, dict[Path, _Print]]:
    """Split fingerprints by top-level entry, so that a small one that differs is sent alone."""
    units: dict[Path, dict[Path, _Print]] = {}
    for path, fingerprint in prints.items():
        is_loose_tensor = len(path) == 1 and not isinstance(fingerprint.digest, int | None)
        units.setdefault(() if is_loose_tensor else path[:1], {})[path] = fingerprint
    return units
