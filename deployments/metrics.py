"""Metrics under vLLM's names. Each replica counts its own, and any ingress renders them all from their statuses."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast, get_args

from prometheus_client import Metric, generate_latest
from ray.serve.metrics import Gauge

from braid.api.observability.request_log import RequestCounts
from braid.deployments.http_metrics import RequestMetrics
from braid.deployments.wire import Histogram, Status
from braid.protocol import Finish, Output, Stats
from braid.workers.nvml import Reading

SECONDS = (
    *(0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0, 2560.0),
)
TOKENS = tuple(float(digit * 10**power) for power in range(6) for digit in (1, 2, 5))


class HistogramBuckets(NamedTuple):
    bounds: tuple[float, ...]
    description: str


class Scalar(NamedTuple):
    kind: str
    stat: str  # A field of Stats.
    description: str


class Sample(NamedTuple):
    family: str  # With no prefix, it is one of vLLM's.
    kind: str
    description: str
    value: float
    labels: dict[str, str] = {}
    suffix: str = ""


HISTOGRAMS = {
    "time_to_first_token_seconds": HistogramBuckets(SECONDS, "From arrival at the replica to the first output."),
    "inter_token_latency_seconds": HistogramBuckets(
        SECONDS, "Between a request's outputs, each of which may hold several tokens."
    ),
    "request_time_per_output_token_seconds": HistogramBuckets(
        SECONDS, "A request's mean time for each token after its first."
    ),
    "e2e_request_latency_seconds": HistogramBuckets(SECONDS, "From arrival at the replica to the last output."),
    "request_queue_time_seconds": HistogramBuckets(SECONDS, "From arrival to first admission."),
    "request_prefill_time_seconds": HistogramBuckets(SECONDS, "From first admission to the first output."),
    "request_decode_time_seconds": HistogramBuckets(SECONDS, "From the first output to the last."),
    "request_inference_time_seconds": HistogramBuckets(SECONDS, "From first admission to the last output."),
    "request_prompt_tokens": HistogramBuckets(TOKENS, "Prompt tokens of a request."),
    "request_generation_tokens": HistogramBuckets(TOKENS, "Tokens generated for a request."),
    "request_prefill_kv_computed_tokens": HistogramBuckets(TOKENS, "Prompt tokens of a request that were not cached."),
    "iteration_tokens_total": HistogramBuckets(TOKENS, "Rows computed in a step."),
}
SCALARS = {
    "num_requests_running": Scalar("gauge", "running", "Requests in the batch."),
    "num_requests_waiting": Scalar("gauge", "waiting", "Requests waiting for admission."),
    "kv_cache_usage_perc": Scalar("gauge", "kv_usage", "Share of the KV cache in use, from 0 to 1."),
    "prompt_tokens": Scalar("counter", "prompt_tokens", "Prompt tokens, cached or not."),
    "prompt_tokens_cached": Scalar("counter", "cached_tokens", "Prompt tokens that were cached."),
    "generation_tokens": Scalar("counter", "generated_tokens", "Tokens generated."),
    "num_preemptions": Scalar("counter", "preemptions", "Requests sent back to wait for lack of KV cache."),
    "prefix_cache_queries": Scalar("counter", "prompt_tokens", "Tokens looked up in the prefix cache."),
    "prefix_cache_hits": Scalar("counter", "cached_tokens", "Tokens found in the prefix cache."),
    "spec_decode_num_drafts": Scalar("counter", "drafts", "Verifications: one for each request in each step."),
    "spec_decode_num_draft_tokens": Scalar("counter", "draft_tokens", "Draft tokens verified."),
    "braid:num_requests_blocked": Scalar(
        "gauge", "blocked", "Waiting requests for which the KV cache has no room yet."
    ),
    "braid:kv_offloaded_tokens": Scalar("counter", "offloaded_tokens", "Tokens whose KV was copied to host memory."),
    "braid:kv_restored_tokens": Scalar("counter", "restored_tokens", "Tokens whose KV returned from host memory."),
}
GPU = {
    "memory_used_bytes": "Memory in use on a rank's card.",
    "memory_total_bytes": "Memory of a rank's card.",
    "utilization": "Share of the time in which a kernel ran on a rank's card, from 0 to 1.",
    "power_watts": "Power that a rank's card draws.",
}
RAY_EXPORT_S = 5.0


@dataclass
class Timeline:
    """One request's sizes, and its times by the monotonic clock."""

    prompt_tokens: int
    arrived: float = field(default_factory=time.monotonic)
    queued_s: float = 0.0
    first: float | None = None
    last: float = 0.0
    cached_tokens: int = 0
    tokens: int = 0


