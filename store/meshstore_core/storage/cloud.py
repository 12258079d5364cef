"""Implements `Location` for object storage, through obstore.

A folder is only a prefix of names, so it exists as long as some object has that prefix. An object
appears all at once, when its upload finishes.

A request may be repeated after it has taken effect, when only its reply was lost. That is harmless
for most. But a conditional write, or the last request of an upload, then fails because of its own
success. So those leave a random id in the object's metadata, by which they recognise it.
"""

import contextlib
import errno
import importlib
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import InvalidValueError
from ..messages.files import CloudSettings
from . import s3
from .buckets import FIRST_PAUSE, Bucket, FinalError, uploading_client
from .location import FileWriter, Info, Location

PART_BYTES = 8 << 20
MAX_PARTS = 9000  # S3 allows 10,000 in one upload
PARTS_IN_FLIGHT = 4
READ_BYTES = 1 << 20  # how much of a reply is held in memory at a time
ABORT_SECONDS = 5.0
CONFLICT_ATTEMPTS = 20
MAX_SERVER_COPY = 5 * 10**9  # S3 copies no more bytes than this in one request
WRITE_ID = "meshstorewrite"  # the name of that metadata; Azure allows no hyphen

_CLEAN_NAME = re.compile(r"(?!\.\.?$)[^\x00-\x1f\x7f]+")  # obstore can open no other


class CloudPath(Location):
    """An object, or a prefix of objects, in a bucket. Create one with `location_of`."""

    is_remote = True

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._prefix = f"{key}/" if key else ""  # of the keys in this folder
        self._text = f"{bucket.url}/{key}" if key else bucket.url

    @classmethod
    def parse(cls, scheme: str, rest: str, settings: CloudSettings | None) -> "CloudPath":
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
        try:
            importlib.import_module("obstore")
        except ImportError:
            raise InvalidValueError(
                f"{scheme}://{name} is in object storage, which needs meshstore's `cloud` extra. "
                "Run `pip install obstore`."
            ) from None
        return cls(Bucket(scheme, name, settings), "/".join(parts))

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, tuple[str, str, None]]:
        scheme, _, rest = self._text.partition("://")
        return CloudPath.parse, (scheme, rest, None)  # a pickle must not carry keys

    def __truediv__(self, name: str) -> "CloudPath":
        return CloudPath(self._bucket, self._prefix + name)

    @property
    def parent(self) -> "CloudPath":
        return CloudPath(self._bucket, self._key.rpartition("/")[0])

    def settings(self) -> CloudSettings:
        """Return what another process needs to reach it now. This may block, to fetch keys."""
        return self._bucket.settings()

    def info(self) -> Info | None:
        info = self.object_info()
        # Some tools mark a folder with an empty object. Also, only a listing reports a missing
        # bucket as such.
        if (info is None or not info.size) and (self.children() or not self._key):
            return Info("folder")
        return info

    def object_info(self) -> Info | None:
        """Like `info`, but it ignores a folder of this name, and so needs only one request."""
        if self._key:
            with contextlib.suppress(FileNotFoundError):
                return _info(self._bucket.request(lambda client: client.head(self._key)))
        return None

    def children(self) -> dict[str, Info]:
        try:
            listed = self._bucket.request(lambda client: client.list_with_delimiter(self._key))
        except OSError as error:
            if error.errno != errno.EILSEQ or self._bucket.scheme != "s3":
                raise
            listed = s3.listing(self._bucket, self._prefix)
        by_key = {file["path"]: _info(file) for file in listed["objects"]}
        by_key |= dict.fromkeys(listed["common_prefixes"], Info("folder"))
        children = {}
        for key, info in by_key.items():
            name = key[len(self._prefix) :]
            if _CLEAN_NAME.fullmatch(name):
                children[name] = info
        return children

    def names(self) -> list[str]:
        return sorted(self.children())

    def read_into(self, offset: int, buffers: Sequence[memoryview], tag: str | None = None) -> int:
        nbytes = sum(map(len, buffers))
        if not nbytes:
            return 0
        options: dict[str, object] = {"range": (offset, offset + nbytes)}
        if tag:
            options["if_match"] = tag

        def read(client: Any) -> int:
            return _fill(buffers, client.get(self._key, options=options).stream(READ_BYTES))

        try:
            return self._bucket.request(read)
        except OSError as error:
            if error.errno != errno.ERANGE:  # it starts past the end
                raise
        return 0

    def writer(self, size: int) -> FileWriter:
        return _ObjectWriter(self._bucket, self._key, size)

    def put(self, data: bytes) -> None:
        self._bucket.request(lambda client: client.put(self._key, data, use_multipart=False))

    def create(self, data: bytes) -> bool:
        if self.object_info() is not None:  # a server may ignore the condition
            return False
        return self.put_unless_changed(data, None)

    def copy_to(self, target: Location) -> None:
        """Copy this object to a place in the same bucket. The copy appears whole."""
        assert isinstance(target, CloudPath) and target._bucket.url == self._bucket.url
        info = self.object_info()
        if info is None:
            raise OSError(errno.ENOENT, f"{self} is missing")
        if info.size <= MAX_SERVER_COPY:
            try:
                self._bucket.request(lambda client: client.copy(self._key, target._key))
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

    def put_unless_changed(self, data: bytes, before: Info | None) -> bool:
        """Write the object only if `object_info` would still return `before`.

        Return whether it was written. On a server with no conditional writes, it always is.
        """
        write_id = os.urandom(16).hex()
        condition: object = "create"
        if before is not None and before.generation:
            condition = {"e_tag": before.tag, "version": before.generation}
        elif before is not None:
            condition = {"e_tag": before.tag}

        def put(client: Any, mode: object) -> None:
            attributes = {WRITE_ID: write_id}
            client.put(self._key, data, mode=mode, attributes=attributes, use_multipart=False)

        for _ in range(CONFLICT_ATTEMPTS):
            try:
                self._bucket.request(lambda client: put(client, condition))
                return True
            except OSError as error:
                if error.errno == errno.EOPNOTSUPP:
                    self._bucket.request(lambda client: put(client, "overwrite"))
                elif error.errno != errno.ESTALE:
                    raise
            present, present_id = _last_write(self._bucket, self._key)
            if present_id == write_id:
                return True
            if present != before:  # some servers keep no metadata
                return present_id is None and self._has_content(data)
            # Nothing has changed, so the refusal was for another write that was still under way.
            time.sleep(FIRST_PAUSE)
        raise OSError(errno.EBUSY, "the server keeps refusing a write whose condition holds")

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._bucket.request(lambda client: client.delete(self._key))

    def unfinished_uploads(self) -> list[s3.Upload]:
        """List the uploads below this folder, whose parts show in no other listing. S3 only."""
        if self._bucket.scheme != "s3":
            return []
        return s3.unfinished_uploads(self._bucket, self._prefix)

    def _has_content(self, data: bytes) -> bool:
        buffer = bytearray(len(data) + 1)
        with contextlib.suppress(FileNotFoundError):
            return buffer[: self.read_into(0, [memoryview(buffer)])] == data
        return False


def _fill(buffers: Sequence[memoryview], chunks: Iterable[bytes]) -> int:
    """Copy the chunks into the buffers, end to end, and return how many bytes they had."""
    unfilled, done = [buffer for buffer in reversed(buffers) if buffer], 0
    for chunk in chunks:
        arrived = memoryview(chunk)
        done += len(arrived)
        while arrived:
            into = unfilled.pop()
            size = min(len(into), len(arrived))
            into[:size], arrived = arrived[:size], arrived[size:]
            if size < len(into):
                unfilled.append(into[size:])
    return done


def _last_write(bucket: Bucket, key: str) -> tuple[Info | None, str | None]:
    """Return an object's `Info` and the id that its write left, where it has them."""
    try:
        reply = bucket.request(lambda client: client.get(key, options={"head": True}))
    except FileNotFoundError:
        return None, None
    return _info(reply.meta), reply.attributes.get(WRITE_ID)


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
        self._has_begun = False  # whether obstore has taken bytes, which cannot be offered again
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
        try:
            if size <= PART_BYTES:
                self._upload_whole(bucket, key)
            else:
                self._upload_in_parts(bucket, key, max(PART_BYTES, -(-size // MAX_PARTS)))
        except OSError as error:
            self._end(error)
        else:
            self._end(None)

    def _upload_whole(self, bucket: Bucket, key: str) -> None:
        data = b"".join(self._chunks())

        def put(client: Any) -> None:
            if not self._error:
                client.put(key, data, use_multipart=False)

        bucket.request(put)

    def _upload_in_parts(self, bucket: Bucket, key: str, part_bytes: int) -> None:
        write_id = os.urandom(16).hex()

        def put(client: Any) -> None:
            if self._error:
                return
            try:
                client.put(
                    key,
                    self._chunks(),
                    attributes={WRITE_ID: write_id},
                    use_multipart=True,
                    chunk_size=part_bytes,
                    max_concurrency=PARTS_IN_FLIGHT,
                )
            except Exception as error:
                # obstore has repeated all that it can, unless the reply that began it was cut.
                if self._has_begun or "response body" not in str(error):
                    raise FinalError from error
                raise

        try:
            bucket.request(put, uploading_client)
        except OSError:
            if not self._is_complete or _last_write(bucket, key)[1] != write_id:
                raise

    def _chunks(self) -> Iterator[bytes]:
        self._has_begun = True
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
