"""What makes a model of the registry a classifier. Every server imports this, so the rest is imported late."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from headrace.errors import InvalidRequestError
from headrace.learning.examples import Examples, label_key, quoted
from headrace.learning.prediction import Prediction
from headrace.llm.async_llm import AsyncLLM
from headrace.registry import Model, Registry

if TYPE_CHECKING:
    from headrace.learning.english import English
    from headrace.learning.expert import Expert
    from headrace.learning.labeller import Labeller


@dataclass(frozen=True)
class Recipe:
    """A model's attachment. `fallback` and `helper` are the names of other models."""

    examples: Examples
    min_confidence: float = 0.0  # below it, a message gets no label
    fallback_below: float = 0.0  # below it, a message goes on to `fallback`
    fallback: str | None = None
    english: "English | None" = field(default=None, repr=False)  # what it cannot read goes to `helper`
    helper: str | None = None

    async def attach(self, llm: AsyncLLM) -> "Expert":
        from headrace.learning.expert import expert_for

        return await expert_for(self, llm)

    def is_unsure(self, prediction: Prediction) -> bool:
        is_declined = prediction.label is None
        return bool(self.fallback) and not is_declined and prediction.confidence < self.fallback_below

    def among(self, prediction: Prediction, choices: Iterable[str], param: str) -> Prediction:
        """The prediction if only these labels may be given, in the caller's spelling and order."""
        known = {label_key(label): share for label, share in prediction.probabilities.items()}
        shares = {}
        for choice in choices:
            if label_key(choice) not in known:
                labels = ", ".join(map(quoted, prediction.probabilities))[:500]
                raise InvalidRequestError(f"this classifier has not learnt {quoted(choice)}: it has {labels}", param)
            shares[choice] = known[label_key(choice)]
        total = sum(shares.values())
        probabilities = {choice: share / total for choice, share in shares.items()}
        guess = max(shares, key=shares.__getitem__)
        confidence = round(prediction.confidence * shares[guess] / max(known.values()), 4)
        is_declined = prediction.label is None or confidence < self.min_confidence
        return Prediction(None if is_declined else guess, confidence, probabilities, guess, prediction.by_model)


def is_classifier(model: Model) -> bool:
    return isinstance(model.attachment, Recipe)


def labeller_of(registry: Registry, model: Model, priority: int = 0) -> "Labeller | None":
    """Only under a lease. None for a model that is no classifier."""
    if not is_classifier(model):
        return None
    from headrace.learning.labeller import Labeller

    return Labeller(registry, model, priority)
