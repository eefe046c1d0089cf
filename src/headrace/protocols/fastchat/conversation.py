"""The model's chat template in FastChat's terms: it is the gateway that renders prompts, and it knows no Jinja."""

import os
import re
from dataclasses import dataclass
from typing import Any

from headrace.errors import InvalidRequestError
from headrace.text.chat_format import MARK, ChatFormat

_NO_COLON_TWO = 5  # the system text, then for each turn its role and text, and `sep` and `sep2` by turns


@dataclass(frozen=True)
class Conversation:
    """A prompt is `opening`, the system message and `after_system`, and then the turns."""

    opening: str = ""
    default_system: str = ""
    after_system: str = ""
    roles: tuple[str, str] = ("", "")
    after_answer: str = ""
    without_system: str | None = None  # what stands before the first question if the template then writes no system

    @classmethod
    def of(cls, template: ChatFormat | None) -> "Conversation":
        """Render a short conversation, and see what the template puts around its messages."""
        if template is None:  # completions need a conversation too, and use none of it
            return cls()
        before_question, *_ = _around(template, "user")
        try:
            opening, first, answer, second, last = _around(template, "system", "user", "assistant", "user")
        except InvalidRequestError:  # it has no system role, so that text goes in front of the first question
            (opening, answer, second, last), first = _around(template, "user", "assistant", "user"), "\n\n"
        user = os.path.commonprefix([first[::-1], second[::-1]])[::-1]  # noqa: RUF071 (of texts, not of paths)
        assistant = os.path.commonprefix([answer, last])  # noqa: RUF071
        default = re.fullmatch(f"{re.escape(opening)}(.*){re.escape(first)}", before_question, re.DOTALL)
        return cls(
            opening,
            default[1] if default else "",
            first.removesuffix(user),
            (user, assistant),
            second.removesuffix(user),
            None if default else before_question,
        )

    def json(self) -> dict[str, Any]:
        return {
            "name": "headrace",
            "system_template": f"{_escaped(self.opening)}{{system_message}}{_escaped(self.after_system)}",
            "system_message": self.default_system,
            "roles": self.roles,
            "messages": [],
            "offset": 0,
            "sep_style": _NO_COLON_TWO,
            "sep": "",
            "sep2": self.after_answer,
            "stop_str": None,
            "stop_token_ids": None,
        }

    def mend(self, prompt: str) -> str:
        """The gateway writes a system turn even when it is empty, which the template does not."""
        empty_system = self.opening + self.after_system + self.roles[0]
        if self.without_system is None or not empty_system.strip() or not prompt.startswith(empty_system):
            return prompt
        return self.without_system + prompt.removeprefix(empty_system)


def _around(template: ChatFormat, *roles: str) -> list[str]:
    pieces = template.render([{"role": role, "content": MARK} for role in roles]).split(MARK)
    if len(pieces) != len(roles) + 1:
        raise InvalidRequestError("FastChat cannot express this chat template: it does not write each message once")
    return pieces


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
