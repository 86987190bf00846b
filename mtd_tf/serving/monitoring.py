"""What a server shows its operator: Prometheus metrics, and a log line for each refusal. Neither holds an input."""

import random
import time
from collections import Counter as Tally
from collections import deque
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from mtd_tf.core.progress import log

METRICS_PATH, HEALTH_PATH = "/monitoring/prometheus/metrics", "/healthz"
# The message that the caller gets may quote the request, so the log has only these words.
_REASONS = {
    400: "bad request",
    404: "no such path, model or version",
    408: "sent too slowly",
    413: "too large",
    415: "unknown encoding",
    429: "probing",
    500: "server error",
    502: "upstream failed",
    503: "unavailable",
    504: "upstream timed out",
}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_DISSENT_REQUESTS, _DISSENT_SECONDS, _DISSENT_NOISE = 200, 60, 5
_PROBING_SECONDS = 10
_MOST_LABELS = 1000


class Monitor:
    """One server's metrics. Use it from the server's event loop.

    A caller may be able to read the metrics, so whatever depends on the voters' dissent is published late, in batches.
    """

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "mtd_tf", registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, (), "mtd_tf", registry=registry)

        self._requests = counter("requests", "Requests, by call and HTTP status.", "call", "status")
        self._errors = counter("errors", "Requests that were refused or failed.", "reason")
        self._answers = counter("answers", "Rows that were answered, by class.", "label")
        self._probing = counter("probing", "Times that probing was noticed.", "by")
        self.rotations = counter("rotations", "Rotations that probing led to.", "result")
        self.version = gauge("version", "The live version, or 0.")
        self.watching = gauge("watching", "1 if the live version is watched for probing.")
        self._dissent = gauge(
            "dissent_share", "How often the voters disagreed in the last batch, with noise."
        )
        self._seconds = Histogram(
            "request_seconds", "Time to answer.", ["call"], "mtd_tf", registry=registry, buckets=_BUCKETS
        )
        # A series that starts at 1 shows no increase, so an alert on it would miss the first event.
        for reason in _REASONS.values():
            self._errors.labels(reason)
        self._unpublished: deque[str] = deque()
        for by in ("caller", "crowd", "copies"):
            self._probing.labels(by)
        self._dissent.set(float("nan"))
        self._labels: set[str] = set()
        self._dissent_sum, self._dissent_count = 0.0, 0
        self._dissent_since = self._probing_since = time.monotonic()

    def record_request(self, caller: str, call: str, status: int, seconds: float) -> None:
        self._requests.labels(call, status).inc()
        self._seconds.labels(call).observe(seconds)
        if status >= 400:
            reason = _REASONS.get(status, _REASONS[400])
            self._errors.labels(reason).inc()
            log.warning("Refused a request from %s: %d, %s (call: %s).", caller, status, reason, call)

    def record_answers(self, labels: Iterable[str]) -> None:
        for label, count in Tally(labels).items():
            if len(self._labels) < _MOST_LABELS:
                self._labels.add(label)
            self._answers.labels(label if label in self._labels else "(other)").inc(count)

    def record_dissent(self, share: float) -> None:
        """A request counts once however many rows it has, so that none can stand out from the noise."""
        self._dissent_sum += share
        self._dissent_count += 1

    def record_probing(self, by: str) -> None:
        """Any thread may call this."""
        self._unpublished.append(by)

    def publish_batches(self) -> None:
        """Call it on a timer, so that no request decides when a figure changes."""
        now = time.monotonic()
        if now - self._probing_since >= _PROBING_SECONDS:
            while self._unpublished:
                self._probing.labels(self._unpublished.popleft()).inc()
            self._probing_since = now
        if now - self._dissent_since >= _DISSENT_SECONDS and self._dissent_count >= _DISSENT_REQUESTS:
            # Without Laplace noise, a caller could fill the batch with easy inputs and read off the one that is not.
            draw = random.SystemRandom().expovariate
            noisy = self._dissent_sum + _DISSENT_NOISE * (draw(1) - draw(1))
            self._dissent.set(round(min(max(noisy / self._dissent_count, 0), 1), 2))
            self._dissent_sum, self._dissent_count, self._dissent_since = 0.0, 0, now

    def page(self) -> bytes:
        return generate_latest(self._registry)
