"""Transports, which run a copy plan between this process's tensors and one volume.

They see only buffers and bytes, and know nothing of keys or meshes. By default a volume on this
host is reached by `SharedMemory`, and any other by `Stream`.

- `base.py`: the `Transport` interface, and `Stream`, which uses the volume's socket.
- `shared_memory.py`: `SharedMemory`, which maps the volume's arena and copies directly.
- `one_sided.py`: RDMA reads through NIXL.
- `by_monarch.py`: `MonarchRPC` and `MonarchRDMA`.
- `choice.py` picks the transport for a volume. `opening.py` sets it up, with a fallback for RDMA.
- `host_cache.py`: reads another host's bytes through a volume on this host.
- `staging.py`: host buffers for tensors that no transport can address, such as those on a GPU.
"""
