"""The trainer's half of weight sync: every rank publishes its share of a model as one version."""

import contextlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from meshstore._api.keys import delete_batch, stat
from meshstore._arguments import DEFAULT_STORE, check_count, check_key, check_store_name
from meshstore._jobs.ranks import Ranks
from meshstore._jobs.replicas import Replicas
from meshstore._state.entries import entries_of, model_entries
from meshstore._state.huggingface import kept_precise
from meshstore._state.objects import unwrapped
from meshstore._tensors.checkpoint_files.casting import float32_pattern
from meshstore._tensors.client import bridge
from meshstore._tensors.dtensor.tensors import local_data
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore._tensors.values.naming import listed, rank_list
from meshstore._tensors.values.tree import Flat
from meshstore_core.errors import ConflictError, InvalidTypeError, InvalidValueError, NotFoundError
from meshstore_core.schema import Path, entry_name, label, unwrapped_name

Model = nn.Module | Sequence[Any] | Mapping[str, Any]

# The store, key and step of each publish that has raised. The ranks whose puts succeeded have left
# their parts there, and the other ranks' next try would complete those to a mix of two models.
_unfinished: set[tuple[str, str, int]] = set()


class Publisher:
    """Publishes a trainer's model, step after step, for a `Follower` or an inference engine.

    **Every rank makes one, and calls `publish`.** There is nothing to say about how the model is
    split: DDP, FSDP2, HSDP, and tensor, pipeline and expert parallelism all give one version with
    the whole model, under its own names.

    Args:
        key: The key to publish under.
        group: The process group whose ranks hold the model between them. By default that is all
            ranks, or this process alone if there is no process group.
        dtype: Cast the weights to this narrower dtype as they are copied. What the model keeps in
            full precision on purpose, such as a router's bias, stays as it is.
        peft: For a PEFT model. `"adapter"` publishes all that PEFT would save, and `"merged"` the
            merged weights under the base model's names. The trainer's weights stay untouched.
        keep: How many of the newest versions to keep.
        delta: Let other hosts fetch only what has changed. See `put_state_dict`.
        store_name: The store to publish in.

    Example:
        >>> trainer, generator = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
        >>> ts.Publisher("policy").publish(trainer, 10)  # on every rank of the trainer
        >>> ts.Follower("policy").update(generator)  # on every rank of the generator
        10
    """

    def __init__(
        self,
        key: str,
        group: dist.ProcessGroup | None = None,
        dtype: torch.dtype | None = None,
        peft: Literal["adapter", "merged"] | None = None,
        *,
        keep: int = 1,
        delta: bool = False,
        store_name: str = DEFAULT_STORE,
    ) -> None:
        self._key, self._store_name = check_key(key), check_store_name(store_name)
        Ranks(group)  # only to check it, as the default group may not exist until `publish`
        if dtype not in (None, torch.bfloat16, torch.float16, torch.float32, torch.float64):
            raise InvalidTypeError(f"dtype must be a torch float of 16 bits or more, got {dtype!r}")
        if peft not in (None, "adapter", "merged"):
            raise InvalidValueError(f'peft must be None, "adapter" or "merged", got {peft!r:.80}')
        self._group, self._dtype, self._peft = group, dtype, peft
        self._keep, self._delta = check_count("keep", keep), bool(delta)

    def publish(self, model: Model, step: int) -> None:
        """Copy the model into the store, as the version numbered `step`.

        Every rank of the group must call it, and if one raises, all do. When it returns, the
        version can be read, and training may change the model. If the key is at this step or a
        later one, as after a resume or a rollback, its versions are replaced, and followers move to
        the new one. The same goes for a second try of a step that only some ranks could put.

        Args:
            model: The model, in any wrappers. A rank that has several pipeline stages passes a
                list of them, whose parameters have the names that they have in the whole model. A
                state dict works too.
            step: The version's number, the same on all ranks.

        Raises:
            ConflictError: Ranks hold different values under one name, as experts or stages do that
                are each numbered from 0. Nothing is published.
            InvalidValueError: The ranks passed different steps, or do not hold every shard.

        Example:
            >>> model, publisher = torch.nn.Linear(4, 2), ts.Publisher("actor")
            >>> for step in (1, 2, 3, 2):  # the last is a rollback
            ...     publisher.publish(model, step)
            >>> ts.stat("actor").version
            2
        """
        ranks = Ranks(self._group)
        with ranks.reporting():
            step = check_count("step", step, least=0)
            flat, exact = self._entries(model)
        has_tensors = any(node.kind is None for node in flat.nodes)
        attempt = self._store_name, self._key, step
        answers = ranks.gather((step, has_tensors, attempt in _unfinished))
        steps, have_tensors, have_tried = zip(*answers, strict=True)
        ranks.raise_unless_same("step", list(steps))
        if not any(have_tensors):
            raise InvalidValueError(f"{label(self._key)}: the model has no tensors to publish")
        replicas = Replicas(ranks, self._key, flat)
        if replicas.differing:
            raise self._conflict(replicas.differing)
        part = Flat(replicas.nodes_to_put(), flat.from_first_rank)
        is_whole_job = dist.is_initialized() and ranks.size == dist.get_world_size()
        options = PutOptions(
            step,
            self._keep,
            ranks.size,
            is_state_dict=True,
            flatten=lambda key, value: part,
            delta=self._delta,
            transfer_dtype=self._dtype,
            exact_dtype_paths=exact,
            check_replicas=not is_whole_job,  # the job's other ranks may publish this key too
        )

        def put() -> None:
            bridge.block(put_values(self._store_name, {self._key: None}, options))

        def try_put() -> ConflictError | None:
            try:
                put()
            except ConflictError as error:
                return error
            return None

        is_retry = any(have_tried)
        is_taken = is_retry and ranks.first(lambda: self._prepare_retry(step))
        _unfinished.add(attempt)
        # Trying first means that a model which cannot be put at all costs no earlier version.
        conflict = next(filter(None, ranks.each(try_put)), None)
        if conflict or is_taken:
            ranks.first(lambda: self._roll_back(step, None if is_taken else conflict))
            ranks.each(put)
        _unfinished.discard(attempt)

    def _entries(self, model: Model) -> tuple[Flat, frozenset[Path]]:
        """Return this rank's entries, and those of them that a cast must leave alone."""
        state: Any = OrderedDict()
        state._metadata = {}
        exact: set[Path] = set()
        broadcast: set[str] = set()
        for stage in model if isinstance(model, list | tuple) else [model]:
            if not isinstance(stage, nn.Module):
                stage = getattr(stage, "submod", stage)  # the module of a `PipelineStage`
            if isinstance(stage, nn.Module):
                own, buffers = model_entries(stage, self._peft)
                exact |= self._kept_precise((), stage, own)
                broadcast |= buffers
            elif isinstance(stage, Mapping) and self._peft is None:
                own = _without_wrappers(stage)
            else:
                raise InvalidTypeError(
                    "publish takes a module, a list of a rank's pipeline stages or, without peft=, "
                    f"a state dict; got a {type(stage).__name__}"
                )
            for name, value in own.items():
                if not _is_same(state.setdefault(name, value), value):
                    raise ConflictError(
                        f"{label(self._key, (name,))} is in two of this rank's stages, with "
                        "different values. Give the stages' parameters the names that they have in "
                        "the whole model."
                    )
            state._metadata |= getattr(own, "_metadata", {})
        (nodes, inside), outline, _ = entries_of(self._key, state)  # a dict may hold modules
        for path, module in outline.modules().items():
            own = {node.path[-1]: node.value for node in nodes[1:] if node.path[:-1] == path}
            exact |= self._kept_precise(path, module, own)
        if self._dtype in (torch.bfloat16, torch.float16):  # a state dict has only names to go by
            router_bias = float32_pattern([])
            exact |= {node.path for node in nodes if router_bias.search(entry_name(node.path))}
        flat = Flat(nodes, inside | {(name,) for name in broadcast})
        return flat, frozenset(exact)

    def _kept_precise(self, path: Path, module: nn.Module, state: Mapping[str, Any]) -> set[Path]:
        """Return the entries that the cast must leave alone, of the module at `path`."""
        if self._dtype is None:
            return set()
        names = kept_precise(unwrapped(module), state, self._dtype, self._peft == "merged")
        return {(*path, name) for name in names}

    def _conflict(self, differing: dict[Path, list[list[int]]]) -> ConflictError:
        path, agreeing = next(iter(differing.items()))
        others = [entry_name(other) for other in differing if other != path]
        also = f" So do {listed(others, 4)}." if others else ""
        return ConflictError(
            f"{label(self._key, path)} differs between ranks "
            f"{' and '.join(map(rank_list, agreeing[:8]))}, and a model has one value for each "
            f"name.{also} Give experts and pipeline stages the names that they have in the whole "
            "model, or make them shards of a DTensor. If the ranks are meant to be replicas, they "
            "have drifted apart."
        )

    def _prepare_retry(self, step: int) -> bool:
        """Delete the key if it has parts of `step`, which cannot be deleted by themselves.

        Return whether it is left at `step` or later. The store would then take the second try for
        a repeat of the first, and store nothing.
        """
        with contextlib.suppress(NotFoundError):
            status = bridge.block(stat(self._key, store_name=self._store_name))
            if all(pending.version != step for pending in status.pending):
                return any(version >= step for version in status.versions)
            bridge.block(delete_batch([self._key], store_name=self._store_name))
        return False

    def _roll_back(self, step: int, conflict: ConflictError | None) -> None:
        """Delete the key if it has reached `step` already. Otherwise the conflict is a real one."""
        reached = -1
        with contextlib.suppress(NotFoundError):
            status = bridge.block(stat(self._key, store_name=self._store_name))
            reached = max([reached, *status.versions, *(v.version for v in status.pending)])
        if conflict is not None and reached < step:
            raise conflict
        bridge.block(delete_batch([self._key], store_name=self._store_name))


def _without_wrappers(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict under the bare model's names. DDP starts every name with "module."."""
    state: dict[str, Any] = {}
    for name, value in state_dict.items():
        bare_name = unwrapped_name(str(name))
        if not _is_same(state.setdefault(bare_name, value), value):
            raise ConflictError(
                f"{name!r} and another entry are both {bare_name!r} without their wrappers, and "
                "their values differ. Rename one of them."
            )
    if all(name.startswith("module.") for name in state):
        return {name.removeprefix("module."): value for name, value in state.items()}
    return state


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return bool(type(first) is type(second) and first == second)
    return first.shape == second.shape and torch.equal(local_data(first), local_data(second))
