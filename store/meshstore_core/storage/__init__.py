"""Files on a mounted disk or in object storage, behind one interface: `Location`.

Both the client and the volumes use this package, so it does not import torch.

    location  The interface. Start here.
    parsing   `location_of`, which picks the implementation for a path or a URL.
    local     `LocalPath`, the implementation for a file system.
    cloud     `CloudPath`, the implementation for S3, GCS and Azure.
    buckets   Makes a `CloudPath`'s requests, with retries and clear errors.
    settings  Finds the keys, endpoint and proxy for a request.
    s3        The few S3 requests that obstore cannot make.
    access    Which files a volume opens for a client.
    reading   Reads the pieces of a load, and computes their checksums.
    writing   Writes the batches of a save in order, from an event loop.
"""

from .location import Info, Location, for_each
from .parsing import location_of

__all__ = ["Info", "Location", "for_each", "location_of"]
