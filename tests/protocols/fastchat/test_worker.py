"""The worker's routes, as its readers see them."""

import json

import pytest

from tests.support.backends.scripted import ScriptedModel
from tests.support.servers.server import is_idle, serve_in_thread, wait_until


def frames(server, **body):
    status, data = server.request("POST", "/worker_generate_stream", body)
    assert (status, data[-1:]) == (200, b"\0")
    return list(map(json.loads, data[:-1].split(b"\0")))


def test_frames_only_grow_and_the_last_text_comes_twice(server, script):
    script.say("ok", b" \xe9\xb9", b"\xad", " EN", "D", "ED now", step_seconds=0.06)
    *before, last = frames(server, prompt="Hi ", stop=["", "ENDED"], temperature=None, top_p=0)
    assert (last["text"], last["finish_reason"]) == ("Hi ok 鹭 ", "stop")
    assert last["usage"] == {"prompt_tokens": 3, "completion_tokens": 6, "total_tokens": 9}
    assert before[-1] == last | {"finish_reason": None}
    assert len(before) > 2
    assert all(last["text"].startswith(frame["text"]) and frame["finish_reason"] is None for frame in before)


def test_a_whole_reply_is_the_last_frame_and_holds_256_tokens_at_most(server, script):
    script.say(end="ok")
    status, reply = server.post("/worker_generate", {"prompt": "Hi", "echo": False})
    assert (status, reply["text"], reply["finish_reason"]) == (200, "ok" * 256, "length")
    assert frames(server, prompt="Hi", echo=False)[-1] == reply


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ({"prompt": ""}, 40302, "at least one token"),
        ({"prompt": "a", "max_new_tokens": 0}, 40302, "max_new_tokens"),
        ({"prompt": "a", "best_of": 2}, 40302, "best_of is not supported"),
        ({"prompt": "a", "model": "other"}, 40301, "does not exist"),
        ({"prompt": "a", "model": "maximum context length"}, 40301, "does not exist"),
        ({"prompt": "a" * 9000}, 40303, "8192 tokens, and the 9000"),
    ],
)
def test_a_failure_is_a_200_with_a_code(server, body, code, words):
    status, reply = server.post("/worker_generate", body)
    assert (status, reply["error_code"], words in reply["text"]) == (200, code, True)
    assert frames(server, **body) == [reply]


def test_the_gateway_can_measure_a_prompt_that_is_too_long(server):
    assert server.post("/count_token", {"prompt": "a" * 9000}) == (200, {"count": 9000, "error_code": 0})
    assert server.post("/model_details", {}) == (200, {"context_length": 8192})


@pytest.mark.parametrize("route", ["/worker_generate", "/worker_generate_stream"])
def test_the_status_counts_a_request_until_its_client_leaves(server, script, route):
    script.say_for_ever()
    with server.post_without_reading(route, {"prompt": "a", "max_new_tokens": 8000}):
        wait_until(lambda: server.llm.stats.running == 1)
        status = server.post("/worker_get_status", None)[1]
        assert status == {"model_names": ["test", "alias"], "speed": 1, "queue_length": 1}
    wait_until(lambda: is_idle(server.llm))


def test_what_a_request_leaves_out_comes_from_the_models_own_settings(tmp_path, submitted):
    with serve_in_thread(ScriptedModel(tmp_path, do_sample=False, repetition_penalty=1.2).config()) as server:
        server.post("/worker_generate", {"prompt": "a"})
        server.post("/worker_generate", {"prompt": "a", "temperature": 0.5})
    assert [(each.params.temperature, each.params.repetition_penalty) for each in submitted] == [(0, 1.2), (0.5, 1.2)]
