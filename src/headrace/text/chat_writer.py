"""Runs a template so that it takes any history, text stays text, and no question or instruction goes missing."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace.checks import wrong_value
from headrace.errors import InvalidRequestError
from headrace.reply_syntax import HERMES, CallSyntax
from headrace.text.chat_template import DEFAULT_BUDGET, ChatTemplate, SlowTemplateError
from headrace.text.history import INSTRUCTING, Fit, HistoryFitter, has_calls
from headrace.text.marked_text import MarkedText
from headrace.text.markers import AddedTokens, Markers, find_markers
from headrace.text.messages import ROLES, Message, joined, parts_of
from headrace.text.samples import MARK
from headrace.text.sandbox import Budget
from headrace.text.shield import Shield
from headrace.text.template_traits import find_traits

logger = logging.getLogger(__name__)

# The fitting of a history looks these up in shielded messages and tools.
_FITTERS_WORDS = ("arguments", "description", "function", "id", "name", "parameters", "tool_call_id", "tool_calls")
_MUST_BE_HEARD = ("user", *INSTRUCTING)


@dataclasses.dataclass(slots=True)
class Chat:
    messages: list[Message]  # from `normalize_messages`
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the request's, with its tools
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    roles_with_tags: tuple[str, ...] = ("system", "developer", "assistant")  # may write think and call tags
    field: str = "messages"  # its name in the request


class _Change(NamedTuple):
    """What is done to a chat so that the template takes it."""

    fit: Fit
    keeps_system_role: bool = True


class ChatWriter:
    """What it has to learn about its template, it learns for the first chat, as the template is compiled then."""

    def __init__(
        self, source: str, defaults: Mapping[str, Any], tokens: AddedTokens, syntax: CallSyntax | None = None
    ) -> None:
        self.template = ChatTemplate(source, defaults)
        self._source = source
        self._tokens = tokens
        self._syntax = syntax
        self._fitter: HistoryFitter | None = None
        self._markers: Markers | None = None
        self._shields: dict[bool, Shield] = {}  # for chats with tools, and without
        self._has_described_tools = False

    def write(self, chat: Chat, budget: Budget = DEFAULT_BUDGET) -> MarkedText:
        self._check_roles(chat)
        shield = self.shield(budget, with_tools=bool(chat.variables.get("tools")) or has_calls(chat.messages))
        hidden = dataclasses.replace(
            chat,
            messages=[shield.hide_message(each, each["role"] in chat.roles_with_tags) for each in chat.messages],
            variables={name: shield.hide(value) for name, value in chat.variables.items()},
        )
        text, change = self._render_with_least_change(hidden, budget)
        if hidden == chat:
            return MarkedText.trusted(text)

        shielded = shield.reveal(text)
        if shielded.masked != shielded.text:
            return shielded
        # No marker is quoted, so the template may see the signs themselves: it might escape them, or sort by them.
        plain = self._fitted(chat, change, budget)
        text = self._render(plain, plain.messages, budget)
        if text == shielded.text or shield.markers_in(text) == shield.markers_in(shielded.text):
            return MarkedText.trusted(text)
        return shielded

    def shield(self, budget: Budget = DEFAULT_BUDGET, with_tools: bool = False) -> Shield:
        if with_tools not in self._shields:
            words = self.template.words
            if self._markers is None:
                own_roles = sorted(words.roles - {"system", "user", "assistant", "tool"})
                self._markers = find_markers(self.template.sampler(budget), words.constants, own_roles, self._tokens)
            markers = self._markers.with_written_calls(self._syntax or HERMES) if with_tools else self._markers
            self._shields[with_tools] = Shield(markers, {*words.constants, *words.attributes, *_FITTERS_WORDS})
        return self._shields[with_tools]

    def fitter(self, budget: Budget = DEFAULT_BUDGET) -> HistoryFitter:
        if self._fitter is None:
            self._fitter = HistoryFitter(find_traits(self.template.sampler(budget)), self._syntax)
        return self._fitter

    def _render_with_least_change(self, chat: Chat, budget: Budget) -> tuple[str, _Change]:
        refusals: list[InvalidRequestError] = []
        tried = None
        for fit in Fit:
            fitted = self._fitted(chat, _Change(fit), budget)
            if fitted == tried:
                continue
            tried = fitted
            try:
                return self._render_whole(chat, fitted, _Change(fit), budget)
            except SlowTemplateError:
                raise
            except InvalidRequestError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _render_whole(self, chat: Chat, fitted: Chat, change: _Change, budget: Budget) -> tuple[str, _Change]:
        """Some templates show a system message only in some chats, as Mistral's do if the user speaks last."""
        text = self._render(fitted, fitted.messages, budget)
        unheard = [] if self._plainly_holds(text, fitted.messages) else self._unheard(fitted, budget)
        if any(fitted.messages[index]["role"] in INSTRUCTING for index in unheard):
            change = change._replace(keeps_system_role=False)
            return self._render_whole(chat, self._fitted(chat, change, budget), change, budget)
        if unheard:
            name = f"{chat.field}[{unheard[0]}]"
            raise InvalidRequestError(f"the chat template leaves {name}, a user's message, out of the prompt", name)
        return text, change

    def _fitted(self, chat: Chat, change: _Change, budget: Budget) -> Chat:
        given_tools = chat.variables.get("tools")
        fitter = self.fitter(budget) if change.keeps_system_role else self.fitter(budget).without_system_role()
        messages, tools = fitter.fit(chat.messages, given_tools, change.fit, chat.continue_final_message)
        if given_tools and not tools and not self._has_described_tools:
            self._has_described_tools = True
            logger.info("The chat template does not show these tools, so the system prompt describes them")
        variables = {**chat.variables, "tools": tools} if given_tools else chat.variables
        return dataclasses.replace(chat, messages=messages, variables=variables)

    def _render(self, chat: Chat, messages: list[Message], budget: Budget) -> str:
        return self.template.render(
            messages, chat.add_generation_prompt, chat.continue_final_message, chat.variables, budget
        )

    def _check_roles(self, chat: Chat) -> None:
        for index, message in enumerate(chat.messages):
            role = message["role"]
            if role not in ROLES and role not in self.template.words.roles:
                known = ", ".join(dict.fromkeys([*ROLES, *sorted(self.template.words.roles)]))
                raise wrong_value(f"{chat.field}[{index}].role", f"one of {known}", role)

    def _plainly_holds(self, text: str, messages: list[Message]) -> bool:
        """Whether all messages are there in their order, and none that matters could be the template's words."""
        position = 0
        for message in messages:
            for part in parts_of(message["content"]):
                words = part.strip()
                position = text.find(words, position)
                if position < 0 or (message["role"] in _MUST_BE_HEARD and self._could_write(words)):
                    return False
                position += len(words)
        return True

    def _could_write(self, words: str) -> bool:
        return words in self._source or any(words in role for role in ROLES)

    def _unheard(self, chat: Chat, budget: Budget) -> list[int]:
        """The places of those left out. A template may escape or move a message, so each is known by a number."""
        numbered = list(chat.messages)
        expected = []
        for index, message in enumerate(chat.messages):
            content = joined(message["content"])
            if message["role"] in _MUST_BE_HEARD and content.strip():
                numbered[index] = message | {"content": f"{MARK}_{index}_{content}"}
                expected.append(index)
        text = self._render(chat, numbered, budget).upper()
        found = {rest.partition("_")[0] for rest in text.split(f"{MARK}_")[1:]}
        return [index for index in expected if str(index) not in found]
