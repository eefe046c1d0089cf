"""What users send stays out of the log and the headers, and keys do not leak through timing."""

import hmac
import http.client
import logging

from headrace.server.auth import Keys
from headrace.text.encoder import Encoder
from tests.support.servers.ways import on

SECRET = "my card is 4111"
FORGERY = "x\r\nset-cookie: a=b\n\x1b[2Jforged line"


@on()
def test_neither_prompts_nor_answers_are_logged(server, script, way, caplog, capfd):
    caplog.set_level(logging.DEBUG, "headrace")
    script.spell_out(SECRET)
    assert way.ask(server, SECRET, max_tokens=100).text == SECRET
    assert "4111" not in caplog.text + "".join(capfd.readouterr())


def test_an_unexpected_error_that_quotes_a_user_is_escaped_and_cut_short(server, monkeypatch, caplog):
    def quoting(self, text, *options):
        raise RuntimeError(text)

    monkeypatch.setattr(Encoder, "encode", quoting)
    status, reply = server.post("/v1/completions", {"prompt": FORGERY + "y" * 500 + SECRET})
    assert (status, "forged" in str(reply)) == (500, False)
    assert r"x\r\nset-cookie: a=b\n\x1b[2J" in caplog.text and "in quoting" in caplog.text
    assert SECRET not in caplog.text and "\x1b[2J" not in caplog.text


def test_users_text_reaches_neither_a_header_nor_the_log(server, caplog):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    for path in ("/x%0d%0aset-cookie:%20a=b", "/v2/models/x%0d%0aset-cookie:%20a=b"):
        connection.request("GET", path)
        response = connection.getresponse()
        assert b"set-cookie" in response.read()
        assert {name for name, _ in response.getheaders()} == {"date", "content-length", "content-type"}
    connection.close()
    assert server.post("/v1/completions", {"model": FORGERY, "prompt": "hi"})[0] == 404
    assert not caplog.records


def test_every_key_is_compared_in_constant_time_whatever_is_given(monkeypatch):
    compare, compared = hmac.compare_digest, []
    monkeypatch.setattr(hmac, "compare_digest", lambda *pair: compared.append(list(map(len, pair))) or compare(*pair))
    keys = Keys(["first", "a longer second"])
    for given, accepted in {"first": True, "a longer second": True, "firs": False, "": False}.items():
        compared.clear()
        assert bool(keys.tenant_of(f"Bearer {given}")) == accepted
        assert compared == [[32, 32]] * 2
