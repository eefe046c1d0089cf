"""`headrace serve` on a real model, through the real client."""

from concurrent.futures import ThreadPoolExecutor

import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_it_answers_a_question_from_the_prompt_that_transformers_builds(real_server, real_folder):
    from transformers import AutoTokenizer

    reply = real_server.client.chat.completions.create(
        model="test", messages=QUESTION, temperature=0, max_tokens=100, extra_body={"prompt_logprobs": 0}
    )
    expected = AutoTokenizer.from_pretrained(real_folder).apply_chat_template(QUESTION, add_generation_prompt=True)
    assert [int(*position) for position in reply.prompt_logprobs[1:]] == expected["input_ids"][1:]
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"


def test_seeded_streams_side_by_side_say_what_each_says_alone(real_server):
    def ask(seed, stream):
        return real_server.client.chat.completions.create(
            model="test", messages=[{"role": "user", "content": "写一首诗"}], seed=seed, max_tokens=12, stream=stream
        )

    with ThreadPoolExecutor(6) as pool:
        streamed = list(pool.map(lambda seed: "".join(c.choices[0].delta.content for c in ask(seed, True)), range(6)))
    assert streamed == [ask(seed, False).choices[0].message.content for seed in range(6)]
    assert len(set(streamed)) > 1


def test_scoring_a_greedy_answer_finds_it_greedy(real_server):
    complete = real_server.client.completions.create
    written = complete(model="test", prompt="One, two, three,", temperature=0, max_tokens=4, logprobs=0).choices[0]
    scored = complete(model="test", prompt=f"One, two, three,{written.text}", echo=True, logprobs=1, max_tokens=0)
    logprobs = scored.choices[0].logprobs
    assert logprobs.token_logprobs[-4:] == pytest.approx(written.logprobs.token_logprobs)
    assert logprobs.token_logprobs[-4:] == [max(top.values()) for top in logprobs.top_logprobs[-4:]]
