from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.servers.server import is_idle, wait_until


def choice(values, instructions="Which?"):
    return {"type": "choice", "instructions": instructions, "choices": [{"value": value} for value in values]}


def decide(server, text, *questions, **options):
    return server.client.decisions.create(model="test", input=text, questions=list(questions), **options)


@pytest.mark.parametrize("said", ["card", "cards", "card_lost", "查询", "查询余额", "查账", "n11111110"])
def test_any_of_255_labels_can_win_be_it_a_prefix_of_another_or_chinese(server, script, said):
    labels = ["card", "cards", "card_lost", "查询", "查询余额", "查账", *(f"n{number:08b}" for number in range(6, 255))]
    script.spell_out(said, after="<|assistant|>")
    (answer,) = decide(server, "text", choice(labels)).answers
    assert answer.choice == said and [each.value for each in answer.probabilities] == labels
    assert sum(each.probability for each in answer.probabilities) == pytest.approx(1)
    wait_until(lambda: is_idle(server.llm))


def test_booleans_and_strings_that_read_alike_stay_apart(server):
    (answer,) = decide(server, "text", choice([True, "true", False])).answers
    assert [each.value for each in answer.probabilities] == [True, "true", False]


@pytest.mark.parametrize(
    ("text", "questions", "words"),
    [
        ("text", [], "questions must"),
        ("text", [choice(["a"])], "2 to 255"),
        ("text", [choice(map(str, range(256)))], "2 to 255"),
        ("text", [choice(["a", "a"])], "twice"),
        ("text", [choice(["a", " "])], "empty"),
        ([{"role": "banana", "content": "text"}], [choice(["a", "b"])], r"input\[0\].role must be one of"),
        ("text", [{"type": "ranking", "instructions": ""}], "ranking"),
        ("x" * 9000, [choice(["a", "b"])], "maximum context length"),
        ([], [choice(["a", "b"])], "input must"),
        ([{"role": "user", "content": [{"type": "input_image"}]}], [choice(["a", "b"])], "input_image"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_question_is_a_400_that_says_why(server, text, questions, words):
    with pytest.raises(openai.BadRequestError, match=words):
        decide(server, text, *questions)


def test_a_client_that_leaves_takes_all_its_questions_along(server, script):
    script.say(step_seconds=0.05)
    questions = [choice(["a" * length for length in range(1, 40)], f"{number}?") for number in range(400)]
    with server.post_without_reading("/v1/decisions", {"input": "text", "questions": questions}):
        wait_until(lambda: server.llm.stats.waiting)
    wait_until(lambda: is_idle(server.llm))


def test_a_real_model_answers_each_type_of_question(real_server):
    levels = [{"label": label} for label in ("bad", "fine", "good")]
    questions = [
        choice(["sport", "food", "weather"], "What is the message about?") | {"name": "topic"},
        {"type": "predicate", "instructions": "Is the message about food?"},
        {"type": "score", "instructions": "How good was the meal?", "levels": levels},
    ]
    messages = [{"role": "user", "content": [{"type": "input_text", "text": "The food was good: soup and bread."}]}]
    reply = decide(real_server, messages, *questions, prompt_cache_key="key", safety_identifier="me")
    topic, about_food, meal = reply.answers
    assert (topic.name, about_food.name) == ("topic", None) and 0 < about_food.probability < 1
    assert topic.choice == max(topic.probabilities, key=lambda each: each.probability).value
    assert meal.score == pytest.approx(sum(each.value * each.probability for each in meal.probabilities))
    assert [each.label for each in meal.probabilities] == ["bad", "fine", "good"]

    usage = decide(real_server, "Rain.", *questions).usage
    assert usage.input_tokens - usage.input_tokens_details.cached_tokens < 3 * 12


def test_a_decision_is_the_same_alone_and_under_load(real_server):
    question = choice(["card lost", "card arrival", "card", "top up failed", "top up limit"])
    alone = decide(real_server, "My card is gone.", question, extra_body={"cache_salt": "alone"})
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda text: decide(real_server, text, question), [*"abc", "My card is gone.", *"defg"])
        assert list(replies)[3].answers == alone.answers


def test_labels_that_begin_alike_get_probabilities_of_their_own(real_server):
    levels = [{"label": label} for label in ("Very bad", "Bad", "OK", "Good", "Very good")]
    question = {"type": "score", "instructions": "Rate the review.", "levels": levels}
    (answer,) = decide(real_server, "It is good.", question).answers
    very_bad, *_, good, very_good = (each.probability for each in answer.probabilities)
    assert very_bad < 0.01 and 0.1 < very_good < good
    assert answer.score == pytest.approx(3.37, abs=0.1)
