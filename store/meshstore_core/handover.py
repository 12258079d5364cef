"""Passes a store's address, and so its secret, over a channel that others may be reading.

Such channels are torch's rendezvous, a process group and Monarch's `tcp`. The recipient makes a key
pair and sends the public half. The sender seals the address for it, by HPKE (RFC 9180). That stops
whoever only reads the channel. Whoever can also write to it could send a key of their own.

A *job secret*, which both sides have from their environment, stops that too. The address is then
sealed under that secret by AES-GCM, and the public key only makes each message fit one recipient.
Monarch's channels use none: whoever can write to those can run code in the job anyway.
"""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import msgpack

from .errors import InvalidValueError
from .messages.records import Address
from .net.tls import derived_key

VARIABLE = "MESHSTORE_SECRET"
FILE_VARIABLE = "MESHSTORE_SECRET_FILE"
MIN_SECRET_BYTES = 32

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_NONCE_BYTES = 12


class Recipient:
    """Makes a new key pair. Send `public_key` to a process that has the address."""

    def __init__(self, job_secret: bytes | None = None) -> None:
        self._job_secret = job_secret
        self._key = X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def open(self, sealed: bytes) -> Address:
        try:
            if self._job_secret is None:
                encoded = _SUITE.decrypt(sealed, self._key)
            else:
                nonce, body = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
                encoded = _cipher(self._job_secret).decrypt(nonce, body, self.public_key)
        except (InvalidTag, ValueError):
            raise InvalidValueError(
                "the store's address was not sealed for this process. Either somebody changed it "
                f"on the way, or the ranks differ in {VARIABLE} or {FILE_VARIABLE}; give all of "
                "them the same."
            ) from None
        return msgpack.decode(encoded, type=Address)


def seal(address: Address, public_key: bytes, job_secret: bytes | None = None) -> bytes:
    """Return an address in a form that only the `Recipient` with this public key can open."""
    encoded = msgpack.encode(address)
    if job_secret is None:
        return _SUITE.encrypt(encoded, X25519PublicKey.from_public_bytes(public_key))
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + _cipher(job_secret).encrypt(nonce, encoded, public_key)


def job_secret() -> bytes | None:
    """Return the job secret from the environment, or from the file that it names, if any."""
    text, path = os.environ.get(VARIABLE), os.environ.get(FILE_VARIABLE)
    if text is not None and path is not None:
        raise InvalidValueError(f"set {VARIABLE} or {FILE_VARIABLE}, not both")
    if path is not None:
        secret = _read_private(path).strip()
    elif text is not None:
        secret = os.fsencode(text).strip()
    else:
        return None
    if len(secret) < MIN_SECRET_BYTES:
        raise InvalidValueError(
            f"the secret in {VARIABLE if path is None else FILE_VARIABLE} must have at least "
            f"{MIN_SECRET_BYTES} random characters; make one with `openssl rand -hex 32`"
        )
    return secret


def _read_private(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise InvalidValueError(
                    f"other users may open {path}, which {FILE_VARIABLE} names; write a new secret "
                    "to a file of mode 0600"
                )
            return file.read()
    except OSError as error:  # the value is not shown, as it may be the secret itself
        raise InvalidValueError(
            f"{FILE_VARIABLE} must name a readable file ({error.strerror})"
        ) from None


def _cipher(job_secret: bytes) -> AESGCM:
    return AESGCM(derived_key(job_secret, b"handover"))
