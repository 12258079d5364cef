"""Mutual TLS 1.3 between hosts, keyed by the store's secret.

Python has no pre-shared keys before 3.13. So every process derives the same key and the same
self-signed certificate from the secret, shows that certificate, and trusts no other. A peer passes
the handshake only if it has the secret. The traffic keys come from the handshake's own exchange, so
a secret that leaks later does not open a recording.

Whether a store uses TLS is decided where it starts, and is part of its address. Nothing is
negotiated, so nobody on the path can turn it off. Unix sockets stay within one kernel, and are not
encrypted. `cryptography` is imported on first use, as a store on one host does not need it.
"""

import os
import ssl
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from ..errors import InvalidValueError

VARIABLE = "MESHSTORE_ENCRYPT"


class Contexts(NamedTuple):
    dialing: ssl.SSLContext
    serving: ssl.SSLContext


def is_wanted() -> bool:
    """Whether a store that this process starts is to encrypt between hosts."""
    setting = os.environ.get(VARIABLE, "").strip()
    if setting not in ("", "0", "1"):
        raise InvalidValueError(f"{VARIABLE} must be 0 or 1, got {setting!r}")
    return setting != "0"


def derived_key(secret: bytes, purpose: bytes) -> bytes:
    """Return 32 bytes that follow from a secret, and tell nothing of it or of its other keys."""
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return HKDF(SHA256(), 32, salt=None, info=b"meshstore " + purpose).derive(secret)


@lru_cache(maxsize=16)
def contexts(secret: bytes) -> Contexts:
    """Return the contexts for both ends of the connections of the store that has this secret."""
    certificate, key = _identity(secret)
    both = Contexts(
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    )
    both.dialing.check_hostname = False  # the handshake in `frames.py` checks which process it is
    both.serving.num_tickets = 0  # no session is ever resumed
    # `ssl` reads a key only from a path. This one is memory, which no other user can open.
    with open(os.memfd_create("key"), "wb", buffering=0) as file:
        file.write(certificate + key)
        for context in both:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=certificate.decode())
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return both


def _identity(secret: bytes) -> tuple[bytes, bytes]:
    """Return a store's certificate and its key, as PEM. They are the same in every process."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.from_private_bytes(derived_key(secret, b"tls"))
    name = x509.Name.from_rfc4514_string("CN=meshstore")
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        # It is valid whatever a host's clock says. It ends with its store, as the secret does.
        not_valid_before=datetime(1950, 1, 1),
        not_valid_after=datetime(9999, 12, 31),
    )
    return (
        builder.sign(key, None).public_bytes(Encoding.PEM),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )
