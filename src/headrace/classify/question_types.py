"""The types of question, as `/v1/decisions` and a pinned prompt's file give them."""

import json
from typing import Any, ClassVar

import msgspec

from headrace.classify.question import Question
from headrace.text.messages import content_text


class BaseQuestion(msgspec.Struct, tag_field="type", tag=str.lower, kw_only=True):
    labels_field: ClassVar[str] = "choices"

    instructions: str | list[Any]
    name: str | None = None

    def labels(self) -> list[tuple[str, str | None]]:
        """Each with its description."""
        raise NotImplementedError

    def checked(self, field: str) -> Question:
        instructions = content_text(self.instructions, f"{field}.instructions")
        return Question.checked(instructions, self.labels(), f"{field}.{self.labels_field}")


class Predicate(BaseQuestion):
    def labels(self) -> list[tuple[str, str | None]]:
        return [("Yes", None), ("No", None)]


class Option(msgspec.Struct):
    value: str | bool
    description: str | None = None


class Choice(BaseQuestion, kw_only=True):
    choices: list[Option]

    def labels(self) -> list[tuple[str, str | None]]:
        """Beside the boolean true, the string "true" goes in quotes."""
        booleans = {json.dumps(option.value) for option in self.choices if isinstance(option.value, bool)}
        labels = []
        for option in self.choices:
            if isinstance(option.value, bool) or option.value in booleans:
                labels.append((json.dumps(option.value), option.description))
            else:
                labels.append((option.value, option.description))
        return labels


class Level(msgspec.Struct):
    label: str
    description: str | None = None


class Score(BaseQuestion, kw_only=True):
    labels_field: ClassVar[str] = "levels"

    levels: list[Level]

    def labels(self) -> list[tuple[str, str | None]]:
        return [(level.label, level.description) for level in self.levels]


AnyQuestion = Predicate | Choice | Score
