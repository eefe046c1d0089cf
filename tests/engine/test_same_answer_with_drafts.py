"""On the CPU back end, speculation changes no bit of an answer."""

import pytest

from headrace import LLM, SamplingParams, StructuredOutputsParams
from tests.support.servers.server import REAL_MODEL

TEXT = "The mill stands by the river. Water runs down the headrace and turns the wheel, and the wheel turns the stones."
CHAT = [{"role": "user", "content": f"Repeat this text exactly, twice: {TEXT}"}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "again": {"type": "string"}}}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "seed": 1, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.05, "frequency_penalty": 0.1},
    {"temperature": 0, "stop": ["and turns the wh"]},
    {"temperature": 0, "bad_words": ["turns the wheel"], "min_tokens": 30},
    {"temperature": 0, "structured_outputs": StructuredOutputsParams(json=SCHEMA | {"required": ["text", "again"]})},
    {"temperature": 0, "structured_outputs": StructuredOutputsParams(regex=r"The mill [a-z ]+\. Water [a-z, ]+\.")},
    {"temperature": 0.5, "seed": 2, "n": 2},
]


def answers(**settings):
    llm = LLM(REAL_MODEL, **settings)
    try:
        outputs = [llm.chat(CHAT, SamplingParams(max_tokens=40, logprobs=2, **each))[0].outputs for each in SETTINGS]
        counts = llm._llm.stats.drafts
    finally:
        llm.shutdown()
    choices = [choice for output in outputs for choice in output]
    return [(each.text, list(each.token_ids), each.logprobs, each.finish_reason) for each in choices], counts


@pytest.fixture(scope="module")
def plain():
    found, counts = answers(speculation=False)
    assert not counts.drafts
    return found


def test_lookup_is_on_by_default(plain):
    found, counts = answers()
    assert found == plain
    assert 0 < counts.accepted < counts.verified


@pytest.mark.full
def test_a_draft_model(plain):
    found, counts = answers(speculative_config={"model": REAL_MODEL, "num_speculative_tokens": 3})
    assert found == plain
    assert counts.accepted and len(counts.verified_by_position) == 3
