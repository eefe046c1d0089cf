"""What a model is asked, and the prompt that asks it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headrace.checks import check_text
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_LABELS
from headrace.text.chat_format import ChatFormat
from headrace.text.chat_template import DEFAULT_BUDGET, SlowTemplateError
from headrace.text.chat_writer import Chat
from headrace.text.marked_text import MarkedText
from headrace.text.messages import Message
from headrace.text.samples import ANSWER, MARK, QUESTION
from headrace.text.sandbox import Budget


@dataclass(frozen=True)
class Question:
    instructions: str
    labels: Mapping[str, str | None]  # each with its description

    @classmethod
    def checked(cls, instructions: str, labels: Sequence[tuple[str, str | None]], field: str) -> "Question":
        check_text("instructions", instructions)
        if not 2 <= len(labels) <= MAX_LABELS:
            raise InvalidRequestError(f"{field} must have 2 to {MAX_LABELS} entries, not {len(labels)}", field)
        for label, description in labels:
            check_text(field, label)
            check_text(f"a description in {field}", "" if description is None else description)
            if not label.strip():
                raise InvalidRequestError(f"{field} has an empty label", field)
        if len(dict(labels)) < len(labels):
            raise InvalidRequestError(f"{field} has the same label twice", field)
        return cls(instructions, dict(labels))

    @property
    def system_prompt(self) -> str:
        lines = "\n".join(f"{label}: {about}" if about else label for label, about in self.labels.items())
        return f"{self.instructions}\n\nLabels:\n{lines}\n\nAnswer with exactly one of these labels and nothing else."

    def prompt(
        self, messages: list[Message], field: str, chat_format: ChatFormat, budget: Budget = DEFAULT_BUDGET
    ) -> MarkedText:
        """What all inputs share comes first, so that it is computed once."""
        system = {"role": "system", "content": self.system_prompt}
        try:
            return _up_to_answer([system, *messages], field, chat_format, budget)
        except SlowTemplateError:
            raise
        except InvalidRequestError:
            _up_to_answer(messages, field, chat_format, budget)  # whose error counts the messages as the caller does
            raise


def lead_in(chat_format: ChatFormat) -> str:
    """What the template writes between an input and its label."""
    return _up_to_answer([QUESTION], "input", chat_format, DEFAULT_BUDGET).text.rpartition(MARK)[2]


def _up_to_answer(messages: list[Message], field: str, chat_format: ChatFormat, budget: Budget) -> MarkedText:
    """Cut from a finished turn, since the generation prompt of a reasoning model would ask it to think."""
    chat = Chat([*messages, ANSWER], add_generation_prompt=False, roles_with_tags=("assistant",), field=field)
    prompt = chat_format.write(chat, budget)
    end = prompt.text.rfind(MARK)
    if end < 0:
        raise InvalidRequestError("the chat template leaves the assistant's answer out, so no label can follow", field)
    return prompt.cut(0, end)
