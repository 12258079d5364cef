"""Checks on the ways to start a store: `initialize`, `initialize_spmd` and `meshstore serve`."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec

import cloudpickle

from meshstore_core.errors import InvalidTypeError, InvalidValueError, UnavailableError
from meshstore_core.messages.records import Settings
from meshstore_core.net import tls

from .._arguments import check_count, check_port, check_seconds, parse_size
from .._process import can_use_monarch
from ..strategy import TorchStoreStrategy

MAX_TIMEOUT = 1e6


def custom_volume_id(strategy: TorchStoreStrategy) -> Callable[[], object] | None:
    is_custom = strategy._overrides("get_volume_id") or strategy._overrides("get_client_id")
    return strategy.get_volume_id if is_custom else None


def checked_settings(
    strategy: object,
    capacity: int | str | None,
    reserve: int | str,
    replicas: int,
    metrics_port: int | None,
) -> Settings:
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
        transport=strategy.default_transport_type.value,
        strategy=cloudpickle.dumps(strategy),
    )


def _checked_metrics_port(port: object) -> int:
    number = check_port("metrics_port", port, least=1)
    if find_spec("prometheus_client") is None:
        raise InvalidValueError(
            "metrics_port needs the metrics extra: pip install prometheus-client"
        )
    return number


def checked_timeout(timeout: object) -> float:
    seconds = check_seconds("timeout", timeout)
    if not seconds:
        raise InvalidValueError("timeout must be more than 0 seconds")
    return min(seconds, MAX_TIMEOUT)


def check_can_start() -> None:
    if not can_use_monarch():
        raise UnavailableError("a forked process cannot start a store; do it in the parent")


def check_monarch_scheme(scheme: str) -> None:
    """Before Monarch is opened to the network."""
    if scheme == "tls":
        tls.contexts()  # Monarch starts without certificates, and calls then go unanswered
    elif scheme == "tcp" and tls.is_on():
        warnings.warn(
            "this process has TLS certificates, but Monarch is opened over tcp, where anyone who "
            "reaches it can run code; use tls",
            RuntimeWarning,
            2,
        )
