"""What the client and the service both use. Nothing here imports torch or Monarch.

regions.py, schema.py   How a tensor is sharded, and how a stored value is described.
planner/                Works out which stored bytes go where in a reader's tensors.
copying/                Copy plans, and the kernel that runs them.
messages/               The requests that processes send each other, and their replies.
net/                    The socket protocol that carries them.
storage/                One interface to disks and buckets, for checkpoints.
errors.py, limits.py    The exceptions, and the bounds on what a store takes.
addresses.py            A store's address as text, and as a file.
host.py, memory.py      How much memory there is, and how a volume's is mapped.
workers.py, exiting.py  Worker threads, and keeping them usable while a process exits.
nixl.py                 The wrapper around NIXL, for RDMA.
caches.py, digests.py, disk.py   A bounded cache, checksums, and helpers for files.
"""
