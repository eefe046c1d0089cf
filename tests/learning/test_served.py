"""`headrace serve --classifier`, through the real clients."""

import enum
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
import pydantic
import pytest

from headrace.cli.serve.models import Wishes
from headrace.errors import ConfigError
from tests.support.servers.server import serve_command, wait_until

LOST = "I think I lost my card on the train."
JOKE = "Tell me a joke"
LABELS = ["balance", "exchange_rate", "lost_card", "refund"]
CHAT = [
    {"role": "system", "content": "Answer with balance, exchange_rate, lost_card or refund. " * 100},
    {"role": "user", "content": "Where is my refund?"},
    {"role": "assistant", "content": "refund"},
    {"role": "user", "content": LOST},
]


@pytest.fixture(scope="module")
def server(bank, tmp_path_factory):
    moods = tmp_path_factory.mktemp("served") / "moods.csv"
    moods.write_text("text,label\nI love it,glad\nI hate it,angry\n")
    flags = ["--classifier", f"bank={bank}", "--classifier", f"mood={moods}", "--min-confidence", 0.5]
    with serve_command(*flags) as server:
        server.moods = moods
        yield server


def choice(values):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": value} for value in values]}


def test_classifiers_are_listed_and_their_helpers_are_not(server):
    assert server.request("GET", "/health")[0] == 200
    assert [model.id for model in server.client.models.list()] == ["bank", "mood"]
    client = ollama.Client(server.url)
    assert len(client.list().models) == 2 and client.show("bank").capabilities == ["completion"]


def test_classify_has_vllms_shape_and_a_confidence(server):
    status, reply = server.post("/classify", {"model": "bank", "input": [LOST, "我的银行卡丢了", JOKE, ""]})
    assert status == 200 and (reply["object"], reply["model"], reply["labels"]) == ("list", "bank", LABELS)
    assert [(each["index"], each["label"]) for each in reply["data"]] == list(enumerate(["lost_card"] * 2 + [None] * 2))
    first = reply["data"][0]
    assert first["num_classes"] == 4 and first["probs"][2] >= first["confidence"] - 1e-4 > 0.9
    assert reply["calibrated"] and reply["usage"]["prompt_tokens"] > 20
    assert server.post("/classify", {"messages": CHAT})[1]["data"] == [first]
    assert not server.post("/classify", {"model": "mood", "input": "Wonderful"})[1]["calibrated"]


def test_many_clients_get_what_each_would_alone(server):
    def ask(number):
        return server.post("/classify", {"input": [f"I lost {number} cards"] * (1 + number % 3)})[1]["data"]

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(ask, range(40))) == list(map(ask, range(40)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": "card " * 300}, "256 tokens, and input 0 has 302"),
        ({"input": []}, "at least one"),
        ({"input": [LOST, 7]}, "input[1]"),
        ({"input": [LOST] * 2049}, "2048"),
        ({"messages": CHAT[:1]}, "must have a user's message"),
    ],
)
def test_bad_input_is_refused(server, fields, message):
    status, reply = server.post("/classify", fields)
    assert status == 400 and message in reply["error"]["message"].replace("2,048", "2048")


def test_a_long_input_is_cut_on_request(server):
    assert server.post("/classify", {"input": LOST * 50, "truncate_prompt_tokens": -1})[0] == 200


def test_a_decision_is_among_the_choices_in_the_clients_spelling(server):
    def decide(text, values):
        return server.client.decisions.create(model="bank", input=text, questions=[choice(values)]).answers[0]

    answer = decide(LOST, ["Refund", "Lost card"])
    assert answer.choice == "Lost card" and sum(each.probability for each in answer.probabilities) == pytest.approx(1)
    assert decide(LOST, ["refund", "balance"]).type == decide(JOKE, LABELS).type == "refusal"
    with pytest.raises(openai.BadRequestError, match="has not learnt 'mortgage'"):
        decide(LOST, ["refund", "mortgage"])


