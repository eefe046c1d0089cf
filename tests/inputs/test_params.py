import math

import pytest

from headrace import InvalidRequestError, RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from headrace.inputs.params import ParamsFitter
from headrace.settings.generation_config import GenerationConfig
from tests.support.models.toy_tokenizers import byte_level

NUMBERS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]
INTEGERS = ["n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs", "penalty_window"]
WRONG = {
    **{name: [math.nan, math.inf, -3, 10**5000, True, "1", None] for name in NUMBERS},
    **{name: [2**64, -(2**64), 10**5000, True, 1.0, "1"] for name in INTEGERS},
    "logit_bias": [{-1: 1}, {"1": 1}, {1: math.nan}, {1: 101}, {True: 1}, [1]],
    "stop": ["", [""], [1], "\ud800", ["x"] * 65, "x" * 1025, 5],
    "stop_token_ids": [[-1], [True], [2**64], 5],
    "ignore_eos": [1, None],
    "output_kind": [1],
    "allowed_token_ids": [[], [-1], ["1"], 5],
    "bad_words": ["word", [""], [1], ["\ud800"], ["x"] * 257, ["x" * 129]],
    "repetition_detection": [5, {"max_pattern_size": 2}],
    "structured_outputs": [
        {"regex": "a"},
        StructuredOutputsParams(regex="\ud800"),
        StructuredOutputsParams(json={"enum": [["\ud800"]]}),
        StructuredOutputsParams(json={"enum": [object()]}),
    ],
}
FITTER = ParamsFitter(byte_level(), 100, 12, 20, GenerationConfig(), None)


@pytest.mark.parametrize("field", WRONG)
def test_a_wrong_value_is_refused_by_its_fields_name(field):
    for value in WRONG[field]:
        with pytest.raises(InvalidRequestError, match=field) as caught:
            SamplingParams(**{field: value})
        assert caught.value.param == field


def test_a_lone_surrogate_in_a_key_is_refused():
    with pytest.raises(InvalidRequestError, match="lone surrogate"):
        SamplingParams(logit_bias={"\ud800": 1})


def test_a_value_assigned_later_is_checked_too():
    params = SamplingParams()
    params.top_p = 0
    with pytest.raises(InvalidRequestError, match="top_p"):
        FITTER.fit(params, prompt_length=2)


def test_the_engine_gets_limits_that_fit_and_one_spelling_of_off():
    params = SamplingParams(max_tokens=None, min_tokens=50, top_k=-1, seed=-1, temperature=1e-40)
    fitted = FITTER.fit(params, prompt_length=2)
    assert fitted == SamplingParams(max_tokens=10, min_tokens=10, temperature=0.0)
    assert params.max_tokens is None


@pytest.mark.parametrize(
    ("sizes", "field"),
    [((-1, 0, 2), "max_pattern_size"), ((2, 3, 2), "min_pattern_size"), ((2, 0, 1), "min_count")],
)
def test_repetition_detection_that_could_never_work_is_refused(sizes, field):
    with pytest.raises(InvalidRequestError, match=f"repetition_detection.{field} must be"):
        SamplingParams(repetition_detection=RepetitionDetectionParams(*sizes))


def test_an_allowed_token_that_the_model_lacks_is_refused():
    with pytest.raises(InvalidRequestError, match=r"allowed_token_ids must be .* to 99, not 100"):
        FITTER.fit(SamplingParams(allowed_token_ids=[5, 100]), prompt_length=2)
