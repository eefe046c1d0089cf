"""Updates that the scripted engine cannot produce: several tokens at once, and choices out of order."""

import tracemalloc

from headrace import RequestOutputKind, SamplingParams
from headrace.backends.interface import TokenLogprobs
from headrace.delivery.mailbox import Mailbox
from headrace.engine.messages import Update
from headrace.inputs.prompts import Prompt
from headrace.text.vocabulary import Vocabulary
from tests.support.models.toy_tokenizers import byte_level

TOKENIZER = byte_level()
VOCABULARY = Vocabulary(TOKENIZER)
SCORE = TokenLogprobs(-1.0, 3, [], [])


def ids(text):
    return TOKENIZER.encode(text).ids


def mailbox(**fields):
    params = SamplingParams(output_kind=RequestOutputKind.DELTA, **fields)
    return Mailbox("id", Prompt(ids("hi"), "hi", None), params, VOCABULARY, abort=None)


def test_a_stop_string_cuts_text_ids_and_logprobs_at_the_token_that_completed_it():
    box = mailbox(stop="cd", logprobs=0)
    assert box.put(Update(0, 0, ids("abcdef"), logprobs=[SCORE] * 6))
    (choice,) = box.get_nowait().outputs
    assert (choice.text, choice.token_ids, len(choice.logprobs), choice.cumulative_logprob) == (
        "ab",
        ids("abcd"),
        4,
        -4,
    )


def test_a_stopped_choice_ignores_late_tokens_while_the_other_goes_on():
    box = mailbox(n=2, stop="!")
    for choice, text in [(0, "a!"), (1, "b"), (0, "late"), (1, "c")]:
        box.put(Update(0, choice, ids(text)))
    output = box.get_nowait()
    assert [(choice.text, choice.finish_reason) for choice in output.outputs] == [("a", "stop"), ("bc", None)]
    assert not output.finished


def test_no_output_comes_before_the_prompts_logprobs():
    box = mailbox(n=2, prompt_logprobs=0)
    box.put(Update(0, 1, ids("b")))
    assert box.get_nowait() is None
    box.put(Update(0, 0, ids("a"), prompt_logprobs=[SCORE]))
    output = box.get_nowait()
    assert [choice.text for choice in output.outputs] == ["a", "b"]
    assert output.prompt_logprobs[0] is None
    assert output.prompt_logprobs[1][ids("i")[0]].rank == 3


def test_stop_strings_count_only_after_min_tokens():
    box = mailbox(stop="!", min_tokens=2)
    box.put(Update(0, 0, ids("a!b!c")))
    assert box.get_nowait().outputs[0].text == "a!b"


def test_a_request_that_waits_costs_the_same_whatever_its_n():
    def size(n):
        params = SamplingParams(n=n, stop=["a", "b"])
        tracemalloc.start()
        box = Mailbox("id", Prompt([20] * 100, None, None), params, VOCABULARY, abort=None)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert box.unfinished == n
        return held

    assert size(128) < size(1) + 1000
