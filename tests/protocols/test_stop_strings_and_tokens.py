"""Stop strings that meet a special token or `min_tokens`, on every protocol."""

from tests.support.servers.ways import on


@on()
def test_a_stop_string_may_be_a_special_token_or_hold_one_or_begin_one(way, server, script):
    script.say("ok", "\n", "<|user|>", "yes", "!", end="pass")
    assert way.ask(server, stop=["<|user|>"], max_tokens=6)[:2] == ("ok\n", "stop")
    assert way.ask(server, stop=["\n<|user|>yes"], max_tokens=6)[:2] == ("ok", "stop")
    assert way.ask(server, stop=["<|us"], max_tokens=6)[:2] == ("ok\n", "stop")


@on()
def test_a_special_token_that_stops_nothing_stays_out_of_the_text(way, server, script):
    script.say("ok", "<|user|>", "yes")
    assert way.ask(server, stop=["ok<|user|>no"]).text == "okyes"
    assert way.ask(server, stop=["user", "|"]).text == "okyes"
    assert way.ask(server, stop=["ok<|user|>yes!"], max_tokens=2).text == "ok"
    assert way.ask(server, stop=["kye"]).text == "o"


@on()
def test_a_stop_string_may_end_in_the_models_end_token(way, server, script):
    script.say("ok", "\n")
    assert way.ask(server, stop=["\n</s>"])[:2] == ("ok", "stop")


@on("openai", "responses", "anthropic", "triton")
def test_a_special_stop_string_is_shown_when_that_is_asked_for(way, server, script):
    script.say("ok", "<|a|>", "<|user|>", "yes")
    assert way.ask(server, stop=["<|user|>"], include_stop_str_in_output=True).text == "ok<|user|>"


@on("openai", "responses", "anthropic", "triton")
def test_a_stop_string_counts_if_it_ends_after_min_tokens_wherever_it_began(way, server, script):
    script.say("4", ",", " ", "5", ",", " ", "6", end="ok")
    assert way.ask(server, stop=[", 5"], min_tokens=3, max_tokens=8)[:2] == ("4", "stop")
    assert way.ask(server, stop=[", 5"], min_tokens=4, max_tokens=8)[:2] == ("4, 5, 6ok", "length")
    script.say("#", "#", "#", end="ok")
    assert way.ask(server, stop=["##"], min_tokens=2, max_tokens=8)[:2] == ("#", "stop")
