"""Serves Prometheus metrics, if the store was started with `metrics_port`."""

import asyncio
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from meshstore_core.messages.records import VolumeUsage

from ..catalog.catalog import Catalog
from .monitor import VolumeMonitor

SCRAPE_SECONDS = 10.0

_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
_VOLUME_GAUGES = {
    "capacity": "The most that a volume may hold",
    "used_bytes": "Stored in a volume",
    "cached_bytes": "Other hosts' bytes in a volume",
    "reserved_bytes": "Memory that a volume holds, used or warm",
}
_VOLUME_COUNTERS = {
    "written_bytes": "Put into a volume",
    "read_bytes": "Read from a volume",
    "sent_bytes": "Sent by a volume other than through shared memory",
    "received_bytes": "Received by a volume other than through shared memory",
}


class Metrics(Collector):
    def __init__(self, catalog: Catalog, monitor: VolumeMonitor, restarts: int) -> None:
        self._catalog = catalog
        self._monitor = monitor
        self._restarts = restarts
        self._loop = asyncio.get_running_loop()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._seconds = Histogram(
            "meshstore_call_seconds",
            "Of puts and gets, as their clients timed them",
            ["call"],
            buckets=_BUCKETS,
            registry=self._registry,
        )

    def serve(self, ip: str, port: int) -> None:
        start_http_server(port, ip, self._registry)

    def observe(self, call: str, seconds: float) -> None:
        self._seconds.labels(call).observe(seconds)

    def collect(self) -> list[Metric]:
        """Called on the HTTP server's thread. The catalog is read on the controller's loop."""
        return asyncio.run_coroutine_threadsafe(self._gather(), self._loop).result(SCRAPE_SECONDS)

    async def _gather(self) -> list[Metric]:
        volumes, catalog = await self._monitor.usage(), self._catalog
        keys = catalog.keys.values()
        gauges = {
            "keys": ("Keys with a complete version", sum(1 for key in keys if key.versions)),
            "versions": ("Complete versions that are kept", sum(len(key.versions) for key in keys)),
            "pending_versions": ("Versions that wait for parts", sum(len(k.pending) for k in keys)),
            "volumes_up": ("Volumes that answer", len(volumes)),
            "volumes_down": ("Volumes that are silent", len(self._monitor.down)),
        }
        counters = {
            "versions_published": ("Versions that have appeared", catalog.published),
            "puts_failed": ("Numbered puts that failed, or whose writer died", catalog.failures),
            "volumes_lost": ("Volumes that have died", catalog.extent_table.losses),
            "controller_restarts": ("Controllers that have died", self._restarts),
        }
        return [
            *(GaugeMetricFamily(f"meshstore_{name}", *each) for name, each in gauges.items()),
            *(CounterMetricFamily(f"meshstore_{name}", *each) for name, each in counters.items()),
            *_by_volume(GaugeMetricFamily, _VOLUME_GAUGES, volumes),
            *_by_volume(CounterMetricFamily, _VOLUME_COUNTERS, volumes),
        ]


def _by_volume(
    family: type[GaugeMetricFamily | CounterMetricFamily],
    fields: dict[str, str],
    volumes: list[VolumeUsage],
) -> Iterator[Metric]:
    for field, meaning in fields.items():
        name = f"meshstore_volume_{field.removesuffix('_bytes')}_bytes"
        metric = family(name, meaning, labels=["volume", "host"])
        for volume in volumes:
            metric.add_metric([str(volume.rank), volume.host], getattr(volume, field))
        yield metric
