"""Drives either back end with adapters."""

from contextlib import contextmanager
from dataclasses import replace

from headrace import LLM
from tests.support.backends.native import Track, cpu_backend, step_logits
from tests.support.backends.torch_backend import error_in_logits, step_logprobs, torch_backend
from tests.support.models.families import TOKENS

SMALL = {"max_model_len": 128, "kv_cache_memory_bytes": 16 << 20, "threads": 1, "enable_lora": True, "max_loras": 3}
TOLERANCE = 3e-3  # the relative error in the logits; the CPU back end keeps keys, values and adapters in 16 bits


def cpu_with(base, *adapters, **config):
    backend = cpu_backend(base, **SMALL | {"quantization": "none"} | config)
    for place, adapter in enumerate(adapters):
        backend.load_adapter(place, str(adapter))
    return backend


def cpu_logits(backend, place=0, tokens=TOKENS):
    return step_logits(backend, [replace(Track(backend, tokens).next_chunk(len(tokens)), adapter=place)])


def torch_error(backend, place, expected):
    return error_in_logits(step_logprobs(backend, TOKENS, expected.shape[1], adapter=place), expected)


def torch_with(base, *adapters, **config):
    backend = torch_backend(base, **SMALL | config)
    for place, adapter in enumerate(adapters):
        backend.load_adapter(place, str(adapter))
    return backend


@contextmanager
def running(model, **settings):
    llm = LLM(model, **settings)
    try:
        yield llm
    finally:
        llm.shutdown()
