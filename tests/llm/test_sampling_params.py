import math

import pytest

from headrace import InvalidRequestError, SamplingParams
from headrace.inputs.params import fit_params, sampling_defaults

NUMBERS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]
INTEGERS = ["n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs"]
WRONG = {
    **{name: [math.nan, math.inf, -3, 10**5000, True, "1", None] for name in NUMBERS},
    **{name: [2**64, -(2**64), 10**5000, True, 1.0, "1"] for name in INTEGERS},
    "logit_bias": [{-1: 1}, {"1": 1}, {1: math.nan}, {1: 101}, {True: 1}, [1]],
    "stop": ["", [""], [1], "\ud800", ["x"] * 65, "x" * 1025, 5],
    "stop_token_ids": [[-1], [True], [2**64], 5],
    "ignore_eos": [1, None],
    "output_kind": [1],
}


@pytest.mark.parametrize("field", WRONG)
def test_a_wrong_value_is_refused_by_its_fields_name(field):
    for value in WRONG[field]:
        with pytest.raises(InvalidRequestError, match=field) as caught:
            SamplingParams(**{field: value})
        assert caught.value.param == field


def test_a_value_assigned_later_is_checked_too():
    params = SamplingParams()
    params.top_p = 0
    with pytest.raises(InvalidRequestError, match="top_p"):
        fit_params(params, room=10, vocabulary_size=100, max_logprobs=20)


def test_the_engine_gets_limits_that_fit_and_one_spelling_of_off():
    params = SamplingParams(max_tokens=None, min_tokens=50, top_k=-1, seed=-1, temperature=1e-40)
    fitted = fit_params(params, room=10, vocabulary_size=100, max_logprobs=20)
    assert fitted == SamplingParams(max_tokens=10, min_tokens=10, temperature=0.0)
    assert params.max_tokens is None


def test_a_wrong_default_in_the_models_files_is_named_and_the_others_hold(caplog):
    config = {"temperature": 0.7, "top_p": 7, "top_k": None, "max_new_tokens": 9, "do_sample": True}
    assert sampling_defaults(config) == {"temperature": 0.7, "max_tokens": 9}
    assert "top_p" in caplog.text
