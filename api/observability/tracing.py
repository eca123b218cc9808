"""A request's OpenTelemetry spans. They are made from its `LogEntry` once it has ended, so tokens pay nothing."""

import logging
import time
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from braid.api.observability.entry import LogEntry, SequenceTimes

log = logging.getLogger("braid.api")

# Fields that OpenTelemetry's conventions have a name for. The others get the prefix `braid.`.
STANDARD_NAMES = {
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "session": "gen_ai.conversation.id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


def open_exporter(endpoint: str) -> SpanExporter:
    """Over HTTP an address has a path, such as /v1/traces. Over gRPC it has none."""
    url = urlsplit(endpoint)
    if url.path.strip("/"):
        return HttpExporter(endpoint)
    return GrpcExporter(url.netloc, insecure=url.scheme != "https")


class _ToBraidsLog(logging.Handler):
    """An exporter only logs that it has lost spans, and `braid serve` shows no line but Braid's."""

    def emit(self, record: logging.LogRecord) -> None:
        log.warning("otlp_traces_endpoint: %s", record.getMessage())


class RequestTracer:
    def __init__(self, endpoint: str, model: str) -> None:
        self._model = model
        logging.getLogger("opentelemetry").handlers = [_ToBraidsLog(logging.ERROR)]
        resource = Resource.create({"service.name": "braid"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(open_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("braid")

    def export(self, entry: LogEntry) -> str:
        """Queues the spans under the caller's, if it named one. Returns the trace's id."""
        headers = {"traceparent": entry.traceparent, "tracestate": entry.tracestate}
        caller = TraceContextTextMapPropagator().extract({name: text for name, text in headers.items() if text})
        attributes = {STANDARD_NAMES.get(name, f"braid.{name}"): value for name, value in entry.fields().items()}
        attributes |= {"http.route": entry.route, "gen_ai.request.model": self._model}
        name, start = f"{entry.method} {entry.route}", _epoch_ns(entry.arrived)
        request = self._tracer.start_span(name, caller, trace.SpanKind.SERVER, attributes, start_time=start)
        if entry.status >= 500 or any(sequence.finish == "error" for sequence in entry.sequences):
            request.set_status(trace.StatusCode.ERROR)
        for sequence in entry.sequences:
            self._add_phases(request, sequence)
        request.end(_epoch_ns(entry.ended))
        return trace.format_trace_id(request.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()

    def _add_phases(self, request: trace.Span, sequence: SequenceTimes) -> None:
        if sequence.first_output is None:
            return
        admitted = min(sequence.submitted + sequence.queued_s, sequence.first_output)
        self._add("queue", request, sequence.submitted, admitted)
        self._add("prefill", request, admitted, sequence.first_output)
        decode = self._add("decode", request, sequence.first_output, sequence.last_output)
        for pause in sequence.resumptions:
            replicas = {"braid.lost_replica": pause.lost_replica, "braid.replica": pause.replica}
            self._add("resumption", decode, pause.start, pause.end, replicas)

    def _add(
        self, name: str, parent: trace.Span, start: float, end: float, attributes: dict[str, str] | None = None
    ) -> trace.Span:
        context = trace.set_span_in_context(parent)
        span = self._tracer.start_span(name, context, attributes=attributes, start_time=_epoch_ns(start))
        span.end(_epoch_ns(end))
        return span


def _epoch_ns(monotonic_s: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic_s) * 1e9)
