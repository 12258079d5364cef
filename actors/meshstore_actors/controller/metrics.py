"""Serves Prometheus metrics, if the store was started with `metrics_port`.

The port admits anyone who can reach it, so no metric names a key unless the operator has asked.
"""

import asyncio
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from meshstore_core.messages.records import HolderStat, VolumeUsage

from ..catalog.catalog import Catalog
from .holders import Holders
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
_HOLDER_GAUGES = {
    "version": "The version that a {} holds, or -1",
    "held_seconds": "How long a {} has held its version",
    "behind_seconds": "How long ago the version of a {} ceased to be the newest",
}


class Metrics(Collector):
    def __init__(
        self,
        catalog: Catalog,
        monitor: VolumeMonitor,
        holders: Holders,
        restarts: int,
        names_keys: bool,
    ) -> None:
        self._holders = holders
        self._names_keys = names_keys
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
            *(GaugeMetricFamily(f"meshstore_{name}", *reading) for name, reading in gauges.items()),
            *(
                CounterMetricFamily(f"meshstore_{name}", *reading)
                for name, reading in counters.items()
            ),
            *_by_volume(GaugeMetricFamily, _VOLUME_GAUGES, volumes),
            *_by_volume(CounterMetricFamily, _VOLUME_COUNTERS, volumes),
            *self._by_holder("follower"),
            *self._by_holder("pin"),
        ]

    def _by_holder(self, kind: str) -> Iterator[Metric]:
        """Of several holders with the same labels, report the one that is longest behind."""
        by_labels: dict[tuple[str, str], HolderStat] = {}
        for holder in self._holders.stats(None):
            if holder.kind == kind:
                key = holder.key if self._names_keys else ""
                by_labels.setdefault((holder.process, key), holder)
        for field, meaning in _HOLDER_GAUGES.items():
            name = f"meshstore_{kind}_{field}"
            metric = GaugeMetricFamily(name, meaning.format(kind), labels=["process", "key"])
            for labels, holder in by_labels.items():
                value = getattr(holder, field)
                metric.add_metric(labels, -1 if value is None else value)
            yield metric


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