class Meter:
    """What a replica measures beyond its engine's Stats."""

    def __init__(self) -> None:
        self.finished: dict[str, int] = dict.fromkeys(get_args(Finish), 0)
        self.histograms = {name: Histogram([0] * (len(buckets.bounds) + 1)) for name, buckets in HISTOGRAMS.items()}

    def step(self, before: Stats, after: Stats) -> None:
        if steps := after.steps - before.steps:
            self._observe("iteration_tokens_total", (after.step_tokens - before.step_tokens) / steps, steps)

    def output(self, timeline: Timeline, output: Output) -> None:
        now = time.monotonic()
        if timeline.first is not None:
            self._observe("inter_token_latency_seconds", now - timeline.last)
        elif output.finish != "error":
            timeline.first = now
            timeline.cached_tokens = output.cached_tokens
            timeline.queued_s += output.queued_s
            self._observe("time_to_first_token_seconds", now - timeline.arrived)
        timeline.last = now
        timeline.tokens += len(output.tokens)
        if output.finish:
            self.finish(timeline, output.finish)

    def finish(self, timeline: Timeline, reason: Finish) -> None:
        self.finished[reason] += 1
        if timeline.first is None:
            return
        admitted = timeline.arrived + timeline.queued_s
        decode_s = timeline.last - timeline.first
        self._observe("e2e_request_latency_seconds", timeline.last - timeline.arrived)
        self._observe("request_queue_time_seconds", timeline.queued_s)
        self._observe("request_prefill_time_seconds", timeline.first - admitted)
        self._observe("request_decode_time_seconds", decode_s)
        self._observe("request_inference_time_seconds", timeline.last - admitted)
        self._observe("request_prompt_tokens", timeline.prompt_tokens)
        self._observe("request_generation_tokens", timeline.tokens)
        self._observe("request_prefill_kv_computed_tokens", timeline.prompt_tokens - timeline.cached_tokens)
        if timeline.tokens > 1:
            self._observe("request_time_per_output_token_seconds", decode_s / (timeline.tokens - 1))

    def _observe(self, name: str, value: float, times: int = 1) -> None:
        histogram = self.histograms[name]
        histogram.counts[bisect_left(HISTOGRAMS[name].bounds, value)] += times
        histogram.total += value * times


@dataclass
class _ReplicaMetrics:
    """A Prometheus collector."""

    model: str
    statuses: Sequence[Status]

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for status in self.statuses:
            for sample in _samples(status):
                name = sample.family if ":" in sample.family else f"vllm:{sample.family}"
                if name not in families:
                    families[name] = Metric(name, sample.description, sample.kind)
                suffix = "_total" if sample.kind == "counter" else sample.suffix
                labels = {"model_name": self.model, "engine": status.replica, **sample.labels}
                families[name].add_sample(name + suffix, labels, sample.value)
        return families.values()


def render(model: str, statuses: Sequence[Status], counts: Mapping[str, RequestCounts], reader: str | None) -> bytes:
    return generate_latest(_ReplicaMetrics(model, statuses)) + generate_latest(RequestMetrics(model, counts, reader))


class RayExporter:
    """Mirrors a replica's series on its node's metrics port, `a:b` as `ray_a_b`. Gauges carry them all."""

    def __init__(self, model: str) -> None:
        self._model, self._due = model, 0.0
        self._gauges: dict[str, Gauge] = {}

    def export(self, status: Status) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + RAY_EXPORT_S
        for family in _ReplicaMetrics(self._model, [status]).collect():
            for sample in family.samples:
                if sample.name not in self._gauges:
                    name = sample.name.replace(":", "_")
                    self._gauges[sample.name] = Gauge(name, family.documentation, cast(Any, tuple(sample.labels)))
                self._gauges[sample.name].set(sample.value, sample.labels)


def _samples(status: Status) -> Iterator[Sample]:
    """Each of one replica's series."""
    stats, info = status.stats, status.info
    for name, scalar in SCALARS.items():
        yield Sample(name, scalar.kind, scalar.description, getattr(stats, scalar.stat))
    yield Sample("num_requests_waiting_by_reason", "gauge", "Requests waiting.", stats.waiting, {"reason": "capacity"})
    sizes = {"block_size": str(info.block_tokens), "num_gpu_blocks": str(info.blocks)}
    yield Sample("cache_config_info", "gauge", "The size of the KV cache.", 1, sizes)
    for reason, count in status.finished.items():
        yield Sample("request_success", "counter", "Requests that have ended.", count, {"finished_reason": reason})
    accepted = stats.accepted_by_position or [0] * info.drafts
    yield Sample("spec_decode_num_accepted_tokens", "counter", "Draft tokens accepted.", sum(accepted))
    for position, count in enumerate(accepted):
        labels = {"position": str(position)}
        yield Sample("spec_decode_num_accepted_tokens_per_pos", "counter", "Draft tokens accepted.", count, labels)
    for name, histogram in status.histograms.items():
        yield from _histogram_samples(name, histogram)
    for rank, gpu in status.gpus.items():
        yield from _gpu_samples(rank, gpu)


def _histogram_samples(name: str, histogram: Histogram) -> Iterator[Sample]:
    buckets = HISTOGRAMS[name]
    sample = partial(Sample, name, "histogram", buckets.description)
    bounds = [*map(str, buckets.bounds), "+Inf"]
    for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
        yield sample(count, {"le": bound}, suffix="_bucket")
    yield sample(sum(histogram.counts), suffix="_count")
    yield sample(histogram.total, suffix="_sum")


def _gpu_samples(rank: int, gpu: Reading) -> Iterator[Sample]:
    card = {"rank": str(rank), "gpu": gpu.uuid}
    for name in GPU.keys() & gpu.values.keys():
        yield Sample(f"braid:gpu_{name}", "gauge", GPU[name], gpu.values[name], card)
    description = "1 while a rank's card slows its clocks for this reason."
    for reason, throttled in gpu.throttled.items():
        yield Sample("braid:gpu_throttled", "gauge", description, int(throttled), card | {"reason": reason})
