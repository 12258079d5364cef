"""The schemas that the controller knows, by digest.

A schema can be large and is the same at every step, so a client sends it once and then names it by
its digest. A schema stays while a version uses it. The most recent ones stay longer, for the next
put. A client that names a forgotten one gets `UnknownSchemaError`, and sends it again.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from meshstore_core.errors import UnknownSchemaError
from meshstore_core.schema import Schema

RECENT_BYTES = 4 << 20


class SchemaTable:
    def __init__(self) -> None:
        self._by_digest: WeakValueDictionary[bytes, Schema] = WeakValueDictionary()
        self._recent: deque[Schema] = deque()
        self._recent_bytes = 0
        self._kept: list[Schema] | None = None

    def __getstate__(self) -> tuple[list[Schema], deque[Schema]]:
        return list(self._by_digest.values()), self._recent

    def __setstate__(self, state: tuple[list[Schema], deque[Schema]]) -> None:
        self._kept, self._recent = state
        self._by_digest = WeakValueDictionary({schema.digest: schema for schema in self._kept})
        self._recent_bytes = sum(map(_footprint, self._recent))

    @contextmanager
    def keeping_all(self) -> Iterator[None]:
        """Forget no schema while the journal is replayed.

        A get may have kept a schema alive when the events first happened, and gets are not
        replayed.
        """
        self._kept = list(self._by_digest.values())
        yield
        self._kept = None

    def define_all(self, definitions: list[bytes], used: set[bytes]) -> dict[bytes, Schema]:
        """Add `definitions` and return the schemas by digest. Add none if one is unknown."""
        given = set(map(Schema.digest_of, definitions))
        omitted = {digest: self[digest] for digest in used - given}
        return omitted | {schema.digest: schema for schema in map(self._define, definitions)}

    def _define(self, encoded: bytes) -> Schema:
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
        if self._kept is not None:
            self._kept.append(schema)
        self._recent.append(schema)
        self._recent_bytes += _footprint(schema)
        while self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= _footprint(self._recent.popleft())


def _footprint(schema: Schema) -> int:
    return len(schema.encoded) + 1024
