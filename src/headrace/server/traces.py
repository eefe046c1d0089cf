"""A span for each request, with vLLM's attributes. It is made when the request has ended, and sent from a thread."""

import atexit
import os
import threading
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from headrace import __version__
from headrace.errors import ConfigError
from headrace.metrics.visit import Visit
from headrace.server.paths import is_polled

Attributes = dict[str, str | float | None]

_EXIT_SECONDS = 2  # for the last spans; the SDK would keep trying a receiver that is down
_HTTP_PATH = "/v1/traces"
_CONTEXT_HEADERS = ("traceparent", "tracestate")


class Traces:
    def __init__(self, endpoint: str) -> None:
        ours = Resource.create({"service.name": "headrace", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())  # what the environment says wins
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("headrace", __version__)
        atexit.register(self._send_the_rest)

    def record(self, visit: Visit) -> None:
        if is_polled(visit.route):
            return
        carrier = {name: visit.headers.get(name.encode(), b"").decode("latin-1") for name in _CONTEXT_HEADERS}
        span = self._tracer.start_span(
            "llm_request" if visit.receipt.model else f"{visit.method} {visit.route}",
            TraceContextTextMapPropagator().extract(carrier),
            SpanKind.SERVER,
            {name: value for name, value in _attributes(visit).items() if value is not None},
            start_time=int(visit.began * 1e9),
        )
        if visit.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end(int((visit.began + visit.seconds) * 1e9))

    def _send_the_rest(self) -> None:
        sender = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        sender.start()
        sender.join(_EXIT_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    """gRPC as in vLLM, unless the environment or the URL's path says HTTP. Only https:// has TLS."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        is_url = url.scheme in ("grpc", "http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_url = False
    if not is_url:
        raise ConfigError("--otlp-traces-endpoint must be a URL such as http://localhost:4317")
    path = url.path.rstrip("/")
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or ("http/protobuf" if path else "grpc")
    )
    url = url._replace(scheme="https" if url.scheme == "https" else "http")
    if protocol == "grpc":
        return GrpcExporter(url.geturl())
    if protocol == "http/protobuf":
        return HttpExporter(url._replace(path=path or _HTTP_PATH).geturl())
    raise ConfigError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")


def _attributes(visit: Visit) -> Attributes:
    receipt = visit.receipt
    attributes: Attributes = {
        "http.request.method": visit.method,
        "http.route": visit.route,
        "http.response.status_code": visit.status,
        "headrace.tenant": visit.tenant,
        "headrace.refusal": visit.bill.refusal,
        "gen_ai.request.id": receipt.id,
        "gen_ai.response.model": receipt.model or None,
    }
    if params := receipt.params:
        attributes |= {
            "gen_ai.request.max_tokens": params.max_tokens,
            "gen_ai.request.n": params.n,
            "gen_ai.request.temperature": params.temperature,
            "gen_ai.request.top_p": params.top_p,
            "gen_ai.usage.prompt_tokens": visit.bill.input_tokens,
            "gen_ai.usage.cache_read.input_tokens": visit.bill.cached_tokens,
            "gen_ai.usage.completion_tokens": visit.bill.output_tokens,
            "gen_ai.latency.time_in_queue": receipt.queue_seconds,
            "gen_ai.latency.time_to_first_token": receipt.first_token_seconds,
            "gen_ai.latency.e2e": visit.seconds,
        }
    return attributes
