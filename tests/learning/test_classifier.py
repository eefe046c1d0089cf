"""`headrace.Classifier`, on the real default encoders. A model wrote and labelled the texts."""

import csv

import numpy as np
import pytest

import headrace
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.learning import expert
from headrace.learning.english import english_of
from headrace.learning.examples import Example, gather
from headrace.learning.fallback import job_for
from headrace.learning.models import ENGLISH_ENCODER, MULTILINGUAL_ENCODER
from tests.support.servers.server import REAL_MODEL

MESSAGES = {
    "I think I lost my card on the train.": "lost_card",
    "How much money do I have left?": "balance",
    "I sent the jacket back and am still waiting to be reimbursed": "refund",
    "我的银行卡丢了": "lost_card",
    "一欧元能换多少日元": "exchange_rate",
    "Wie hoch ist mein Kontostand?": "balance",
    "Quiero un reembolso": "refund",
}
OFF_TOPIC = ["What's the weather like today?", "Tell me a joke", "asdfgh", "今天天气怎么样"]


@pytest.fixture(scope="module")
def classifier(bank):
    with headrace.Classifier(bank, min_confidence=0.5) as classifier:
        yield classifier


@pytest.fixture(scope="module")
def pairs(bank):
    with bank.open() as file:
        return [(row["text"], row["label"]) for row in csv.DictReader(file)]


def test_english_examples_label_any_language_and_decline_what_is_off_topic(classifier):
    predictions = classifier.classify([*MESSAGES, *OFF_TOPIC, " "])
    assert [each.label for each in predictions] == [*MESSAGES.values(), *[None] * 5]
    assert classifier.is_calibrated and classifier.encoder == ENGLISH_ENCODER
    for each in predictions:
        assert list(each.probabilities) == classifier.labels
        assert sum(each.probabilities.values()) == pytest.approx(1)
    assert predictions[:-1] == [classifier.classify(text)[0] for text in [*MESSAGES, *OFF_TOPIC]]


def test_a_long_text_is_judged_by_its_start_and_that_is_said(classifier, caplog):
    assert classifier.classify("My card was stolen. " * 100_000)[0].guess == "lost_card"
    assert "judged by their start: 1" in caplog.text


def test_many_texts_keep_their_order(classifier):
    predictions = classifier.classify([*MESSAGES, ""] * 50)
    assert [each.label for each in predictions] == [*MESSAGES.values(), None] * 50


def test_a_stream_is_read_only_a_block_ahead(classifier):
    texts = iter([""] * 100_000)
    next(classifier.stream(texts))
    assert len(list(texts)) > 98_000


@pytest.mark.full
def test_one_chinese_example_a_label_is_enough():
    examples = {"A": "我的卡丢了", "B": "我账户里还有多少钱", "C": "今天美元汇率是多少"}
    with headrace.Classifier(examples) as classifier:
        predictions = classifier.classify(["查一下余额", "银行卡被偷了", "一欧元能换多少日元", "I lost my card"])
        assert [each.label for each in predictions] == ["B", "A", "C", "A"]
        assert classifier.encoder == MULTILINGUAL_ENCODER
        assert not classifier.is_calibrated and classifier.cross_validate() is None


def test_a_head_is_cached_until_an_example_changes_and_a_wrong_label_is_pointed_out(classifier, pairs, monkeypatch):
    fits = []
    fit = expert.fit_head
    monkeypatch.setattr(expert, "fit_head", lambda *given: fits.append(1) or fit(*given))
    with headrace.Classifier(reversed(pairs), min_confidence=0.5) as again:
        assert again.classify("Where is my money?") == classifier.classify("Where is my money?")
        assert not fits and not again.suspects()
    with headrace.Classifier([*pairs, ("My card was stolen yesterday", "balance")]) as changed:
        assert fits == [1]
        surest, *neighbours = changed.suspects()
        assert (surest.example.row, surest.guess) == (41, "lost_card") and len(neighbours) <= 1


def test_only_english_goes_to_the_english_encoder(pairs):
    config = EngineConfig(model=ENGLISH_ENCODER)
    english = english_of([text for text, _ in pairs], config)
    assert all(
        map(
            english.reads,
            ["Am I overdrawn?", "i need a new card!!", "pleez unblok the pincode", "Where's my refund 😡"],
        )
    )
    others = ["Wo ist mein Geld?", "Donde esta mi dinero", "Ma carte est perdue", "Kartu saya hilang", "my card 丢了"]
    assert not any(map(english.reads, others))
    assert english_of(others[:4], config) is None


def test_the_fallback_model_sees_the_best_labels_and_their_nearest_examples():
    examples = gather([Example(row, f"{'abcde'[row // 3]}{row % 3}", "abcde"[row // 3]) for row in range(15)], {}, "")
    prediction = headrace.Prediction("b", 0.3, {"a": 0.2, "b": 0.4, "c": 0.01, "d": 0.19, "e": 0.2}, "b")
    cosines = np.linspace(1, 0, 15)
    cosines[0] = -np.inf
    job = job_for("message", prediction, examples, cosines)
    assert list(job.question.labels) == ["b", "a", "e", "d"]
    assert [turn["content"] for turn in job.messages[::2]] == [
        "e1",
        "e0",
        "d1",
        "d0",
        "b1",
        "b0",
        "a2",
        "a1",
        "message",
    ]
    assert [turn["content"] for turn in job.messages[1::2]] == list("eeddbbaa")


@pytest.mark.full
def test_a_real_chat_model_is_tried_on_the_unsure_examples(bank):
    with headrace.Classifier(bank, fallback=REAL_MODEL, fallback_below=0.9) as classifier:
        assert 0 < classifier.cross_validate().trial.asked < 40
        assert [each.by_model for each in classifier.classify(["Where is my refund?", "It is gone"])] == [False, True]
    with pytest.raises(ConfigError, match="is no encoder for a classifier: it generates text"):
        headrace.Classifier(bank, encoder=REAL_MODEL)
    with pytest.raises(ConfigError, match="is no chat model"):
        headrace.Classifier(bank, fallback=ENGLISH_ENCODER)
