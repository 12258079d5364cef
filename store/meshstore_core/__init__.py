"""What the client and the service both use. Nothing here imports torch or Monarch.

The folders and files are:

    regions.py    How a tensor is sharded.
    schema.py     How a stored value is described.
    planner/      Works out which stored bytes go where in a reader's tensors.
    copying/      Copy plans, and the kernel that runs them.
    messages/     The requests that processes send each other, and their replies.
    net/          The socket protocol that carries them.
    storage/      One interface to disks and buckets, for checkpoints.
    errors.py     The exceptions.
    limits.py     The bounds on what a store takes.
    addresses.py  A store's address as text, and as a file.
    handover.py   Seals an address for another rank.
    signals.py    Keeps a job's signals from its store.
    subtrees.py   Which entries an `entry=` picks.
    host.py       How much memory this host has.
    memory.py     How a volume's memory is mapped.
    workers.py    Worker threads. `exiting.py` keeps them usable while a process exits.
    nixl.py       The wrapper around NIXL, for RDMA.

`caches.py`, `digests.py` and `disk.py` have a bounded cache, checksums, and helpers for files.
"""
