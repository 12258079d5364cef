"""Implements `Location` for object storage, through obstore.

A folder is only a prefix of names, so it exists as long as some object has that prefix. An object
appears all at once, when its upload finishes. obstore retries requests after transient errors.
"""

import contextlib
import errno
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import InvalidValueError
from .buckets import Bucket, own_settings
from .location import FileWriter, Info, Location

PART_BYTES = 8 << 20
MAX_PARTS = 9000  # S3 allows 10,000 in one upload
PARTS_IN_FLIGHT = 4
READ_BYTES = 1 << 20  # how much of a reply is held in memory at a time
ABORT_SECONDS = 5.0
MAX_SERVER_COPY = 5 * 10**9  # S3 copies no more bytes than this in one request

# The metadata in which a write leaves a random id, to recognise its object after a lost reply.
WRITE_ID = "meshstorewrite"


class CloudPath(Location):
    """An object, or a prefix of objects, in a bucket. Create one with `Location.of`."""

    is_remote = True

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._text = f"{bucket.url}/{key}" if key else bucket.url

    @classmethod
    def parse(cls, scheme: str, rest: str, settings: Mapping[str, str] | None) -> "CloudPath":
        """Parse the part of a URL after "://". Without `settings`, use this process's own."""
        name, *parts = rest.rstrip("/").split("/")
        if "@" in rest.partition("/")[0] or ":" in name or "?" in rest:  # may be secret
            raise InvalidValueError(
                f"this {scheme}:// URL contains credentials, a port or a query. Write it as "
                f"{scheme}://BUCKET/PATH, and set the keys and the endpoint in the environment."
            )
        is_name = rest.isprintable() and {"", ".", ".."}.isdisjoint(parts)
        if not is_name or not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            raise InvalidValueError(
                f"{f'{scheme}://{rest}'!r} is not a valid path in a bucket. Write it as "
                f"{scheme}://BUCKET/PATH, with no part that is empty, '.' or '..'."
            )
        settings = own_settings(scheme) if settings is None else settings
        return cls(Bucket(scheme, name, settings), "/".join(parts))

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        return Location.of, (self._text,)  # a pickle must not carry keys

    def __truediv__(self, name: str) -> "CloudPath":
        return CloudPath(self._bucket, f"{self._key}/{name}" if self._key else name)

    @property
    def parent(self) -> "CloudPath":
        return CloudPath(self._bucket, self._key.rpartition("/")[0])

    @property
    def settings(self) -> Mapping[str, str]:
        return self._bucket.settings

    def info(self) -> Info | None:
        found = self.object_info()
        # Some tools mark a folder with an empty object. Also, only a listing reports a missing
        # bucket as such.
        if (found is None or not found.size) and (self.children() or not self._key):
            return Info("folder")
        return found

    def object_info(self) -> Info | None:
        """Like `info`, but it ignores a folder of this name, and so needs only one request."""
        if self._key:
            with contextlib.suppress(FileNotFoundError), self._bucket.errors():
                return _info(self._bucket.client.head(self._key))
        return None

    def children(self) -> dict[str, Info]:
        with self._bucket.errors():
            listed = self._bucket.client.list_with_delimiter(self._key or None)
        found = {each["path"]: _info(each) for each in listed["objects"]}
        found |= dict.fromkeys(listed["common_prefixes"], Info("folder"))
        return {key.rpartition("/")[2]: info for key, info in found.items() if key != self._key}

    def names(self) -> list[str]:
        return sorted(self.children())

    def read_into(self, offset: int, buffers: Sequence[memoryview], tag: str | None = None) -> int:
        unfilled, done = [each for each in reversed(buffers) if each], 0
        if not unfilled:
            return 0
        options: dict[str, object] = {"range": (offset, offset + sum(map(len, unfilled)))}
        if tag:
            options["if_match"] = tag
        try:
            with self._bucket.errors():
                reply = self._bucket.client.get(self._key, options=options)
                for chunk in reply.stream(READ_BYTES):
                    arrived = memoryview(chunk)
                    done += len(arrived)
                    while arrived:
                        into = unfilled.pop()
                        size = min(len(into), len(arrived))
                        into[:size], arrived = arrived[:size], arrived[size:]
                        if size < len(into):
                            unfilled.append(into[size:])
        except OSError as error:
            if error.errno != errno.ERANGE:  # it starts past the end
                raise
        return done

    def writer(self, size: int) -> FileWriter:
        return _ObjectWriter(self._bucket, self._key, size)

    def put(self, data: bytes) -> None:
        self._put(data, "overwrite")

    def create(self, data: bytes) -> bool:
        if self.object_info() is not None:  # a server may ignore the condition
            return False
        write_id = os.urandom(16).hex()
        for attempt in range(3):
            try:
                self._put(data, "create", write_id)
                return True
            except OSError as error:
                if error.errno == errno.EOPNOTSUPP:
                    self._put(data, "overwrite", write_id)
                with contextlib.suppress(FileNotFoundError), self._bucket.errors():
                    reply = self._bucket.client.get(self._key, options={"head": True})
                    return bool(reply.attributes.get(WRITE_ID) == write_id)
                if error.errno == errno.EACCES or attempt == 2:
                    raise
        return False

    def copy_to(self, target: Location) -> None:
        if not isinstance(target, CloudPath) or target._bucket.url != self._bucket.url:
            raise OSError(errno.EXDEV, f"{target} is not in {self._bucket.url}")
        info = self.object_info()
        if info is None:
            raise OSError(errno.ENOENT, f"{self} is missing")
        if info.size <= MAX_SERVER_COPY:
            try:
                with self._bucket.errors():
                    self._bucket.client.copy(self._key, target._key)
                return
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:
                    raise
        self._stream_to(target, info)

    def _stream_to(self, target: "CloudPath", info: Info) -> None:
        buffer = memoryview(bytearray(PART_BYTES))
        writer = target.writer(info.size)
        try:
            for offset in range(0, info.size, len(buffer)):
                size = self.read_into(offset, [buffer], info.tag)
                writer.write(buffer[:size])
            writer.finish()
        except BaseException:
            writer.abort()
            raise

    def put_unless_changed(self, data: bytes, before: Info | None) -> None:
        """Write the object only if `object_info` would still return `before`.

        Raises:
            OSError: With ESTALE if the object has changed, and with EOPNOTSUPP if the server says
                that it has no conditional writes.
        """
        if before is None:
            return self._put(data, "create")
        generation = {"version": before.generation} if before.generation else {}
        self._put(data, {"e_tag": before.tag, **generation})

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._bucket.errors():
            self._bucket.client.delete(self._key)

    def _put(self, data: bytes, mode: object, write_id: str = "none") -> None:
        with self._bucket.errors():
            self._bucket.client.put(
                self._key, data, mode=mode, use_multipart=False, attributes={WRITE_ID: write_id}
            )


