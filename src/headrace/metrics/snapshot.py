"""A server's account of itself at one moment: `/metrics` under vLLM's names, and headrace's `/diagnostics`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from headrace.findings.evidence import Counters, Drafts, Evidence, Losses, SlowerKernels, TenantCounters
from headrace.findings.prefixes import PrefixSample
from headrace.metrics.prefix_samples import Diagnostics

_DIVIDING_LABELS = ("part", "of", "reason", "finished_reason")


class Series(NamedTuple):
    """Engines are summed over."""

    name: str
    part: str = ""  # the value of the label that divides it
    tenant: str = ""


_MAX_NUM_SEQS = Series("headrace:max_num_seqs")


@dataclass(frozen=True)
class Snapshot:
    """Of a server, or of one of its models. An empty one stands for the start."""

    values: Mapping[Series, float] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)
    slower_kernels: SlowerKernels | None = None
    diagnostics: Diagnostics | None = None  # a model's
    models: Mapping[str, "Snapshot"] = field(default_factory=dict)  # a server's, by name

    @classmethod
    def parse(cls, metrics: str, diagnostics: bytes) -> "Snapshot":
        """Raises ValueError unless `metrics` is in Prometheus's format."""
        samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
        sampled = _decode(diagnostics)
        by_model: dict[str, list[Sample]] = {name: [] for name in sampled}
        for sample in samples:
            if "engine" in sample.labels and "model_name" in sample.labels:
                by_model.setdefault(sample.labels["model_name"], []).append(sample)
        models = {name: replace(cls._of(own), diagnostics=sampled.get(name)) for name, own in by_model.items()}
        return replace(cls._of(samples), models=models)

    @classmethod
    def _of(cls, samples: Iterable[Sample]) -> "Snapshot":
        values: defaultdict[Series, float] = defaultdict(float)
        settings = {}
        slower_kernels = None
        for sample in samples:
            labels = sample.labels
            part = next((labels[label] for label in _DIVIDING_LABELS if label in labels), "")
            series = Series(sample.name, part, labels.get("tenant", ""))
            if series == _MAX_NUM_SEQS:  # a setting of each engine, and no count
                values[series] = max(values[series], sample.value)
            else:
                values[series] += sample.value
            if sample.name == "vllm:cache_config_info":
                settings = labels
            if sample.name == "headrace:instruction_set_info" and labels.get("used") != labels.get("best"):
                slower_kernels = SlowerKernels(labels.get("used", ""), labels.get("best", ""))
        return cls(dict(values), settings, slower_kernels)

    def evidence_since(self, earlier: "Snapshot") -> Evidence:
        models = self._models_since(earlier)
        prefixes = self._prefixes_since(earlier) + [sample for model in models.values() for sample in model.prefixes]
        return Evidence(
            self._counters_since(earlier),
            prefixes,
            losses=self._losses_since(earlier),
            models=models if len(models) > 1 else {},
        )

    def counters_of(self, name: str, earlier: "Snapshot") -> Counters | None:
        """Of one model. The metrics lack aliases and adapters, for which the busiest model stands."""
        models = self.evidence_since(earlier).each_model
        model = models.get(name) or max(models.values(), key=attrgetter("requests"))
        return model.counters

    def _models_since(self, earlier: "Snapshot") -> dict[str, Evidence]:
        return {name: own.evidence_since(earlier.models.get(name, Snapshot())) for name, own in self.models.items()}

    def _counters_since(self, earlier: "Snapshot") -> Counters | None:
        """None if no request has finished in between."""
        change = self._change_since(earlier)
        total = _totals(change)
        requests = total.get("vllm:e2e_request_latency_seconds_count", 0)
        if requests <= 0:
            return None
        blocks = self.settings.get("num_gpu_blocks", "")
        block_size = self.settings.get("block_size", "")
        return Counters(
            requests=requests,
            prompt_tokens=total.get("vllm:prompt_tokens_total", 0),
            generation_tokens=total.get("vllm:generation_tokens_total", 0),
            latency_seconds=total.get("vllm:e2e_request_latency_seconds_sum", 0),
            queue_seconds=total.get("vllm:request_queue_time_seconds_sum", 0),
            preemptions=total.get("vllm:num_preemptions_total", 0),
            cached_tokens=total.get("vllm:prefix_cache_hits_total"),
            step_seconds=_parts(change, "headrace:step_seconds_total"),
            shortage_seconds=_parts(change, "headrace:shortage_seconds_total"),
            prefix_caching={"True": True, "False": False}.get(self.settings.get("enable_prefix_caching", "")),
            kv_capacity_tokens=int(blocks) * int(block_size) if blocks.isdigit() and block_size.isdigit() else None,
            max_num_seqs=int(self.values.get(_MAX_NUM_SEQS, 0)) or None,
            recomputed_tokens=total.get("headrace:recomputed_tokens_total", 0),
            lost_snapshots=total.get("headrace:lost_snapshots_total", 0),
            drafts=self._drafts(change),
            wait_seconds=_parts(change, "headrace:wait_seconds_total"),
            unloads=_parts(change, "headrace:model_unloads_total"),
            adapter_loads=total.get("headrace:adapter_loads_total", 0),
            turn_seconds=total.get("headrace:turn_seconds_total", 0),
            slower_kernels=self.slower_kernels,
        )

    def _prefixes_since(self, earlier: "Snapshot") -> list[PrefixSample]:
        if not self.diagnostics:
            return []
        new = self.diagnostics.prefixes_sampled - (earlier.diagnostics.prefixes_sampled if earlier.diagnostics else 0)
        return self.diagnostics.prefixes[-new:] if new > 0 else []

    def _drafts(self, change: Mapping[Series, float]) -> Drafts | None:
        total = _totals(change)
        seconds = _parts(change, "headrace:light_step_seconds_total")
        if not seconds.get("model"):
            return None
        return Drafts(
            has_draft_model=bool(self.values.get(Series("headrace:draft_model"))),
            drafted_tokens=total.get("vllm:spec_decode_num_draft_tokens_total", 0),
            accepted_tokens=total.get("vllm:spec_decode_num_accepted_tokens_total", 0),
            light_steps=total.get("headrace:light_steps_total", 0),
            light_streams=total.get("headrace:light_streams_total", 0),
            light_seconds=seconds["model"],
            guess_seconds=seconds.get("guessing", 0),
        )

    def _losses_since(self, earlier: "Snapshot") -> Losses:
        change = self._change_since(earlier)
        by_tenant: defaultdict[str, dict[Series, float]] = defaultdict(dict)
        for series, value in change.items():
            if series.tenant:
                by_tenant[series.tenant][series._replace(tenant="")] = value
        tenants = {name: _tenant_counters(own) for name, own in by_tenant.items()}
        endings = _parts(change, "vllm:request_success_total")
        if not tenants:  # then the engines' counts must do
            tenants[""] = TenantCounters(
                requests=sum(endings.values()),
                aborts=endings.get("abort", 0),
                refusals=_parts(change, "vllm:admission_rejections_total"),
            )
        restarts = change.get(Series("headrace:engine_restarts_total"), 0)
        return Losses(tenants, errors=endings.get("error", 0), engine_restarts=restarts)

    def _change_since(self, earlier: "Snapshot") -> dict[Series, float]:
        return {series: value - earlier.values.get(series, 0) for series, value in self.values.items()}


def _tenant_counters(change: Mapping[Series, float]) -> TenantCounters:
    total = defaultdict(float, _totals(change))
    uncached = total["headrace:tenant_prompt_tokens_total"] - total["headrace:tenant_cached_tokens_total"]
    return TenantCounters(
        requests=total["headrace:tenant_requests_total"],
        computed_tokens=uncached + total["headrace:tenant_generation_tokens_total"],
        aborts=total["headrace:tenant_aborts_total"],
        refusals=_parts(change, "headrace:tenant_refusals_total"),
    )


def _decode(body: bytes) -> dict[str, Diagnostics]:
    try:
        return msgspec.json.decode(body, type=dict[str, Diagnostics])
    except msgspec.DecodeError:  # another server's 404, or ours without its key
        return {}


def _totals(values: Mapping[Series, float]) -> dict[str, float]:
    return {series.name: value for series, value in values.items() if not series.part and not series.tenant}


def _parts(values: Mapping[Series, float], name: str) -> dict[str, float]:
    return {series.part: value for series, value in values.items() if series.name == name}
