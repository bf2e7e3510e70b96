"""What `/metrics` shows. A request costs a few additions here, where prometheus_client would take a lock for each."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from radixlib import Router
from radixlib.integrations.prometheus import RouterCollector
from radixlib.serve._messages import Reply
from radixlib.serve._requests.record import Record

PREFIX = "radixlib_serve_"
MAX_SERIES = 1024  # pairs of a model and a tenant, and tenants
OTHER = "other"
WAITS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
HISTOGRAMS = {
    "request_duration_seconds": ("From a request's arrival to its end.", (*WAITS, 1800)),
    "first_token_seconds": ("From a request's arrival to its stream's first token, with queueing and retries.", WAITS),
    "time_per_token_seconds": (
        "A stream's mean time for each token after the first.",
        (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1),
    ),
    "queue_wait_seconds": ("The time for which a request was held in the queue.", (0.001, *WAITS, 1800)),
}
COUNTERS = {
    "prompt_tokens": "Of answered requests, by the engine's count or else the router's.",
    "cached_tokens": "Of those, the hits, by the engine's count or else the router's.",
    "output_tokens": "By the engine's count, or else a stream's events.",
    "retries": "Attempts after a request's first.",
}


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Series:
    """Of one model and tenant."""

    def __init__(self) -> None:
        self.histograms = [Histogram(bounds) for _, bounds in HISTOGRAMS.values()]
        self.duration, self.first_token, self.time_per_token, self.queue_wait = self.histograms
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.retries = 0


class Metrics(Collector):
    def __init__(self, router: Router) -> None:
        self._series: dict[tuple[str, str], Series] = {}
        self._requests: Counter[tuple[str, int, str]] = Counter()
        self._tenants: set[str] = set()
        self._readings: list[tuple[str, str, Callable[[], float]]] = []
        self.registry = CollectorRegistry()
        self.registry.register(RouterCollector(router))
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def add_reading(self, name: str, text: str, read: Callable[[], float]) -> None:
        """A counter if `name` ends in `_total`, and else a gauge."""
        self._readings.append((name, text, read))

    def note_first_token(self, record: Record, seconds: float) -> None:
        """At once, since an answer may go on for minutes."""
        self._series_of(record).first_token.observe(seconds)

    def note_end(self, record: Record) -> None:
        if len(self._tenants) < MAX_SERIES:
            self._tenants.add(record.tenant)
        self._requests[record.path, record.status, record.tenant if record.tenant in self._tenants else OTHER] += 1
        if (route := record.route) is None and record.queue_wait is None:
            return
        series = self._series_of(record)
        series.duration.observe(record.duration)
        series.retries += max(record.attempts - 1, 0)
        if record.queue_wait is not None:
            series.queue_wait.observe(record.queue_wait)
        if route is None or not record.has_answer:
            return
        output_tokens = record.output_tokens or record.estimated_output_tokens or 0
        series.output_tokens += output_tokens
        series.prompt_tokens += (prompt_tokens := record.prompt_tokens or route.num_tokens)
        cached_tokens = route.cached_tokens if record.cached_tokens is None else record.cached_tokens
        series.cached_tokens += min(route.matched_tokens if cached_tokens is None else cached_tokens, prompt_tokens)
        if record.first_token is not None and output_tokens > 1:
            series.time_per_token.observe((record.duration - record.first_token) / (output_tokens - 1))

    async def page(self) -> Reply:
        """In a thread, since that takes half a second for a thousand workers."""
        text = await asyncio.to_thread(generate_latest, self.registry)
        return Reply(200, [("Content-Type", CONTENT_TYPE_LATEST)], text)

    def collect(self) -> Iterator[Metric]:
        for name, text, read in self._readings:
            kind = "counter" if name.endswith("_total") else "gauge"
            metric = Metric(PREFIX + name.removesuffix("_total"), text, kind)
            metric.add_sample(PREFIX + name, {}, read())
            yield metric
        metric = Metric(f"{PREFIX}requests", "Requests that have ended.", "counter")
        for (path, status, tenant), count in self._requests.copy().items():
            metric.add_sample(f"{metric.name}_total", labels_of(path=path, status=str(status), tenant=tenant), count)
        yield metric

        rows = [(labels_of(model=model, tenant=tenant), one) for (model, tenant), one in self._series.copy().items()]
        for name, text in COUNTERS.items():
            metric = Metric(PREFIX + name, text, "counter")
            for labels, series in rows:
                metric.add_sample(f"{metric.name}_total", labels, getattr(series, name))
            yield metric
        for place, (name, (text, _)) in enumerate(HISTOGRAMS.items()):
            metric = Metric(PREFIX + name, text, "histogram")
            for labels, series in rows:
                add_samples(metric, labels, series.histograms[place])
            yield metric

    def _series_of(self, record: Record) -> Series:
        key = record.model or OTHER, record.tenant
        if (series := self._series.get(key)) is None:
            series = self._series.setdefault(key if len(self._series) < MAX_SERIES else (OTHER, OTHER), Series())
        return series


def labels_of(**labels: str) -> dict[str, str]:
    return {name: value for name, value in labels.items() if value}


def add_samples(metric: Metric, labels: dict[str, str], histogram: Histogram) -> None:
    counts = list(accumulate(histogram.counts))
    for bound, count in zip([*map(floatToGoString, histogram.bounds), "+Inf"], counts, strict=True):
        metric.add_sample(f"{metric.name}_bucket", labels | {"le": bound}, count)
    metric.add_sample(f"{metric.name}_count", labels, counts[-1])
    metric.add_sample(f"{metric.name}_sum", labels, histogram.total)
