"""Prometheus metrics. Those of the engine and the queue are read when scraped, and cost a request nothing."""

from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from onepass.server.admission import Admission
from onepass.server.service import Service

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics(Collector):
    def __init__(self, service: Service, admission: Admission) -> None:
        self._service, self._admission = service, admission
        self._registry = registry = CollectorRegistry()
        requests = Counter("onepass_requests", "Responses", ["endpoint", "status"], registry=registry)
        durations = Histogram(
            "onepass_request_duration_seconds", "Time to a response", ["endpoint"], registry=registry, buckets=BUCKETS
        )
        self._queue = Histogram(
            "onepass_queue_duration_seconds", "Time from planning to the first pass", registry=registry, buckets=BUCKETS
        )
        self._series = cache(lambda endpoint, status: (requests.labels(endpoint, status), durations.labels(endpoint)))
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, endpoint: str, status: int, seconds: float, queued: float | None) -> None:
        requests, durations = self._series(endpoint, status)
        requests.inc()
        durations.observe(seconds)
        if queued is not None:
            self._queue.observe(queued)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("onepass_ready", "1 while requests are taken", self._service.status == "ready")
        yield GaugeMetricFamily("onepass_live", "0 once the engine is dead", not self._service.failure)
        for unit, amount in self._admission.held.items():
            yield GaugeMetricFamily(f"onepass_queued_{unit}", f"The {unit} in progress", amount)
        if not (model := self._service.model):
            return
        facts = {"name": model.name, "device": str(model.device), "path": "tuned" if model.tuned else "plain"}
        yield InfoMetricFamily("onepass_model", "What is served", facts)
        yield CounterMetricFamily("onepass_passes", "Forward passes", model.scheduler.passes)
        yield CounterMetricFamily("onepass_pass_tokens", "Tokens in forward passes", model.scheduler.tokens)
        for name, store in (("tower", model.engine.tower_cache), ("prefix", model.engine.prefix_cache)):
            yield CounterMetricFamily(f"onepass_{name}_cache_hits", "Look-ups that found an entry", store.hits)
            yield CounterMetricFamily(f"onepass_{name}_cache_misses", "Look-ups that found none", store.misses)
            yield GaugeMetricFamily(f"onepass_{name}_cache_bytes", "Memory of its entries", store.nbytes)
