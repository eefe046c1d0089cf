import random

import pytest
from sklearn.metrics import accuracy_score, f1_score

from headrace.learning.assessment import Assessment
from headrace.learning.evaluation import Evaluation
from headrace.learning.examples import Example, gather
from headrace.learning.prediction import Prediction


def evaluated(rows):
    evaluation = Evaluation("abcd")
    for row, (truth, guess, confidence) in enumerate(rows):
        evaluation.add(Example(row, f"text {row}", truth), Prediction(guess, confidence, {}, guess))
    return evaluation


def test_the_figures_are_those_of_scikit_learn():
    draws = random.Random(0)
    rows = [(draws.choice("aabc"), draws.choice("abbd"), draws.random()) for _ in range(500)]
    truths, guesses, _ = zip(*rows, strict=True)
    evaluation = evaluated(rows)
    assert evaluation.accuracy == pytest.approx(accuracy_score(truths, guesses))
    assert evaluation.macro_f1 == pytest.approx(f1_score(truths, guesses, average="macro"))


def test_a_label_with_a_decimal_point_is_the_whole_number():
    evaluation = Evaluation(["1", "2"])
    evaluation.add(Example(1, "text", "1.0"), Prediction("1", 0.9, {}, "1"))
    assert evaluation.accuracy == 1


def test_the_cut_for_a_precision_answers_as_much_as_it_can():
    evaluation = evaluated([("a", "a", 0.95), ("a", "b", 0.92), ("A", "a", 0.57), ("b", "b", 0.57), ("a", "b", 0.1)])
    assert evaluation.cut_for(0.75) == (0.57, 0.8, 0.75)
    assert evaluation.cut_for(1) == (0.95, 0.2, 1)
    assert evaluation.calibration_error == pytest.approx((0.87 + 0.86 + 0.1) / 5)
    (confusion,) = evaluation.confusions(5)
    assert confusion[:3] == ("a", "b", 2) and [sample.row for sample in confusion.samples] == [1, 4]


@pytest.mark.parametrize(
    ("mended", "spoilt", "verdict"), [(20, 5, "helps"), (5, 20, "does harm"), (12, 8, "makes no difference")]
)
def test_the_report_says_whether_the_model_helps(mended, spoilt, verdict):
    evaluation = evaluated([("unheard of", "a", 0.2)])
    for guess, label in [("b", "a")] * mended + [("a", "b")] * spoilt:
        evaluation.add(Example(1, "text", "a"), Prediction(label, 0.3, {}, guess, by_model=True))
    examples = gather([], {"a": "", "b": ""}, "test")
    said = "\n".join(Assessment(examples, "encoder", False, [], 0.95, True, evaluation=evaluation).lines())
    assert f"The fall-back model {verdict}" in said
    assert f"it got {mended} right, and the examples alone {spoilt}" in said
    assert "that were not learnt, such as 'unheard of'" in said
