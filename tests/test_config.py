import pytest

from headrace.config import EngineConfig
from headrace.errors import ConfigError


@pytest.mark.parametrize(
    "name",
    [
        "threads",
        "kv_cache_memory_bytes",
        "max_model_len",
        "max_num_seqs",
        "max_num_batched_tokens",
        "max_logprobs",
        "max_num_queued_reqs",
        "max_num_queued_tokens",
        "max_ttft",
        "step_timeout",
    ],
)
def test_a_negative_limit_is_refused_before_it_can_fail_every_request(name):
    with pytest.raises(ConfigError, match=f"{name} must be .*, not -1"):
        EngineConfig(model="any", **{name: -1})
