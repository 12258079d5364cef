"""The lowest of the client's three layers. It knows regions and bytes, but no modules or steps.

- `put/` and `get/`: the one put path and the one get path. Start there.
- `checkpoint_files/`: the same values in files, on a disk or in a bucket.
- `values/`: containers, dtypes and objects, as both paths see them.
- `client/`: the connections to a store, which run on the client's own event loop.
- `transports/`: running a copy plan against a volume.
- `dtensor/`: which elements a rank holds, and all use of torch's private APIs.

Above it, `_state` turns objects into entries, and `_jobs` knows ranks, steps and time.
"""
