"""Throwaway certificates for Monarch's own TLS, and Python's `ssl` as a peer for ours."""

import ipaddress
import ssl
import subprocess
import tempfile
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from meshstore_core.net import tls

_NEW = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"


def make_certificates(folder: Path, *hosts: str) -> dict[str, str]:
    """Make an authority, and one certificate from it that all of `hosts` may use.

    Args:
        folder: An existing folder, for the files.
        hosts: IP addresses or names.

    Returns:
        The environment variables that give a process these certificates.

    Raises:
        FileNotFoundError: `openssl` is not installed.
    """
    names = ",".join(map(_alternative_name, hosts))
    for rest in (
        "-subj /CN=authority -keyout ca.key -out CA -addext keyUsage=keyCertSign",
        "-subj /CN=host -keyout KEY -out CERT -CA CA -CAkey ca.key "
        f"-addext basicConstraints=CA:FALSE -addext subjectAltName={names}",
    ):
        subprocess.run(f"{_NEW} {rest}".split(), cwd=folder, check=True, capture_output=True)
    return {f"HYPERACTOR_TLS_{part}": str(folder / part) for part in ("CA", "CERT", "KEY")}


def _alternative_name(host: str) -> str:
    try:
        return f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        return f"DNS:{host}"


def python_context(secret: bytes, is_server: bool = False) -> ssl.SSLContext:
    """A context of Python's own `ssl` that shows the secret's certificate, and trusts no other."""
    certificate, key = tls.identity(secret)
    public = certificate.public_bytes(Encoding.PEM)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=public.decode())
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(public + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        context.load_cert_chain(file.name)
    return context
