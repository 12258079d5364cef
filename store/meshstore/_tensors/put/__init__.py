"""The put path: from the caller's values to a committed version.

Start in `put.py`, which lists the steps of a put in order.

- `put.py`: the entry point, `put_values`. It decides who the writer is, and whether it brings a
  whole value or only a part of one.
- `describe.py`: turns a value into a schema and this rank's shards, and gives each shard its
  offset.
- `casts.py`: which entries `transfer_dtype` casts, and which casts it refuses.
- `replicas.py`: the digests by which the store compares what several ranks put under one name.
- `origins.py`: keeps the ranks' parts matched by count through a restart of the store.
- `commit.py`: the exchange with the controller, with its retries after a lost volume or a restarted
  store.
- `upload.py`: allocates memory in the volumes, and copies the bytes there.

These terms are used throughout, here and in `get`:

- The *controller* is the process that records keys and versions. It holds no tensor bytes,
  except those of small values, which are *inline*.
- A *volume* is a process that holds tensor bytes, in one block of shared memory, its *arena*.
- A *part* is what one rank puts of one version of a key.
- An *extent* is an allocation in an arena. Each part lies in one extent, or in one for each
  replica.
- A *lease* keeps a volume from reusing some extents while a client copies to or from them.
- A *layout* is a tensor's global shape and how it is split. It gives each mesh coordinate a
  *region*: the indices along each dim that the rank there holds.
- A *schema* lists a value's entries, with their dtypes and layouts. It does not depend on the rank,
  so the ranks of a mesh all refer to it by the same hash.
- A *ticket* is a number that identifies one operation of this process. It lets a request be sent
  again after a broken connection without being carried out twice.
"""
