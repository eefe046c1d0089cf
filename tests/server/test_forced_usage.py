"""`--enable-force-include-usage`, for gateways that bill by what passes through them."""

from tests.support.backends.scripted import BACKEND
from tests.support.servers.seeing import CHAT
from tests.support.servers.server import serve_command


def test_every_stream_reports_usage_whatever_its_client_asks(script):
    flags = ["--backend", BACKEND, "--served-model-name", "test", "--enable-force-include-usage"]
    with serve_command(script.folder, *flags) as server:
        chats = server.client.chat.completions
        told = chats.create(**CHAT).usage
        streams = [
            list(chats.create(**CHAT, stream=True)),
            list(chats.create(**CHAT, stream=True, stream_options={"include_usage": False})),
            list(server.client.completions.create(model="test", prompt="a", stream=True)),
        ]
    for chunks in streams:
        assert all(chunk.usage for chunk in chunks)
        assert chunks[-1].choices == []
        assert chunks[-1].usage.completion_tokens == told.completion_tokens
