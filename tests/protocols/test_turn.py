"""What Responses and Messages do alike."""

import http.client
import os
import signal

import anthropic
import openai
import pytest

from tests.support.servers.server import serve_in_thread
from tests.support.servers.ways import on

on_both = on("responses", "anthropic")


@on_both
def test_a_header_names_the_keywords_that_are_not_enforced(way, server):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    with way.start(server, schema=schema, max_tokens=2) as connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert (response.status, response.getheader("x-headrace-unenforced")) == (200, "uniqueItems")


@on_both
def test_priority_reaches_the_engine_from_the_body_or_the_header(way, server, submitted):
    server.request("POST", *way.request(priority="3"))
    server.request("POST", *way.request(), {"x-vllm-priority": "-2"})
    assert [message.priority for message in submitted] == [3, -2]


def test_the_loss_of_the_engine_ends_a_stream_in_a_way_that_its_client_reads(script):
    script.say_for_ever()
    hi = [{"role": "user", "content": "hi"}]
    with (
        serve_in_thread(script.config()) as server,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client,
        client.messages.stream(model="test", max_tokens=8000, messages=hi) as message_events,
        server.client.responses.stream(model="test", input=hi) as response_events,
    ):
        os.kill(server.llm._process.pid, signal.SIGKILL)
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            message_events.until_done()
        seen = []
        with pytest.raises(openai.APIError, match="engine"):
            seen.extend(response_events)
        assert (seen[-1].type, seen[-1].response.error.code) == ("response.failed", "server_error")
