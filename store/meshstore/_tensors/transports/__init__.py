"""Transports, which run a copy plan between this process's tensors and one volume.

They see only buffers and bytes, and know nothing of keys or meshes. By default a volume on this
host is reached by `SharedMemory`, and any other by `Stream`.

- `base.py`: the `Transport` interface, which can also read another host's bytes through this host's
  cache. `Stream` uses the volume's socket, and `SharedMemory` maps its arena and copies directly.
- `one_sided.py`: RDMA reads through NIXL.
- `by_monarch.py`: `MonarchRPC` and `MonarchRDMA`.
- `choice.py` picks the transport for a volume. `opening.py` sets it up, with a fallback for RDMA.
- `staging.py`: host buffers for tensors that no transport can address, such as those on a GPU.
"""
