"""The requests that clients, volumes and the controller send each other, and their replies.

Each is a msgspec `Struct` that travels as msgpack. Raise `records.PROTOCOL` with any change to one.

    requests.py        The base class, which ties a request to the type of its reply.
    records.py         The records that many messages contain, such as `VolumeInfo`.
    to_controller.py   Requests about keys, versions and the store's volumes.
    to_volume.py       Requests about extents and their bytes.
    files.py           Requests that have a volume write or read a checkpoint's files.
"""
