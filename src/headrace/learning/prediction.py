"""What a classifier says of a text."""

import msgspec


class Prediction(msgspec.Struct):
    label: str | None  # None if the text was declined, or is empty
    confidence: float  # the chance that `guess` is right; it is low for a text that is off topic
    probabilities: dict[str, float]  # of each label, supposing that the text has one; they sum to 1
    guess: str | None  # the best label by the examples, even if the text was declined
    by_model: bool = False  # the fall-back model chose `label`
