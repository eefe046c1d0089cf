"""A recorder's figures under vLLM's names, and ours where vLLM has none."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from headrace.metrics.histogram import Histogram
from headrace.metrics.recorder import Recorder
from headrace.printable import encodable

# Prefixes match to the token, but routers size their view of a prompt by this, and expect vLLM's.
_BLOCK_SIZE = 16
_FINISH_REASONS = ("stop", "length", "repetition", "abort", "error")
_REFUSAL_REASONS = ("max_num_queued_reqs", "max_num_queued_tokens", "max_ttft", "grammar_memory")
_KV_USAGE = "The share of the KV cache that running sequences hold."


def render(families: Iterable[Metric]) -> bytes:
    """Prometheus's page. It may describe a name only once, so families of one name are joined."""
    return generate_latest(_Joined(families))


def loaded_gauge(model_name: str, engine: int, is_loaded: bool) -> Metric:
    family = GaugeMetricFamily(
        "headrace:model_loaded", "Whether a model is in memory.", labels=["model_name", "engine"]
    )
    family.add_metric([encodable(model_name), str(engine)], int(is_loaded))
    return family


def buckets(histogram: Histogram) -> list[tuple[str, int]]:
    bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
    return list(zip(bounds, accumulate(histogram.counts), strict=True))


