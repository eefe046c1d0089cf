"""The vLLM back end's metrics, on Triton's own /metrics."""

from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from headrace.metrics.histogram import one_two_five
from headrace.protocols.triton.inference import Summary

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_WHOLE_REQUEST = (1, 2.5, 5, 10, 15, 20, 30, 40, 50, 60)
_CHOICES = (1, 2, 5, 10, 20)


class Metrics:
    """Each update is a round trip to the server, so they are made once a request and not once a token."""

    def __init__(self, model: str, version: str, max_model_len: int) -> None:
        self._labels = {"model": model, "version": version}
        self._families: list[Any] = []
        self._metrics: dict[str, Any] = {}
        lengths = one_two_five(max_model_len)
        self._add("prompt_tokens_total", "Prompt tokens.")
        self._add("generation_tokens_total", "Generated tokens.")
        self._add("time_to_first_token_seconds", "Time to the first token.", _FIRST_TOKEN)
        self._add("time_per_output_token_seconds", "A request's mean time between tokens.", _PER_TOKEN)
        self._add("e2e_request_latency_seconds", "Time to the last token.", _WHOLE_REQUEST)
        self._add("request_prompt_tokens", "A request's prompt tokens.", lengths)
        self._add("request_generation_tokens", "A request's generated tokens.", lengths)
        self._add("request_params_n", "A request's choices.", _CHOICES)

    def record(self, summary: Summary) -> None:
        prompt_tokens, generated_tokens, choices, times = summary
        assert times.first_token_time is not None and times.finished_time is not None
        metrics = self._metrics
        metrics["prompt_tokens_total"].increment(prompt_tokens)
        metrics["generation_tokens_total"].increment(generated_tokens)
        metrics["time_to_first_token_seconds"].observe(times.first_token_time - times.arrival_time)
        if (gaps := generated_tokens / choices - 1) > 0:
            metrics["time_per_output_token_seconds"].observe((times.finished_time - times.first_token_time) / gaps)
        metrics["e2e_request_latency_seconds"].observe(times.finished_time - times.arrival_time)
        metrics["request_prompt_tokens"].observe(prompt_tokens)
        metrics["request_generation_tokens"].observe(generated_tokens)
        metrics["request_params_n"].observe(choices)

    def close(self) -> None:
        """Triton wants a metric gone before its family."""
        self._metrics.clear()
        self._families.clear()

    def _add(self, name: str, description: str, buckets: Sequence[float] | None = None) -> None:
        kind = pb_utils.MetricFamily.HISTOGRAM if buckets else pb_utils.MetricFamily.COUNTER
        family = pb_utils.MetricFamily(name=f"vllm:{name}", description=description, kind=kind)
        self._families.append(family)
        self._metrics[name] = family.Metric(labels=self._labels, buckets=buckets and list(map(float, buckets)))