def _info(described: Mapping[str, Any]) -> Info:
    """Convert obstore's description of an object."""
    modified = described["last_modified"].timestamp()
    return Info("file", described["size"], described["e_tag"] or "", described["version"], modified)


class _ObjectWriter:
    """A `FileWriter` that feeds one call of obstore's `put`, which runs on its own thread.

    That call sends a few parts at a time and asks for more bytes only as those finish, so memory
    stays bounded. If its source raises, it tells the server to drop the parts, which is how `abort`
    works.
    """

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._changed = threading.Condition()
        self._offered: memoryview | None = None
        self._is_complete = False
        self._has_ended = False
        self._error: OSError | None = None
        self._thread = threading.Thread(
            None, self._run, "meshstore-upload", (bucket, key, size), daemon=True
        )
        self._thread.start()

    def write(self, data: memoryview) -> None:
        with self._changed:
            self._offered = data
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._offered or self._error)
            self._offered = None
        if self._error:
            raise self._error

    def finish(self) -> None:
        with self._changed:
            self._is_complete = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._has_ended or self._error)
        if self._error:
            raise self._error
        self._thread.join()

    def abort(self) -> None:
        self.interrupt()
        self._thread.join(ABORT_SECONDS)

    def interrupt(self) -> None:
        self._end(OSError(errno.ECANCELED, "the upload was cancelled"))

    def _end(self, error: OSError | None) -> None:
        with self._changed:
            if not self._has_ended:
                self._has_ended, self._error = True, error
                self._changed.notify_all()

    def _run(self, bucket: Bucket, key: str, size: int) -> None:
        part_bytes = max(PART_BYTES, -(-size // MAX_PARTS))
        try:
            with bucket.errors():
                if size <= part_bytes:
                    bucket.client.put(key, b"".join(self._chunks()), use_multipart=False)
                else:
                    options = {"chunk_size": part_bytes, "max_concurrency": PARTS_IN_FLIGHT}
                    bucket.client.put(key, self._chunks(), use_multipart=True, **options)
        except OSError as error:
            self._end(error)
        else:
            self._end(None)

    def _chunks(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._offered or self._is_complete or self._error)
                if self._error:
                    raise self._error
                if not self._offered:
                    return
                # A copy, as obstore keeps what it is given until that part has been sent.
                chunk, self._offered = bytes(self._offered[:PART_BYTES]), self._offered[PART_BYTES:]
                self._changed.notify_all()
            yield chunk
