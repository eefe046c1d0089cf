"""The figures of the process that clients talk to, for Prometheus. With replicas, that is the gateway."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from headrace.metrics.prometheus import buckets
from headrace.metrics.traffic import Traffic
from headrace.printable import encodable
from headrace.tenants.usage import Usage

# Each with its field of `Usage`.
_TENANT_COUNTERS = {
    "requests": ("requests", "Requests that have had a token."),
    "prompt_tokens": ("input_tokens", "Tokens in prompts, cached or not."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that were not computed."),
    "generation_tokens": ("output_tokens", "Tokens generated."),
    "aborts": ("aborts", "Requests whose clients left before the end."),
}
# They have a series from the start, since `rate()` would miss the first rise of a new one.
_LIMITS = (
    "requests_per_minute",
    "tokens_per_minute",
    "max_waiting",
    "max_num_queued_reqs",
    "max_num_queued_tokens",
    "max_ttft",
    "grammar_memory",
)


def log_families(dropped_lines: int) -> Iterator[Metric]:
    description = "Lines that were dropped because nobody read the log."
    yield CounterMetricFamily("headrace:log_lines_dropped", description, dropped_lines)


def http_families(traffic: Traffic) -> Iterator[Metric]:
    labels = ["route", "model_name", "method", "status"]
    requests = CounterMetricFamily("headrace:http_requests", "Requests that have ended.", labels=labels)
    for (route, model, method, status), count in traffic.requests.items():
        requests.add_metric([route, encodable(model), method, str(status)], count)
    yield requests

    description = "From a request's head to the end of its reply."
    durations = HistogramMetricFamily("headrace:http_request_duration_seconds", description, labels=labels[:2])
    for (route, model), histogram in traffic.durations.items():
        durations.add_metric([route, encodable(model)], buckets(histogram), histogram.sum)
    yield durations


def tenant_families(usages: Mapping[str, Usage], traffic: Traffic) -> Iterator[Metric]:
    for name, (field, description) in _TENANT_COUNTERS.items():
        family = CounterMetricFamily(f"headrace:tenant_{name}", description, labels=["tenant"])
        for tenant, usage in usages.items():
            family.add_metric([tenant], getattr(usage, field))
        yield family

    description = "Requests refused, by the limit that they met."
    refusals = CounterMetricFamily("headrace:tenant_refusals", description, labels=["tenant", "reason"])
    for tenant, usage in usages.items():
        for limit in dict.fromkeys([*_LIMITS, *usage.refusals]):
            refusals.add_metric([tenant, limit], usage.refusals[limit])
    yield refusals

    description = "From a request's arrival to its first token, counted at its end."
    waits = HistogramMetricFamily("headrace:tenant_time_to_first_token_seconds", description, labels=["tenant"])
    for tenant in usages:
        histogram = traffic.first_tokens[tenant]
        waits.add_metric([tenant], buckets(histogram), histogram.sum)
    yield waits
