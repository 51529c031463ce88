"""Serving a node's totals to Prometheus. Importing this needs the extra `metrics`."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from ckptd.daemon.node import Node


def serve_metrics(node: Node, host: str, port: int) -> None:
    REGISTRY.register(_NodeCollector(node))
    start_http_server(port, host)


class _NodeCollector(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        totals = self._node.totals
        saves = CounterMetricFamily(
            "ckptd_saves", "Saves that have ended, once for each rank.", labels=["outcome"]
        )
        saves.add_metric(["committed"], totals.committed)
        saves.add_metric(["failed"], totals.failed)
        yield saves
        yield SummaryMetricFamily(
            "ckptd_save_seconds", "From first part to commit.", totals.committed, totals.seconds
        )
        yield CounterMetricFamily(
            "ckptd_committed_bytes", "Bytes of shards in committed saves.", totals.nbytes
        )
        for name, meaning, value in [
            ("last_commit_timestamp_seconds", "When a save last committed.", totals.last_commit),
            ("saves_in_flight", "Saves yet to end, once for each rank.", len(self._node.jobs)),
            ("kept_bytes", "Memory kept for restarted trainers.", self._node.keeper.nbytes()),
        ]:
            yield GaugeMetricFamily(f"ckptd_{name}", meaning, value)
