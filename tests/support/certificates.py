"""Throwaway certificates for Monarch's own TLS, made by the `openssl` command."""

import ipaddress
import subprocess
from pathlib import Path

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
