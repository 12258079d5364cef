"""Mutual TLS 1.3 between hosts, keyed by the store's secret.

Python's TLS libraries lack pre-shared keys. So every process derives the same key and the same
self-signed certificate from the secret, shows that certificate, and trusts no other. A peer passes
the handshake only if it has the secret. The traffic keys come from the handshake's own exchange, so
a secret that leaks later does not open a recording.

Whether a store uses TLS is decided where it starts, and is part of its address. Nothing is
negotiated, so nobody on the path can turn it off. Unix sockets stay within one kernel, and are not
encrypted. The libraries are imported on first use, as a store on one host does not need them.
"""

import os
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from ..errors import InvalidValueError

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from OpenSSL import SSL

VARIABLE = "MESHSTORE_ENCRYPT"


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
def context(secret: bytes) -> "SSL.Context":
    """Return the context for both ends of the connections of the store that has this secret."""
    from OpenSSL import SSL, crypto

    certificate, key = identity(secret)
    made = SSL.Context(SSL.TLS_METHOD)
    made.set_min_proto_version(SSL.TLS1_3_VERSION)
    made.use_certificate(certificate)
    made.use_privatekey(key)
    # No host name is checked. The handshake in `frames.py` tells which process the peer is.
    made.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
    trusted = made.get_cert_store()
    assert trusted is not None
    trusted.add_cert(crypto.X509.from_cryptography(certificate))
    made.set_options(SSL.OP_NO_TICKET)  # no session is ever resumed
    made.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    return made


def identity(secret: bytes) -> tuple["x509.Certificate", "Ed25519PrivateKey"]:
    """Return a store's certificate and its key. They are the same in every process."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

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
    return builder.sign(key, None), key
