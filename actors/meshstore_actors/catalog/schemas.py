"""Schemas by digest. One stays while a version uses it, and a while longer for the next put."""

from collections import deque
from weakref import WeakValueDictionary

from ..protocol.errors import UnknownSchemaError
from ..protocol.schema import Schema

RECENT_BYTES = 4 << 20


class SchemaTable:
    def __init__(self) -> None:
        self._by_digest: WeakValueDictionary[bytes, Schema] = WeakValueDictionary()
        self._recent: deque[Schema] = deque()
        self._recent_bytes = 0

    def define(self, encoded: bytes) -> Schema:
        schema = self._by_digest.get(Schema.digest_of(encoded))
        if schema is None:
            schema = Schema.decode(encoded)
            self._by_digest[schema.digest] = schema
            self._remember(schema)
        return schema

    def __getitem__(self, digest: bytes) -> Schema:
        try:
            return self._by_digest[digest]
        except KeyError:
            raise UnknownSchemaError(digest.hex()) from None

    def _remember(self, schema: Schema) -> None:
        self._recent.append(schema)
        self._recent_bytes += _footprint(schema)
        while self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= _footprint(self._recent.popleft())


def _footprint(schema: Schema) -> int:
    return len(schema.encoded) + 1024
