"""Asks a chat model about a message that the examples leave in doubt."""

import heapq

import numpy as np

from headrace.classify.chooser import Classification, Job
from headrace.classify.question import Question
from headrace.learning.examples import Examples
from headrace.learning.head import Floats
from headrace.learning.prediction import Prediction
from headrace.text.messages import Message

_CANDIDATES = 4
_SHOWN_OF_EACH = 2
_LONGEST_EXAMPLE = 200  # in characters
_LONGEST_MESSAGE = 1500
_INSTRUCTIONS = "Classify the user's message."


def job_for(text: str, prediction: Prediction, examples: Examples, cosines: Floats) -> Job:
    """The choice is among the best few labels. Their nearest examples are earlier turns, the nearest last.

    `cosines` are the message's with each example; one that must not be shown has minus infinity.
    """
    candidates = heapq.nlargest(_CANDIDATES, prediction.probabilities, key=prediction.probabilities.__getitem__)
    shown = []
    for label in candidates:
        rows = [row for row in examples.rows_of(label) if np.isfinite(cosines[row])]
        shown += heapq.nlargest(_SHOWN_OF_EACH, rows, key=cosines.__getitem__)
    messages: list[Message] = []
    for row in sorted(shown, key=cosines.__getitem__):
        example = examples.entries[row]
        messages.append({"role": "user", "content": example.text[:_LONGEST_EXAMPLE]})
        messages.append({"role": "assistant", "content": example.label})
    messages.append({"role": "user", "content": text[:_LONGEST_MESSAGE]})
    return Job(Question(_INSTRUCTIONS, {label: examples.labels[label] for label in candidates}), messages)


def overrule(prediction: Prediction, answer: Classification) -> None:
    """The candidates share their probability as the model would."""
    mass = sum(prediction.probabilities[label] for label in answer.probabilities)
    prediction.probabilities |= {label: mass * share for label, share in answer.probabilities.items()}
    prediction.label = answer.label
    prediction.by_model = True