class _Joined(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            joined = self._by_name.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            joined.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._by_name.values()


class EngineCollector(Collector):
    def __init__(self, recorder: Recorder, model_name: str, engine: int = 0) -> None:
        self._recorder = recorder
        self._labels = {"model_name": encodable(model_name), "engine": str(engine)}

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._counters()
        yield from self._sharing()
        yield from self._drafts()
        for name, histogram in self._recorder.histograms.items():
            yield self._histogram(f"vllm:{name}", histogram)
        yield from self._older_names()

    def _gauges(self) -> Iterator[Metric]:
        recorder = self._recorder
        yield self._gauge("vllm:num_requests_running", "Sequences that hold KV cache.", recorder.stats.running)
        yield self._gauge("vllm:num_requests_waiting", "Sequences in the queue.", recorder.waiting)
        yield self._gauge("vllm:kv_cache_usage_perc", _KV_USAGE, recorder.kv_usage)
        yield self._gauge("headrace:max_num_seqs", "Most sequences that run at once.", recorder.config.max_num_seqs)
        yield self._gauge(
            "vllm:cache_config_info",
            "The KV cache's settings.",
            1,
            block_size=str(_BLOCK_SIZE),
            num_gpu_blocks=str(recorder.info.kv_capacity_tokens // _BLOCK_SIZE),
            enable_prefix_caching=str(recorder.config.enable_prefix_caching),
        )
        if sets := recorder.info.instruction_sets:
            description = "The instruction set of the kernels, and the best that the CPU has."
            yield self._gauge("headrace:instruction_set_info", description, 1, used=sets.used, best=sets.best)

    def _counters(self) -> Iterator[Metric]:
        totals = self._recorder.totals
        queries = totals.prompt_tokens if self._recorder.config.enable_prefix_caching else 0
        yield self._counter("vllm:prompt_tokens", "Tokens in prompts, cached or not.", totals.prompt_tokens)
        yield self._counter("vllm:prompt_tokens_cached", "Prompt tokens that were not computed.", totals.cached_tokens)
        yield self._counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", queries)
        yield self._counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", totals.cached_tokens)
        yield self._counter("vllm:generation_tokens", "Tokens generated.", totals.generation_tokens)
        yield self._counter("vllm:num_preemptions", "Sequences sent back to the queue.", totals.preemptions)
        finished = {reason: totals.finished[reason] for reason in _FINISH_REASONS}
        yield self._counters_by("finished_reason", "vllm:request_success", "Choices that have ended.", finished)
        refused = {reason: totals.refused[reason] for reason in _REFUSAL_REASONS}
        yield self._counters_by("reason", "vllm:admission_rejections", "Requests refused for overload.", refused)
        yield self._counter("headrace:engine_restarts", "Times the engine was started again.", totals.engine_restarts)
        rejected = "Steps that the back end rejected, and that were run again a sequence at a time."
        yield self._counter("headrace:rejected_steps", rejected, totals.rejected_steps)
        recomputed = "Tokens whose pages were cached, but not their recurrent state or their window."
        yield self._counter("headrace:recomputed_tokens", recomputed, totals.recomputed_tokens)
        lost = "Recurrent states and window pages that were given up for want of room."
        yield self._counter("headrace:lost_snapshots", lost, totals.lost_snapshots)
        parts = {
            "prompt": totals.prompt_seconds,
            "generation": totals.generation_seconds,
            "scheduling": totals.scheduling_seconds,
            "delivery": totals.delivery_seconds,
        }
        yield self._counters_by("part", "headrace:step_seconds", "Where the time of the steps went.", parts)
        shortages = totals.shortage_seconds
        yield self._counters_by("of", "headrace:shortage_seconds", "Time with a queue, by what was short.", shortages)

    def _sharing(self) -> Iterator[Metric]:
        """What it costs to share memory and cores with other models and adapters."""
        totals = self._recorder.totals
        waits = "Time that requests waited for something to be in memory."
        yield self._counters_by("of", "headrace:wait_seconds", waits, totals.wait_seconds)
        yield self._counters_by("reason", "headrace:model_unloads", "Times the model was unloaded.", totals.unloads)
        yield self._counter("headrace:adapter_loads", "Times an adapter was read into a place.", totals.adapter_loads)
        turns = "Time that a step waited while other engines had the cores."
        yield self._counter("headrace:turn_seconds", turns, totals.turn_seconds)

    def _drafts(self) -> Iterator[Metric]:
        counts = self._recorder.totals.drafts
        name = "vllm:spec_decode_num"
        yield self._counter(f"{name}_drafts", "Drafts, each of one stream in one step.", counts.drafts)
        yield self._counter(f"{name}_draft_tokens", "Tokens in drafts.", counts.verified)
        for kind, description, by_position in (
            ("verified", "Drafted tokens that were computed.", counts.verified_by_position),
            ("accepted", "Drafted tokens that were right.", counts.accepted_by_position),
        ):
            yield self._counter(f"{name}_{kind}_tokens", description, sum(by_position))
            values = {str(position): count for position, count in enumerate(by_position)}
            yield self._counters_by("position", f"{name}_{kind}_tokens_per_pos", description, values)
        yield self._gauge("headrace:draft_model", "1 if a draft model guesses.", self._recorder.info.has_draft_model)
        yield self._counter("headrace:light_steps", "Steps with no prompt and few streams.", counts.light_steps)
        yield self._counter("headrace:light_streams", "The streams in light steps.", counts.light_streams)
        parts = {"model": counts.light_seconds, "guessing": counts.guess_seconds}
        yield self._counters_by("part", "headrace:light_step_seconds", "The time of light steps.", parts)

    def _older_names(self) -> Iterator[Metric]:
        """vLLM has dropped these, and dashboards still ask for them."""
        recorder = self._recorder
        totals = recorder.totals
        hit_rate = totals.cached_tokens / (totals.prompt_tokens or 1)
        yield self._gauge("vllm:gpu_cache_usage_perc", _KV_USAGE, recorder.kv_usage)
        yield self._gauge("vllm:gpu_prefix_cache_hit_rate", "The share of all prompt tokens that was cached.", hit_rate)
        yield self._gauge("vllm:num_requests_swapped", "Always 0: a preempted sequence is computed again.", 0)
        yield self._histogram("vllm:time_per_output_token_seconds", recorder.histograms["inter_token_latency_seconds"])

    def _gauge(self, name: str, description: str, value: float, **labels: str) -> Metric:
        labels |= self._labels
        family = GaugeMetricFamily(name, description, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def _counter(self, name: str, description: str, value: float) -> Metric:
        family = CounterMetricFamily(name, description, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family

    def _counters_by(self, label: str, name: str, description: str, values: Mapping[str, float]) -> Metric:
        family = CounterMetricFamily(name, description, labels=[*self._labels, label])
        for key, value in values.items():
            family.add_metric([*self._labels.values(), key], value)
        return family

    def _histogram(self, name: str, histogram: Histogram) -> Metric:
        family = HistogramMetricFamily(name, histogram.description, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), buckets(histogram), histogram.sum)
        return family
