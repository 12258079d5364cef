"""Tells one run of a process group from another, without a collective."""

import os
import threading
import uuid
from weakref import WeakKeyDictionary

import torch.distributed as dist
import xxhash
from torch.distributed.distributed_c10d import _get_default_store

from meshstore_core.errors import UnavailableError

_GLOO_ADDRESS_KEY = "cpu//0/0"
_identities: WeakKeyDictionary[dist.ProcessGroup, tuple[str, int]] = WeakKeyDictionary()
_identities_lock = threading.Lock()


def process_group_identity() -> tuple[str, int] | None:
    """A token that the default group's ranks share and no other run has, and this rank."""
    group = dist.group.WORLD
    if group is None:
        return None
    with _identities_lock:
        if group not in _identities:
            token = "fake" if "fake" in dist.get_backend() else _job_token(group.rank())
            _identities[group] = token, group.rank()
        return _identities[group]


def _job_token(rank: int) -> str:
    """Agree on a token through the rendezvous store, which may have served earlier runs."""
    store = _get_default_store()
    run = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    try:
        # Gloo's rank 0 posts a new address for each group, which tells runs apart outright.
        if store.check([_GLOO_ADDRESS_KEY]):
            run += "/" + xxhash.xxh3_64_hexdigest(store.get(_GLOO_ADDRESS_KEY))
        key, stale = f"meshstore/job/{run}", ""
        while True:
            token = store.compare_set(key, stale, uuid.uuid4().hex).decode()
            # Each rank claims a token once, so an earlier claim gives an earlier run away.
            if store.add(f"meshstore/claims/{token}/{rank}", 1) == 1:
                return token
            stale = token
    except RuntimeError as error:
        raise UnavailableError(
            "cannot tell which job this rank is in, as its process group's rendezvous store does "
            f"not answer; keep the process that hosts it (rank 0) running: {error}"
        ) from error
