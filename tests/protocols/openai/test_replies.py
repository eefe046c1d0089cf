import json

import openai
import pytest

from headrace.backends.interface import NO_TOKEN
from tests.support.backends.scripted import CHOSEN_LOGPROB, CONTEXT, RIVAL_LOGPROB, ScriptedModel
from tests.support.servers.server import serve_in_thread

HI = [{"role": "user", "content": "hi"}]


def events(server, path, **fields):
    status, body = server.request("POST", path, {"stream": True, **fields})
    *chunks, done, rest = body.decode().split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    assert all(chunk.startswith("data: ") for chunk in chunks)
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def test_replies_fit_the_clients_own_types(server):
    chat = server.post("/v1/chat/completions", {"model": "alias", "messages": HI, "logprobs": True, "n": 2})[1]
    reply = openai.types.chat.ChatCompletion.model_validate(chat, strict=True)
    assert (reply.model, reply.id[:9], [choice.index for choice in reply.choices]) == ("test", "chatcmpl-", [0, 1])
    openai.types.Completion.model_validate(server.post("/v1/completions", {"prompt": "hi"})[1], strict=True)
    for chunk in events(server, "/v1/chat/completions", messages=HI, stream_options={"include_usage": True}):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk, strict=True)


def test_each_streamed_choice_opens_with_its_role_and_no_usage_comes_unasked(server):
    chunks = events(server, "/v1/chat/completions", messages=HI, n=2)
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    assert not any("usage" in chunk for chunk in chunks)
    for index in range(2):
        first, *rest = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert first["delta"] == {"role": "assistant", "content": ""}
        assert ("".join(choice["delta"]["content"] for choice in rest), rest[-1]["finish_reason"]) == ("ok", "stop")


def test_running_usage_grows_to_the_final_usage(server, script):
    script.say("ok", "ok", step_seconds=0.005)
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(server, "/v1/completions", prompt="hi", stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts == sorted(counts), counts[-2:], chunks[-1]["choices"]) == (True, [3, 3], [])


@pytest.mark.parametrize("stream", [False, True])
def test_usage_counts_the_whole_prompt_after_a_cache_hit_and_salts_keep_tenants_apart(server, stream):
    def usage(salt):
        body = {"messages": [{"role": "user", "content": "x" * 197}], "cache_salt": f"{salt}{stream}"}
        if stream:
            reply = events(server, "/v1/chat/completions", **body, stream_options={"include_usage": True})[-1]
        else:
            reply = server.post("/v1/chat/completions", body)[1]
        usage = reply["usage"]
        return usage["prompt_tokens"], usage["total_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    assert [usage("a"), usage("a"), usage("b")] == [(200, 202, 0), (200, 202, 199), (200, 202, 0)]


def test_a_reply_is_valid_input_even_when_it_is_empty(server, script):
    script.say()
    message = server.client.chat.completions.create(model="test", messages=HI).choices[0].message
    with server.client.chat.completions.stream(model="test", messages=HI) as stream:
        streamed = stream.get_final_completion().choices[0].message
    history = [*HI, message, *HI, message.model_dump(), *HI, streamed.model_dump(), *HI]
    assert (
        server.client.chat.completions.create(model="test", messages=history).usage.prompt_tokens == 4 * 4 + 3 * 2 + 1
    )


def test_default_and_given_limits(server, script):
    script.say(*["ok"] * 40)

    def length(path, **fields):
        return server.post(path, fields)[1]["usage"]["completion_tokens"]

    assert length("/v1/completions", prompt="hi") == 16
    assert length("/v1/chat/completions", messages=HI) == 41
    assert length("/v1/chat/completions", messages=HI, max_tokens=3, max_completion_tokens=5) == 5


def test_the_models_generation_config_gives_defaults_that_a_request_overrides(tmp_path):
    model = ScriptedModel(tmp_path, template=None, max_new_tokens=2)
    model.say(end="ok")
    with serve_in_thread(model.config()) as server:
        assert server.client.completions.create(model="test", prompt="hi").choices[0].text == "okok"
        assert server.client.completions.create(model="test", prompt="hi", max_tokens=3).choices[0].text == "okokok"
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.client.chat.completions.create(model="test", messages=HI)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_several_prompts_give_n_choices_each_in_order(server, script, stream, as_ids):
    prompts = [script.tokenizer.encode(text).ids if as_ids else text for text in ("é", "bc")]
    reply = server.client.completions.create(model="test", prompt=prompts, n=2, echo=True, stream=stream)
    texts = [""] * 4
    for chunk in reply if stream else [reply]:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    assert texts == ["éok", "éok", "bcok", "bcok"]
    assert stream or (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 8)


@pytest.mark.parametrize("stream", [False, True])
def test_chat_logprobs_cover_every_token_with_its_bytes(server, script, stream):
    script.say(b"\xe9", b"\xb9", b"\xad", "ok", step_seconds=0.002)
    reply = server.client.chat.completions.create(
        model="test", messages=HI, logprobs=True, top_logprobs=2, max_tokens=4, stream=stream
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "鹭ok"
    assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [[CHOSEN_LOGPROB, RIVAL_LOGPROB]] * 4


def test_echo_scores_each_prompt_token_and_one_more_even_if_that_is_eos(server, script):
    script.say()
    prompt = [script.tokenizer.encode("abc").ids]
    reply = server.client.completions.create(model="test", prompt=prompt, echo=True, logprobs=1, max_tokens=1)
    logprobs = reply.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["a", "b", "c", "</s>"], [0, 1, 2, 3])
    assert logprobs.token_logprobs == [None, *[CHOSEN_LOGPROB] * 3]
    assert logprobs.top_logprobs == [None, *({token: CHOSEN_LOGPROB} for token in logprobs.tokens[1:])]


@pytest.mark.parametrize("prompt", ["a", "abc"])
def test_echo_with_no_new_tokens_scores_the_prompt_alone(server, prompt):
    reply = server.client.completions.create(model="test", prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    choice = reply.choices[0]
    assert (choice.text, choice.logprobs.tokens, reply.usage.completion_tokens) == (prompt, list(prompt), 0)


def test_a_failure_is_a_500_or_an_error_event_before_the_end(server, script):
    script.say("ok", NO_TOKEN)
    assert server.post("/v1/completions", {"prompt": "hi"})[0] == 500
    assert events(server, "/v1/completions", prompt="hi")[-1]["error"]["code"] == 500


def test_the_model_is_listed_under_each_of_its_names(server, script):
    cards = server.client.models.list().data
    assert [card.id for card in cards] == ["test", "alias"]
    assert (cards[0].root, cards[0].max_model_len) == (str(script.folder), CONTEXT)
