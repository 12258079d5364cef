"""Finds the entries that all ranks hold alike, and warns of those that differ without `PerRank`.

When several ranks put the same non-sharded entry, the store keeps one rank's copy. That is right
for DDP's weights. It silently loses data for a data loader that is not wrapped in `PerRank`, or for
two pipeline stages that both have a "0.weight".

So each rank computes a fingerprint of each such entry, and the ranks exchange one digest of all
their fingerprints. Only if the digests differ do they exchange the fingerprints, to name the
entries in a warning.

The digests also save memory. A rank whose non-sharded tensors equal a lower rank's leaves them out
of its put, so the store holds DDP's weights once and not once for each rank.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from meshstore_core.schema import METADATA, Kind, Path, entry_name

from ..._checkpoint.plain_values import as_rows, to_json
from ..._dtensor.modes import plain_torch
from ..._dtensor.tensors import PLAIN_TYPES, is_dtensor
from ..._get.names import listed
from ..._values.naming import warn_caller
from ..._values.tree import Node, flatten, unflatten
from ..ranks import Ranks
from .state import StoredForm, groups_by_digest

# The first save hashes all of a tensor. To keep the stall short, later ones take this many
# elements of a larger one, spread evenly.
SAMPLES = 8192


class StateDigests(NamedTuple):
    """What each rank sends to the others at a save."""

    plain_tensors: int  # of its non-sharded tensors
    compared: int  # of all entries that should be equal on all ranks, and have had no warning
    parameters: int  # of the parameter names in its optimizers' groups


class FingerprintedState(NamedTuple):
    """One rank's state at a save, with the fingerprints of its non-sharded entries."""

    what: str
    form: StoredForm
    digests: StateDigests
    fingerprints: dict[Path, int]
    plain: set[Path]  # the non-sharded tensors, which another rank may put for this one


class Replicas:
    """Compares the ranks' states at each save, and warns only once about each entry."""

    def __init__(self, ranks: Ranks, allow_pickle: bool) -> None:
        self._ranks, self._allow_pickle = ranks, allow_pickle
        self._warned: set[Path] = set()
        self._is_first = True

    def fingerprint_state(self, what: str, form: StoredForm) -> FingerprintedState:
        """Fingerprint this rank's entries. `what` names the step in messages.

        It also raises for a value that cannot be written to a checkpoint. That way `save` itself
        raises, and not a later call after the background write has failed.
        """
        groups = []
        for optimizer in form.optimizers.values():
            optimizer["param_groups"] = groups_by_digest(optimizer["param_groups"])
            groups += optimizer["param_groups"]
        fingerprints, plain, marked = {}, {}, set(form.per_rank)
        with plain_torch():
            for path, kind, value in flatten(what, form.state_dict, is_state_dict=True):
                if path[:-1] in marked:
                    marked.add(path)
                if kind is Kind.OBJECT:
                    data = to_json(value, f"{what}: entry {entry_name(path)!r}", self._allow_pickle)
                    if path not in marked and path[-1] != METADATA:
                        fingerprints[path] = _digest(data)
                elif path in form.broadcast:
                    plain[path] = 0
                elif kind is None and self._ranks.size > 1 and path not in marked:
                    if (tensor := self._comparable(value)) is not None:
                        fingerprints[path] = self._fingerprint(tensor)
                    if tensor is value:
                        plain[path] = fingerprints[path]
        self._is_first = False
        compared = {path: each for path, each in fingerprints.items() if path not in self._warned}
        digests = StateDigests(_digest(plain), _digest(compared), _digest(groups))
        return FingerprintedState(what, form, digests, compared, set(plain))

    def part_to_put(
        self, state: FingerprintedState, all_digests: Sequence[StateDigests]
    ) -> dict[Any, Any]:
        """Return the state dict that this rank puts, without the tensors that a lower rank puts."""
        if len({each.parameters for each in all_digests}) == 1:
            # All ranks have the same groups, so `param_groups` can be the list that torch uses.
            for optimizer in state.form.optimizers.values():
                optimizer["param_groups"] = list(optimizer["param_groups"].values())
        lower = all_digests[: self._ranks.rank]
        if not state.plain or all(s.plain_tensors != state.digests.plain_tensors for s in lower):
            return state.form.state_dict
        nodes = flatten(state.what, state.form.state_dict, is_state_dict=True)
        lists = {path for path, kind, _ in nodes if kind in (Kind.LIST, Kind.TUPLE)}

        def is_needed(node: Node) -> bool:  # a list must keep its length, so its items all stay
            is_in_list = any(node.path[:depth] in lists for depth in range(len(node.path)))
            return node.path not in state.plain or is_in_list

        part: dict[Any, Any] = unflatten(filter(is_needed, nodes))
        return part

    def fingerprints_to_share(
        self, state: FingerprintedState, all_digests: Sequence[StateDigests]
    ) -> dict[Path, int]:
        """Return this rank's fingerprints if the digests differ and no lower rank has the same."""
        compared = [each.compared for each in all_digests]
        is_first = compared.index(state.digests.compared) == self._ranks.rank
        return state.fingerprints if is_first and len(set(compared)) > 1 else {}

    def warn_of_differences(self, what: str, shared: Sequence[dict[Path, int]]) -> None:
        first: dict[Path, int] = {}
        pairs = (pair for fingerprints in shared for pair in fingerprints.items())
        if differing := [path for path, each in pairs if first.setdefault(path, each) != each]:
            self._warned.update(differing)
            names = listed([entry_name(path) for path in dict.fromkeys(differing)], 8)
            warn_caller(
                UserWarning(
                    f"{what}: {names} differ between ranks, but only one rank's values are saved, "
                    "and every rank will restore those. If they are meant to differ, wrap them in "
                    "ts.PerRank. If they are parameters of different pipeline stages, give them "
                    "the names that they have in the whole model."
                )
            )

    def _comparable(self, tensor: Any) -> torch.Tensor | None:
        """Return the local tensor to fingerprint for an entry, or None if there is none.

        A DTensor whose mesh has all ranks needs no comparison. One on a smaller mesh may clash with
        another pipeline stage's entry of the same name, so each mesh's first shard is compared.
        """
        if is_dtensor(tensor):
            mesh = tensor.device_mesh
            coordinate = mesh.get_coordinate() if mesh.size() < self._ranks.size else None
            if coordinate is None or any(coordinate):
                return None
            with torch.no_grad():
                tensor = tensor.to_local()
        is_dense = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
        return tensor if is_dense and not (tensor.is_meta or tensor.is_nested) else None

    def _fingerprint(self, tensor: torch.Tensor) -> int:
        values = tensor.detach().reshape(-1)
        if not self._is_first:
            # An odd stride keeps the samples from all falling in one column.
            values = values[:: -(-len(values) // SAMPLES) | 1]
        return xxhash.xxh3_64_intdigest(
            as_rows(values.contiguous()).view("u1").data, tensor.numel()
        )


def _digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())
