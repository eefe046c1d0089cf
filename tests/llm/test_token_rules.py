"""The fields with which a request forbids tokens, narrows its penalties or ends a repetition."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from headrace import LLM, InvalidRequestError, RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from headrace.backends.interface import Draw
from headrace.delivery.repetition import RepetitionDetector
from headrace.engine.bans import restrict
from headrace.token_rules import BannedSequences, ModelRules, TokenRules
from tests.support.models.tiny_models import VOCAB_SIZE, write_tiny_model

few_tokens = st.lists(st.integers(0, 2), min_size=1, max_size=20)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    llm = LLM(write_tiny_model(tmp_path_factory.mktemp("tiny")), dtype="float32", threads=1)
    yield llm
    llm.shutdown()


def answer(llm, prompt="The river", **fields):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0} | fields), use_tqdm=False)[0].outputs[0]


def ids(llm, text):
    return llm.get_tokenizer().encode(text).ids


def test_only_allowed_tokens_are_written(llm):
    tokens = answer(llm, allowed_token_ids=[50, 51, VOCAB_SIZE - 1], temperature=2, seed=1, max_tokens=60).token_ids
    assert set(tokens) == {50, 51, VOCAB_SIZE - 1}


def test_a_bad_word_is_never_completed_with_a_space_before_it_or_without(llm):
    letters = {"allowed_token_ids": ids(llm, "xq "), "temperature": 2, "seed": 1, "max_tokens": 100}
    assert "xq" in answer(llm, **letters).text
    text = answer(llm, bad_words=["xq"], **letters).text
    assert "xq" not in text and "qx" in text

    (the,) = ids(llm, " the")
    assert answer(llm, logit_bias={the: 100}, max_tokens=1).token_ids == [the]
    assert the not in answer(llm, logit_bias={the: 100}, bad_words=["the"]).token_ids


def test_a_constraint_writes_no_forbidden_token(llm):
    either = StructuredOutputsParams(regex="[xq]{3}")
    assert answer(llm, structured_outputs=either, bad_words=["x"]).text == "qqq"
    allowed = answer(llm, structured_outputs=either, allowed_token_ids=ids(llm, "x"))
    assert (allowed.text, allowed.finish_reason) == ("xxx", "stop")
    with pytest.raises(InvalidRequestError, match=r"bad_words .* forbid every token"):
        answer(llm, structured_outputs=StructuredOutputsParams(regex="qx"), bad_words=["x"])


def test_penalties_see_only_their_window_and_the_prompt_in_it(llm):
    """Each token is biased 15 above the next, which outweighs the model; a penalty of 50 puts a token last."""
    bias = {50: 100, 51: 85, 52: 70, 53: 55}
    fields = {"logit_bias": bias, "repetition_penalty": 50, "max_tokens": 6}
    prompt = {"prompt_token_ids": [51, 9, 50]}
    assert answer(llm, prompt, penalty_window=2, **fields).token_ids == [51, 52, 50, 51, 52, 50]
    assert answer(llm, prompt, **fields).token_ids[:2] == [52, 53]

    fields = {"logit_bias": {50: 100, 51: 85}, "frequency_penalty": 2, "max_tokens": 1}
    prompt = {"prompt_token_ids": [50] * 20}
    assert [answer(llm, prompt, penalty_window=size, **fields).token_ids for size in (0, 2, 20)] == [[50], [50], [51]]


def test_a_repetition_ends_the_answer_but_not_before_min_tokens(llm):
    fields = {"allowed_token_ids": [50], "repetition_detection": RepetitionDetectionParams(4, 2, 3), "max_tokens": 50}
    choice = answer(llm, **fields)
    assert (len(choice.token_ids), choice.finish_reason, choice.stop_reason) == (6, "repetition", "repetition_detected")
    assert len(answer(llm, min_tokens=9, **fields).token_ids) == 9


@given(few_tokens, st.integers(0, 3), st.integers(3, 5), st.integers(2, 4))
def test_a_repetition_is_found_exactly_when_the_tokens_end_in_one(tokens, shortest, longest, count):
    detector = RepetitionDetector(RepetitionDetectionParams(longest, shortest, count))
    for end, token in enumerate(tokens, 1):
        so_far = tokens[:end]
        sizes = range(shortest or 1, min(longest, end // count) + 1)
        assert detector.push(token) == any(so_far[-size * count :] == so_far[-size:] * count for size in sizes)


@given(few_tokens, st.integers(1, 4), st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=1))
def test_the_bans_are_those_of_transformers(history, size, words):
    cases = [
        (ModelRules(no_repeat_ngram_size=size), transformers.NoRepeatNGramLogitsProcessor(size)),
        (ModelRules(banned=BannedSequences.of(words)), transformers.NoBadWordsLogitsProcessor(words)),
    ]
    for rules, processor in cases:
        draw = Draw(SamplingParams(), 0, history, len(history), prompt_length=1)
        restrict(draw, TokenRules(model=rules))
        scores = processor(torch.tensor([history]), torch.zeros(1, 3))[0]
        assert set(draw.banned) == {token for token in range(3) if scores[token] < 0}
