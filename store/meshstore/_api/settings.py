"""Argument checks shared by `initialize`, `initialize_spmd` and `meshstore serve`."""

import os
from collections.abc import Callable
from importlib.util import find_spec

import cloudpickle

from meshstore._arguments import check_count, check_port, check_seconds, parse_size
from meshstore._process import can_use_monarch
from meshstore.strategy import ControllerStorageVolumes, TorchStoreStrategy
from meshstore_core.errors import InvalidTypeError, InvalidValueError, UnavailableError
from meshstore_core.messages.records import OwnChoices, Settings

MAX_TIMEOUT = 1e6

# Each of Monarch's variables holds a path or the PEM text. Without it, Monarch reads this file.
_MONARCH_CERTIFICATES = {
    "HYPERACTOR_TLS_CA": "/etc/hyperactor/tls/ca.crt",
    "HYPERACTOR_TLS_CERT": "/etc/hyperactor/tls/tls.crt",
    "HYPERACTOR_TLS_KEY": "/etc/hyperactor/tls/tls.key",
}


def custom_volume_id(strategy: TorchStoreStrategy) -> Callable[[], object] | None:
    """The function that names each volume, if the user's own strategy matches clients by id."""
    return strategy.get_volume_id if strategy._has_custom_ids() else None


def own_choices(strategy: TorchStoreStrategy, allow_pickle: object) -> OwnChoices:
    """Return what the processes of the job that starts a store know, and others are not told."""
    custom = cloudpickle.dumps(strategy) if strategy._has_custom_ids() else b""
    return OwnChoices(checked_allow_pickle(allow_pickle), custom)


def checked_allow_pickle(allow_pickle: object) -> bool:
    if not isinstance(allow_pickle, bool):
        raise InvalidTypeError(f"allow_pickle must be True or False, got {allow_pickle!r}")
    return allow_pickle


def checked_settings(
    strategy: object,
    capacity: int | str | None,
    reserve: int | str,
    replicas: int,
    metrics_port: int | None,
) -> Settings:
    """Check the caller's arguments, and pack them for the controller and for every client."""
    if not isinstance(strategy, TorchStoreStrategy):
        raise InvalidTypeError(
            f"strategy must be an instance such as ts.LocalRankStrategy(), got {strategy!r}"
        )
    limit = None if capacity is None else parse_size("capacity", capacity)
    if limit == 0:
        raise InvalidValueError("capacity must be more than 0 bytes")
    return Settings(
        capacity=limit,
        reserve=parse_size("reserve", reserve),
        replicas=check_count("replicas", replicas),
        metrics_port=None if metrics_port is None else _checked_metrics_port(metrics_port),
        metrics_name_keys=os.environ.get("MESHSTORE_METRICS_KEYS") == "1",
        transport=strategy.default_transport_type.value,
        puts_to_first_volume=isinstance(strategy, ControllerStorageVolumes),
    )


def _checked_metrics_port(port: object) -> int:
    number = check_port("metrics_port", port, least=1)
    if find_spec("prometheus_client") is None:
        raise InvalidValueError(
            "metrics_port needs the package prometheus-client; run: pip install prometheus-client"
        )
    return number


def checked_timeout(timeout: object) -> float:
    seconds = check_seconds("timeout", timeout)
    if not seconds:
        raise InvalidValueError("timeout must be more than 0 seconds")
    return min(seconds, MAX_TIMEOUT)


def check_can_start() -> None:
    if not can_use_monarch():
        raise UnavailableError(
            "a forked process cannot start a store; start it in the parent process, before forking"
        )


def check_monarch_scheme(scheme: str) -> None:
    """Raise if Monarch lacks the certificates for `scheme`, where it would start and then hang."""
    if scheme != "tls":
        return
    for variable, default in _MONARCH_CERTIFICATES.items():
        given = os.environ.get(variable) or default
        if "-----BEGIN" not in given and not os.access(given, os.R_OK):
            # The value is not shown, as it may be a mangled key.
            raise InvalidValueError(f"Monarch's tls needs {variable} to name a readable PEM file")
