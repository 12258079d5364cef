"""A volume: a process that holds tensor bytes in shared memory.

It knows nothing of keys or tensors. It hands out *extents*, which are numbered allocations, and the
controller says when to free them.

    service.py      Answers requests, and keeps the leases. Start here.
    arena.py        Decides where each extent goes, and when its place may be reused.
    pool.py         Puts real memory behind the arena.
    peers.py        Reads from other volumes.
    host_cache.py   Caches other hosts' bytes for the readers on this host.
    files.py        Writes and reads the files of checkpoints.
    nixl_reads.py   Lets readers use RDMA, through the child process in `nixl_process.py`.
    role.py         Starts all this, and serves Monarch's transports.

NumPy is imported only on first use, as it would double the time that a volume takes to start.
"""
