"""What users send stays out of the log and the headers, and keys do not leak through timing."""

import http.client
import logging
import pickle

from headrace.tenants.roster import Roster, members_for_keys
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
        assert {name for name, _ in response.getheaders()} == {"date", "content-length", "content-type", "x-request-id"}
    connection.close()
    assert server.post("/v1/completions", {"model": FORGERY, "prompt": "hi"})[0] == 404
    assert not caplog.records


def test_keys_are_compared_only_as_hashes_whatever_is_given():
    """How long a look-up takes then tells only of a hash, which no guess can be steered by."""
    roster = Roster(members_for_keys(["first", "a longer second"]))
    assert b"first" not in pickle.dumps(roster)
    for given, accepted in {"first": True, "a longer second": True, "firs": False, "": False}.items():
        assert bool(roster.tenant_of({b"authorization": f"Bearer {given}".encode()})) == accepted
