"""Which ranks hold the same values, and which only should.

Of an entry that several ranks put, the store keeps one. That is right for DDP's weights, and
silently wrong for an unmarked data loader, or for two pipeline stages that both have a "0.weight".
So each rank takes a fingerprint of each such entry, and the ranks compare a digest of those. Only
where the digests differ do the fingerprints themselves travel.

The same digests spare the store from holding DDP's weights once for each rank.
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
from .._ranks import Ranks
from .state import StoredForm, groups_by_digest

# The first save hashes all of a tensor. To keep the stall short, later ones take this many
# elements of a larger one, spread evenly.
SAMPLES = 8192


class Summary(NamedTuple):
    """What a rank tells the others: digests of three kinds of its entries."""

    plain_tensors: int
    compared: int
    parameters: int  # the names in its optimizers' groups


class Survey(NamedTuple):
    what: str
    form: StoredForm
    summary: Summary
    fingerprints: dict[Path, int]
    plain: set[Path]  # the tensors that another rank could bring in its place


class Replicas:
    def __init__(self, ranks: Ranks, allow_pickle: bool) -> None:
        self._ranks, self._allow_pickle = ranks, allow_pickle
        self._told: set[Path] = set()
        self._is_first = True

    def survey(self, what: str, form: StoredForm) -> Survey:
        """It also refuses a value that could not be written, while the caller is still there."""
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
        compared = {path: each for path, each in fingerprints.items() if path not in self._told}
        summary = Summary(_digest(plain), _digest(compared), _digest(groups))
        return Survey(what, form, summary, compared, set(plain))

    def part(self, survey: Survey, summaries: Sequence[Summary]) -> dict[Any, Any]:
        """What this rank is to put."""
        if len({each.parameters for each in summaries}) == 1:  # then torch's own form will do
            for optimizer in survey.form.optimizers.values():
                optimizer["param_groups"] = list(optimizer["param_groups"].values())
        lower = summaries[: self._ranks.rank]
        if not survey.plain or all(s.plain_tensors != survey.summary.plain_tensors for s in lower):
            return survey.form.state_dict
        nodes = flatten(survey.what, survey.form.state_dict, is_state_dict=True)
        lists = {path for path, kind, _ in nodes if kind in (Kind.LIST, Kind.TUPLE)}

        def is_needed(node: Node) -> bool:  # a list must keep its shape, and so all that is in it
            is_in_list = any(node.path[:depth] in lists for depth in range(len(node.path)))
            return node.path not in survey.plain or is_in_list

        part: dict[Any, Any] = unflatten(filter(is_needed, nodes))
        return part

    def details(self, survey: Survey, summaries: Sequence[Summary]) -> dict[Path, int]:
        """This rank's fingerprints, if it is the first to have them and not all ranks do."""
        digests = [each.compared for each in summaries]
        is_first = digests.index(survey.summary.compared) == self._ranks.rank
        return survey.fingerprints if is_first and len(set(digests)) > 1 else {}

    def warn_of_differences(self, what: str, details: Sequence[dict[Path, int]]) -> None:
        first: dict[Path, int] = {}
        pairs = (pair for fingerprints in details for pair in fingerprints.items())
        if differing := [path for path, each in pairs if first.setdefault(path, each) != each]:
            self._told.update(differing)
            names = listed([entry_name(path) for path in dict.fromkeys(differing)], 8)
            warn_caller(
                UserWarning(
                    f"{what}: {names} differ between ranks, but only one rank's is saved, and "
                    "every rank will restore that. Wrap what should differ in ts.PerRank, and "
                    "give pipeline stages' parameters different names."
                )
            )

    def _comparable(self, tensor: Any) -> torch.Tensor | None:
        """A plain tensor, or the first shard of a DTensor that ranks off its mesh may also have."""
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
            values = values[:: -(-len(values) // SAMPLES) | 1]  # odd, so not always one column
        return xxhash.xxh3_64_intdigest(
            as_rows(values.contiguous()).view("u1").data, tensor.numel()
        )


def _digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())
