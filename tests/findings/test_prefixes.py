import random

from hypothesis import given
from hypothesis import strategies as st

from headrace.findings.prefixes import PrefixSample, PrefixSurvey


def noise(length, seed):
    return "".join(map(chr, random.Random(seed).choices(range(1000, 50_000), k=length)))


def last_sample(*prompts, reused=0):
    survey = PrefixSurvey(shortest_run=64)
    return [survey.sample(prompt, len(prompt), reused) for prompt in prompts][-1]


@given(head=st.integers(0, 100), stamps=st.tuples(*[st.integers(1, 80)] * 3), body=st.integers(64, 300))
def test_a_varying_part_of_any_length_is_located_exactly(head, stamps, body):
    prompts = [noise(head, 1) + mark * size + noise(body, 2) + mark for mark, size in zip("abc", stamps, strict=True)]
    start = head + stamps[-1]
    assert last_sample(*prompts) == PrefixSample(start + body + 1, head, 0, start, start + body)


def test_a_long_instruction_is_found_behind_a_long_document():
    sample = last_sample(*(noise(3000, seed) + noise(1000, 9) for seed in range(3)))
    assert (sample.run_start, sample.run_end) == (3000, 4000)


def test_unrelated_prompts_and_short_common_phrases_strand_nothing():
    assert last_sample(*(noise(500, seed) for seed in range(3))).stranded == 0
    assert last_sample(*(mark + noise(63, 1) + mark for mark in "abc")).stranded == 0


def test_a_prompt_that_comes_again_under_another_start_is_no_template():
    assert last_sample("a" + noise(200, 1), "a" + noise(200, 2), "b" + noise(200, 1)).stranded == 0


def test_the_best_of_several_earlier_prompts_counts():
    sample = last_sample(*(mark + noise(200, 1) for mark in "abc"), noise(200, 2), "b" + noise(200, 1) + "?")
    assert (sample.shared, sample.stranded) == (201, 0)


def test_what_the_cache_supplied_after_all_is_not_stranded():
    assert last_sample(*(mark + noise(200, 1) for mark in "abc"), reused=201).stranded == 0


def test_only_the_start_of_a_huge_prompt_is_read():
    sample = last_sample(noise(100_000, 1), noise(100_000, 1))
    assert (sample.length, sample.shared) == (100_000, 8192)
