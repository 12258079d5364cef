"""Finds the store that a `Checkpointer` will use, or starts one.

It takes the first of these that applies:

1. The store at `address`, if one was given.
2. The running store called `store_name`, if that name means the same store on all ranks. With no
   `store_name`, that is the default store, but only if another job runs it.
3. A new store, with one volume for each rank, which keepers run.

Rank 0 has a keeper (`keeper.py`) unless the store is this job's own, which would die with the job.
"""

import contextlib
import ipaddress
import os
import socket

from meshstore._api import lifecycle
from meshstore._arguments import DEFAULT_STORE
from meshstore._jobs.ranks import Ranks
from meshstore._process import monarch_host
from meshstore._tensors.client import bridge, stores
from meshstore._tensors.client.joined import Joined
from meshstore_core import handover, host
from meshstore_core.errors import InvalidValueError, UnavailableError
from meshstore_core.messages.records import Address
from meshstore_core.net import interfaces, sockets

from .keeper import Keeper, Pending, Volumes

_ANY_PORT = 1  # finding a route sends nothing


class Hosting:
    """A `Checkpointer`'s link to its store. All ranks must construct it together."""

    def __init__(
        self, ranks: Ranks, address: str | os.PathLike[str] | None, store_name: str | None
    ) -> None:
        self.store_name = ranks.gather(f"checkpoints-{os.urandom(4).hex()}")[0]
        self._rank = ranks.rank
        self._keeper: Keeper | None = None
        self._must_disconnect = self._runs_store = False
        try:
            if any(ranks.gather(address is not None)):
                self._connect(ranks, address)
            elif not self._find(ranks, store_name):
                self._start(ranks)
            ranks.first(self._keep_joined_store)
        except BaseException:
            self.close()
            raise

    def tell_keeper(self, pending: Pending) -> None:
        """Say which steps the keeper is to write if this process dies."""
        joined = stores.joined_as(self.store_name)
        if self._keeper is not None and joined is not None:
            self._keeper.tell(joined.address, pending)

    def close(self) -> None:
        """Stop the store if this object started it, or disconnect if it connected to it."""
        try:
            if self._must_disconnect:
                self._must_disconnect = False
                bridge.block(lifecycle.shutdown(self.store_name))
        finally:
            if self._keeper is not None:
                # Another host's keeper ends after rank 0's, which may be stuck in a collective.
                self._keeper.close(wait=self._runs_store and not self._rank)

    def _connect(self, ranks: Ranks, address: str | os.PathLike[str] | None) -> None:
        def connect() -> str | None:
            if address is None:
                raise InvalidValueError("only some ranks passed address=. Pass it on all or none.")
            bridge.block(lifecycle.connect(address, store_name=self.store_name))
            self._must_disconnect = True
            return bridge.call(_identity(self.store_name))

        if len(set(ranks.each(connect))) > 1:
            raise InvalidValueError(
                "the ranks passed the addresses of different stores. Pass the same address on all."
            )

    def _find(self, ranks: Ranks, store_name: str | None) -> bool:
        name = store_name or DEFAULT_STORE

        def identity() -> str | None:
            if store_name is None and not stores.is_foreign(name):
                return None
            return bridge.call(_identity(name))

        identities = ranks.each(identity)
        if None in identities or len(set(identities)) > 1:
            return False
        self.store_name = name
        return True

    def _keep_joined_store(self) -> None:
        if stores.is_foreign(self.store_name):
            self._keeper = Keeper()

    def _start(self, ranks: Ranks) -> None:
        """Have rank 0's keeper start a store, and one on each other host add volumes to it."""
        hosts = ranks.gather(host.domain())
        here = hosts[ranks.rank]
        ip = _own_ip(ranks, hosts) if len(set(hosts)) > 1 else None
        first_rank = sum(map(hosts.count, set(hosts[: hosts.index(here)])))
        with ranks.together():
            if hosts.index(here) == ranks.rank:
                self._keeper, self._runs_store = Keeper(), True

        def run_volumes(store: Address | None) -> Address:
            assert self._keeper is not None
            return self._keeper.run(
                Volumes(self.store_name, hosts.count(here), first_rank, ip, store)
            )

        with ranks.together():
            started = None if ranks.rank else run_volumes(None)
        address = _hand_round(ranks, started)
        with ranks.together():
            if self._runs_store and ranks.rank:
                run_volumes(address)
        with ranks.together():
            bridge.call(stores.join(Joined(address, is_foreign=False)))
            self._must_disconnect = True


def _hand_round(ranks: Ranks, address: Address | None) -> Address:
    """Return rank 0's address on all ranks. The process group carries it only sealed.

    In each round, every rank that has it seals it for one more, so that all messages stay small.
    """
    with ranks.reporting():
        job_secret = handover.job_secret()
    recipient = handover.Recipient(job_secret)
    keys = ranks.gather(recipient.public_key)
    informed = 1
    while informed < ranks.size:
        sealed, partner = b"", ranks.rank + informed
        with ranks.reporting():
            if address is not None and partner < ranks.size:
                sealed = handover.seal(address, keys[partner], job_secret)
        messages = ranks.gather(sealed)
        with ranks.together():
            if informed <= ranks.rank < 2 * informed:
                address = recipient.open(messages[ranks.rank - informed])
        informed *= 2
    assert address is not None
    return address


async def _identity(store_name: str) -> str | None:
    """Return a name that is unique to the store of this name, or None if there is none."""
    try:
        connection = await stores.connection_to(store_name)
    except UnavailableError:
        return None
    return connection.address.controller.unix


def _own_ip(ranks: Ranks, hosts: list[str]) -> str:
    """Return an address at which the other hosts reach this one. All ranks must call it.

    The master's name may mean loopback on the master itself. Such a host uses its route to the
    first other host that knows an address of its own.
    """
    guesses = ranks.each(_guess_ip)
    with ranks.reporting():
        if own := guesses[ranks.rank]:
            return own
        for other, guess in zip(hosts, guesses, strict=True):
            if guess and other != hosts[ranks.rank]:
                return sockets.route_to(guess, _ANY_PORT)[0]
        raise InvalidValueError(
            "the ranks are on several hosts, whose addresses the Checkpointer cannot find. Set "
            f"MASTER_ADDR to rank 0's, or {interfaces.VARIABLES.bind} on each host to its own."
        )


def _guess_ip() -> str | None:
    """Return the address that the user, Monarch, the launcher or the host's name suggests."""
    if bind := os.environ.get(interfaces.VARIABLES.bind):
        return os.environ.get(interfaces.VARIABLES.advertise) or bind
    in_monarch = monarch_host()
    if in_monarch and sockets.is_own_address(in_monarch):
        return in_monarch
    with contextlib.suppress(UnavailableError):
        ip, _ = sockets.route_to(os.environ.get("MASTER_ADDR") or socket.gethostname(), _ANY_PORT)
        if not ipaddress.ip_address(ip).is_loopback:
            return ip
    return None
