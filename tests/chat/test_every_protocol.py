"""What holds on every protocol: streams add up, replies are accepted as history, and no turn is computed twice."""

import json
import random

import pytest
from tokenizers import AddedToken

from tests.support.backends.scripted import ScriptedModel
from tests.support.chat_clients import CLIENTS
from tests.support.models.toy_tokenizers import byte_level
from tests.support.servers.server import serve_in_thread
from tests.text.test_real_templates import published_templates

END = "<|im_end|>"
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
STRADDLING = ["call>\n", ">\n<", '{"', '"}}', "\n</", "k>\n", "\n<tool", ": {", "ter>\n</"]  # tokens across markers


def hermes(city):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': {'city': city, 'days': 2}})}\n</tool_call>"


def xml(city):
    pairs = f"<parameter=city>\n{city}\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    return f"<tool_call>\n<function=weather>\n{pairs}</function>\n</tool_call>"


# By template: how it writes a call, what stands between text and a call, and how a reply opens.
MODELS = {
    "qwen3": (hermes, "\n", "<think>\nLet me see.\n</think>\n\n"),
    "qwen3_coder": (xml, "\n\n", ""),
    "smollm2": (hermes, "\n", ""),  # it shows no tools, and its tags are no tokens
}


@pytest.fixture(scope="module", params=MODELS)
def server(request, tmp_path_factory):
    tokenizer = byte_level(more_pieces=[piece.encode() for piece in STRADDLING])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in ("<|im_start|>", END)])
    if request.param != "smollm2":
        tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    template = published_templates()[request.param]
    ends = [tokenizer.token_to_id(END)]
    script = ScriptedModel(tmp_path_factory.mktemp(request.param), tokenizer, template, eos_token_id=ends)
    with serve_in_thread(script.config()) as server:
        server.script = script
        server.call, server.gap, server.opening = MODELS[request.param]
        yield server


def cut_anywhere(text, script, chance):
    """At each place a long token that fits, or a single byte. The grammar may force others, and so garble a call."""
    long_tokens = STRADDLING + [tag for tag in TAGS if script.tokenizer.token_to_id(tag) is not None]
    long_tokens = chance.choice([long_tokens, []])
    tokens = []
    while text:
        piece = chance.choice([text[0], *(piece for piece in long_tokens * 3 if text.startswith(piece))])
        tokens += [piece] if len(piece) > 1 else [bytes([byte]) for byte in piece.encode()]
        text = text[len(piece) :]
    return tokens


@pytest.mark.parametrize("protocol", CLIENTS)
def test_any_output_streams_as_its_whole_and_is_accepted_as_history(server, protocol):
    chance = random.Random(protocol.__name__)
    call = server.call("Oslo")
    fragments = [
        call,
        call,
        server.call('鹭"\\'),
        call.replace('"Oslo"', "Oslo"),
        *TAGS,
        "So",
        "é",
        " ",
        "\n",
        "{",
        "<",
    ]
    ends = set()
    for _ in range(12):
        chosen = chance.choices([*fragments, call[: chance.randrange(len(call))]], k=chance.randint(0, 3))
        chosen.insert(chance.randint(0, len(chosen)), chance.choice([call, ""]))
        tokens = cut_anywhere(chance.choice(["", "<think>"]) + "".join(chosen), server.script, chance)
        server.script.say(*tokens, end=END, step_seconds=chance.choice([0, 0.0005]))
        limit = chance.choice([len(tokens) + 20, chance.randint(1, len(tokens) + 1)])
        client = protocol(server)
        client.tell("Weather?")
        whole, keep_whole = client.ask(False, limit)
        streamed, keep_streamed = client.ask(True, limit)
        assert streamed == whole, chosen
        ends.add((whole.end, bool(whole.calls)))

        chance.choice([keep_whole, keep_streamed])("Mild")
        client.tell("Go on.")
        server.script.say("ok", end=END)
        assert client.ask(False, 5)[0].text == "ok"
    assert len(ends) >= 3


@pytest.mark.parametrize("protocol", CLIENTS)
def test_each_of_ten_turns_with_tools_computes_only_what_is_new(server, protocol):
    totals = server.llm.metrics.totals
    client = protocol(server)
    client.tell(f"Plan a trip with {protocol.__name__}.")
    computed_so_far = 0
    for turn in range(10):
        calls = [server.call(f"Town {turn}"), server.call("Oslo")][: 1 + turn % 2]
        text = f"Step {turn}.{server.gap}" if turn % 3 == 0 else ""
        server.script.spell_out(server.opening + text + "\n".join(calls), end=END)
        prompt_before = totals.prompt_tokens
        cached_before = totals.cached_tokens
        said, keep = client.ask(turn % 2 == 0, 400)
        assert len(said.calls) == len(calls)
        assert totals.cached_tokens - cached_before >= computed_so_far, turn
        computed_so_far = totals.prompt_tokens - prompt_before + said.tokens - 1  # the last is only drawn
        keep(f"Mild on day {turn}")
