"""Gives each run of a process group a token that all its ranks share, without a collective.

The store matches parts by job, so a restarted trainer must not look like the run before it.

The first rank to ask posts a token in the group's rendezvous store, and the others read it. But
torchrun keeps that store when it restarts the workers, so the token may be an earlier run's. No
environment variable shows that on all nodes: each torchrun agent counts only the restarts that its
own workers caused. A rank therefore replaces a token on any of these signs:

- gloo has posted a new address, which it does for each group;
- this rank has taken the token before;
- this node took it under another restart count;
- restarts are allowed, and the token is older than this process.
"""

import contextlib
import os
import threading
import time
import uuid
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
import xxhash

from meshstore_core.errors import UnavailableError
from meshstore_core.host import process_stat

from .private import default_store as _get_default_store

_GLOO_ADDRESS_KEY = "cpu//0/0"
_identities: WeakKeyDictionary[dist.ProcessGroup, tuple[str, int]] = WeakKeyDictionary()
_identities_lock = threading.Lock()
_current: str | None = None  # the token of the last real group

# The tokens of this process's destroyed groups, as of the last call of `process_group_identity`.
ended_jobs: set[str] = set()


def process_group_identity() -> tuple[str, int] | None:
    """Return the default process group's token and this rank, or None if there is no group."""
    global _current
    group = dist.group.WORLD
    if group is None and _current is None:
        return None
    if group is not None and _get_default_store is None and "fake" not in dist.get_backend():
        return None
    with _identities_lock:
        if group is not None and group not in _identities:
            token = "fake" if "fake" in dist.get_backend() else _job_token(group.rank())
            _identities[group] = token, group.rank()
        identity = None if group is None else _identities[group]
        job = None
        if identity is not None and identity[0] != "fake":
            job = identity[0]
        if _current is not None and _current != job:
            ended_jobs.add(_current)
        _current = job
        return identity


def rendezvous_store(group: Any, name: str) -> Any:
    """Return a part of the key-value store through which a group's ranks met, if they did."""
    if "fake" in dist.get_backend(group):
        return None
    return dist.PrefixStore(f"meshstore/{name}", group.get_group_store())  # type: ignore[attr-defined]


def collective_counts() -> dict[str, int]:
    """Return how many collectives this rank has begun in each of its process groups, by name."""
    counts = {}
    names: dict[Any, str] = dict(dist.distributed_c10d._world.pg_names)
    for group, name in names.items():
        with contextlib.suppress(RuntimeError, AttributeError):  # not every backend counts
            counts[name] = group._get_sequence_number_for_group()
    return counts


def _job_token(rank: int) -> str:
    """Agree on a token through the rendezvous store, which may have served earlier runs."""
    store = _get_default_store()
    try:
        key = "meshstore/job"
        is_gloo = store.check([_GLOO_ADDRESS_KEY])
        if is_gloo:
            key += "/" + xxhash.xxh3_64_hexdigest(store.get(_GLOO_ADDRESS_KEY))
        stale = ""
        while True:
            ours = f"{uuid.uuid4().hex}@{time.time():.3f}"
            token: str = store.compare_set(key, stale, ours).decode()
            is_first_claim = store.add(f"meshstore/claims/{token}/{rank}", 1) == 1
            if is_first_claim and (is_gloo or _is_of_this_launch(store, token, token == ours)):
                return token
            stale = token
    except RuntimeError as error:
        raise UnavailableError(
            "cannot tell which job this rank is in, as its process group's rendezvous store does "
            "not answer. Keep the process that hosts it (usually rank 0) running until every rank "
            f"has put. The cause: {error}"
        ) from error


def _is_of_this_launch(store: Any, token: str, is_ours: bool) -> bool:
    """Return False if torchrun has restarted this node's workers since the token was posted."""
    env = os.environ
    count = env.get("TORCHELASTIC_RESTART_COUNT", "0")
    node = f"meshstore/restarts/{token}/{env.get('GROUP_RANK', '')}"
    if store.compare_set(node, "", count).decode() != count:
        return False
    # This sign compares the clocks of two nodes, so it serves only where a restart is expected.
    can_restart = env.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if is_ours or not can_restart or env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return True
    return float(token.partition("@")[2]) > _process_start()


def _process_start() -> float:
    """Return the time at which this process started, on the clock of `time.time()`."""
    _, ticks = process_stat("self")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age
