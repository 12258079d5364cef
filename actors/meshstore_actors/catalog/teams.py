"""Works out which ranks a state dict waits for, when its writers do not say how many they are.

Coverage cannot tell that a pipeline stage is missing, or that a rank still to come holds other
values under the same names. But waiting for the whole job would hang one whose rank 0 puts alone.
So a version waits for the ranks that there is evidence for, its *team*:

- those that have begun to put a state dict under this key, in this job and on meshes like these;
- those that the writers name as their peers, from the mesh that their own was sliced from.

A job has one team for each sequence (see `numbering.py`), so it may move a key from rank 0 alone to
a mesh, or to a smaller mesh. Two teams with no rank in common are no such move. They are stages
that are sharded in different ways.
"""

from itertools import product

from meshstore_core.messages.records import MeshRanks
from meshstore_core.messages.to_controller import Put


class Team:
    """The ranks that put one key of one job in one sequence."""

    __slots__ = ("_meshes", "_peers", "_span", "ranks")

    def __init__(self) -> None:
        self.ranks: set[int] = set()
        self._span: set[int] = set()  # those, and the rest of their meshes
        # Thousands of ranks name the same few meshes, and each is listed only once.
        self._meshes: set[MeshRanks] = set()
        self._peers: set[MeshRanks] = set()

    def add(self, put: Put) -> None:
        self.ranks.add(put.writer.rank)
        self._span.add(put.writer.rank)
        for mesh in put.peers or ():
            if mesh not in self._peers:
                self._peers.add(mesh)
                self.ranks.update(_ranks(mesh))
                self._span.update(self.ranks)
        for mesh in put.items[0].meshes:
            if mesh not in self._meshes:
                self._meshes.add(mesh)
                self._span.update(_ranks(mesh))

    def is_apart_from(self, other: "Team") -> bool:
        return self._span.isdisjoint(other._span)


def _ranks(mesh: MeshRanks) -> list[int]:
    return [mesh.rank(coordinate) for coordinate in product(*map(range, mesh.shape))]