def test_a_chat_is_answered_with_the_label_in_every_protocol(server):
    create = server.client.chat.completions.create
    reply = create(model="bank", messages=CHAT, max_tokens=4096, temperature=0, n=2)
    assert [(each.message.content, each.finish_reason) for each in reply.choices] == [("lost_card", "stop")] * 2
    chunks = create(model="bank", messages=CHAT, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "lost_card"
    assert create(model="bank", messages=[{"role": "user", "content": JOKE}]).choices[0].message.content == ""

    with server.client.responses.stream(model="bank", input=LOST) as stream:
        assert stream.get_final_response().output_text == "lost_card"
    claude = anthropic.Anthropic(base_url=server.url, api_key="none")
    with claude.messages.stream(model="bank", messages=CHAT[1:], max_tokens=1024) as stream:
        assert stream.get_final_text() == "lost_card"
    client = ollama.Client(server.url)
    assert client.chat("bank", CHAT).message.content == client.generate("bank", LOST).response == "lost_card"


def test_a_chat_may_ask_for_the_label_as_json(server):
    class Answer(pydantic.BaseModel):
        intent: enum.Enum("Intent", {label: label.upper() for label in LABELS})
        confidence: float

    class Essay(pydantic.BaseModel):
        intent: str
        reason: str

    parse = server.client.chat.completions.parse
    answer = parse(model="bank", messages=CHAT, response_format=Answer).choices[0].message.parsed
    assert answer.intent.value == "LOST_CARD" and answer.confidence > 0.9
    for options in ({"response_format": Essay}, {"logprobs": True}):
        with pytest.raises(openai.BadRequestError, match="a classifier"):
            parse(model="bank", messages=CHAT, **options)


@pytest.mark.full
def test_a_changed_file_is_learnt_again_on_sighup(server):
    server.moods.write_text("text,label\nI love it,glad\nI hate it,angry\nI am scared,afraid\n")
    server.process.send_signal(signal.SIGHUP)
    for text in ("I am scared", "我很害怕"):
        body = {"model": "mood", "input": text}
        wait_until(lambda body=body: server.post("/classify", body)[1]["data"][0]["label"] == "afraid")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--classifier a.csv", "takes NAME=EXAMPLES"),
        ("--classifier a=BANK --classifier a=BANK --encoder e", "two models have the name 'a'"),
        ("--classifier a=BANK --fallback-below 0.5", "needs a MODEL"),
        ("model --min-confidence 0.5", "needs --classifier"),
    ],
)
def test_flags_that_cannot_work_are_refused(bank, words, message):
    with pytest.raises(ConfigError, match=message):
        Wishes([word.replace("BANK", str(bank)) for word in words.split()]).models()


@pytest.mark.full
def test_unsure_messages_go_on_to_the_model_beside_it(bank, script, tmp_path):
    script.say("r")  # where the labels part
    config = tmp_path / "flags.yaml"
    model = script.config()
    config.write_text(f"models:\n  chat:\n    model: {model.model}\n    backend: {model.backend}\n")
    flags = ["--classifier", f"bank={bank}", "--encoder", "sentence-transformers/all-MiniLM-L6-v2"]
    with serve_command("chat", "--config", config, *flags, "--fallback-below", 0.5) as server:
        _, reply = server.post("/classify", {"input": [LOST, "It is gone"]})
        assert [each["label"] for each in reply["data"]] == ["lost_card", "refund"]
        status, reply = server.post("/classify", {"model": "chat", "input": LOST})
        assert status == 400 and "does not classify" in reply["error"]["message"]


@pytest.mark.full
def test_a_model_with_a_head_answers_as_in_transformers():
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A delight from start to end.", "Dull, and far too long."]
    with serve_command(name) as server:
        _, reply = server.post("/classify", {"input": texts})
    for ours, theirs in zip(reply["data"], pipeline("text-classification", name)(texts), strict=True):
        assert (ours["label"], ours["num_classes"]) == (theirs["label"], 2)
        assert ours["confidence"] == max(ours["probs"]) == pytest.approx(theirs["score"], abs=0.01)
