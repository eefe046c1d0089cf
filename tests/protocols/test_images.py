"""Only the text model of a multimodal checkpoint is loaded, so every protocol refuses an image."""

import pytest

from tests.support.servers.ways import RefusedError, on, read_events

_PARTS = {
    "openai chat": {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    "responses": {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
}


@on("chat", "responses", "anthropic", "ollama", "fastchat", "http")
def test_an_image_is_a_400_that_names_it(way, server, submitted):
    path, body = way.request()
    if way.route in _PARTS:
        path, body = way.request([{"role": "user", "content": [_PARTS[way.route]]}])
    elif way.route == "ollama chat":
        body["messages"][0]["images"] = ["AAAA"]
    elif way.route == "triton http":
        body["image"] = "AAAA"
    else:
        body["images"] = ["AAAA"]
    with pytest.raises(RefusedError, match="image"):
        read_events(*server.request("POST", path, body))
    assert not submitted
