"""Runs a template so that text stays text, and no user's message goes missing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from headrace.checks import wrong_value
from headrace.errors import InvalidRequestError
from headrace.text.chat_template import DEFAULT_BUDGET, ChatTemplate
from headrace.text.conversation import ROLES, Message, joined, parts_of
from headrace.text.marked_text import MarkedText
from headrace.text.markers import AddedTokens, find_markers
from headrace.text.samples import MARK
from headrace.text.sandbox import Budget
from headrace.text.shield import Shield


@dataclasses.dataclass(slots=True)
class Chat:
    messages: list[Message]  # from `normalize_messages`
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the request's, with its tools
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    roles_with_tags: tuple[str, ...] = ("system", "developer", "assistant")  # may write think and call tags
    field: str = "messages"  # its name in the request


class ChatWriter:
    def __init__(self, source: str, defaults: Mapping[str, Any], tokens: AddedTokens) -> None:
        self.template = ChatTemplate(source, defaults)
        self._source = source
        self._tokens = tokens
        self._shield: Shield | None = None

    def write(self, chat: Chat, budget: Budget = DEFAULT_BUDGET) -> MarkedText:
        self._check_roles(chat)
        shield = self.shield(budget)
        hidden = [shield.hide_message(each, each["role"] in chat.roles_with_tags) for each in chat.messages]
        variables = {name: shield.hide(value) for name, value in chat.variables.items()}
        text = self._render(chat, hidden, variables, budget)
        if not self._plainly_holds(text, hidden):
            self._check_users_are_heard(chat, hidden, variables, budget)
        if hidden == chat.messages and variables == chat.variables:
            return MarkedText.trusted(text)

        shielded = shield.reveal(text)
        if shielded.masked != shielded.text:
            return shielded
        # No marker is quoted, so the template may see the signs themselves: it might escape them, or sort by them.
        text = self._render(chat, chat.messages, chat.variables, budget)
        if text == shielded.text or shield.markers_in(text) == shield.markers_in(shielded.text):
            return MarkedText.trusted(text)
        return shielded

    def shield(self, budget: Budget = DEFAULT_BUDGET) -> Shield:
        """Made for the first chat, as the template is compiled then."""
        if self._shield is None:
            words = self.template.words
            own_roles = sorted(words.roles - {"system", "user", "assistant", "tool"})
            markers = find_markers(self.template.sampler(budget), words.constants, own_roles, self._tokens)
            self._shield = Shield(markers, {*words.constants, *words.attributes})
        return self._shield

    def _render(self, chat: Chat, messages: list[Message], variables: Mapping[str, Any], budget: Budget) -> str:
        return self.template.render(
            messages, chat.add_generation_prompt, chat.continue_final_message, variables, budget
        )

    def _check_roles(self, chat: Chat) -> None:
        for index, message in enumerate(chat.messages):
            role = message["role"]
            if role not in ROLES and role not in self.template.words.roles:
                known = ", ".join(dict.fromkeys([*ROLES, *sorted(self.template.words.roles)]))
                raise wrong_value(f"{chat.field}[{index}].role", f"one of {known}", role)

    def _plainly_holds(self, text: str, messages: list[Message]) -> bool:
        """Whether all messages are there in their order, and no user's can be confused with the template's words."""
        position = 0
        for message in messages:
            for part in parts_of(message["content"]):
                words = part.strip()
                position = text.find(words, position)
                if position < 0 or (message["role"] == "user" and self._could_write(words)):
                    return False
                position += len(words)
        return True

    def _could_write(self, words: str) -> bool:
        return words in self._source or any(words in role for role in ROLES)

    def _check_users_are_heard(
        self, chat: Chat, messages: list[Message], variables: Mapping[str, Any], budget: Budget
    ) -> None:
        """A template may escape or move a message, so it gets a number that it can be known by."""
        numbered = list(messages)
        expected = []
        for index, message in enumerate(messages):
            content = joined(message["content"])
            if message["role"] == "user" and content.strip():
                numbered[index] = message | {"content": f"{MARK}_{index}_{content}"}
                expected.append(index)
        text = self._render(chat, numbered, variables, budget).upper()
        found = {rest.partition("_")[0] for rest in text.split(f"{MARK}_")[1:]}
        for index in expected:
            if str(index) not in found:
                name = f"{chat.field}[{index}]"
                raise InvalidRequestError(f"the chat template leaves {name}, a user's message, out of the prompt", name)
