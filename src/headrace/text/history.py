"""Fits any conversation to one template, so that the template refuses nothing and silently drops nothing.

A message is changed only by what stands before it and in its own turn. So the prompt of a conversation that grows
keeps its beginning, and with it its place in the cache.
"""

import enum
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from headrace.reply_syntax import HERMES, CallSyntax
from headrace.text.messages import THOUGHT_KEYS, Message, joined
from headrace.text.template_traits import Traits
from headrace.text.written_calls import describe_tools, write_calls, write_result

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
INSTRUCTING = ("system", "developer")


class Fit(enum.IntEnum):
    """How much is changed. Each step is tried only if the template has refused the one before."""

    LOOSE = enum.auto()  # what the template is known to leave out
    ALTERNATING = enum.auto()  # also, the user and the assistant take turns
    CALLS_AS_TEXT = enum.auto()
    ALL_AS_TEXT = enum.auto()  # the tools too


@dataclass(frozen=True, slots=True)
class HistoryFitter:
    traits: Traits
    syntax: CallSyntax | None  # the template's own, if it is a known one

    def describes_tools(self, fit: Fit) -> bool:
        return self.syntax is None or not self.traits.tools or fit >= Fit.ALL_AS_TEXT

    def without_system_role(self) -> "HistoryFitter":
        """One that joins every system message to the user's."""
        return replace(self, traits=replace(self.traits, system=False, late_system=False))

    def fit(
        self, messages: list[Message], tools: list[Any] | None, fit: Fit, continues: bool
    ) -> tuple[list[Message], list[Any] | None]:
        """The messages and the tools to give to the template. With `continues`, the model goes on with the last."""
        traits = self.traits
        if fit >= Fit.CALLS_AS_TEXT:
            traits = replace(traits, calls=False, results=False, lone_results=False)
        if fit >= Fit.ALTERNATING:
            traits = replace(traits, several_systems=False, late_system=False)
            tools = tools and [_with_all_fields(tool) for tool in tools]
        messages = _join_parts_of_turns(messages)
        if has_calls(messages):
            messages = list(self._fit_calls(messages, traits))
        if tools and self.describes_tools(fit):
            messages = _with_instructions(messages, describe_tools(tools, self.syntax or HERMES))
            tools = None
        messages = _fit_systems(messages, traits)
        if fit >= Fit.ALTERNATING:
            said = [each for each in messages if _says_something(each) or (continues and each is messages[-1])]
            messages = _user_first(_alternating(said, traits))
        elif tools and not traits.tools_without_user:
            messages = _user_first(messages)
        return messages, tools

    def _fit_calls(self, messages: list[Message], traits: Traits) -> Iterator[Message]:
        ids = _CallIds(short=not traits.long_ids)
        for message, results in _with_their_results(messages):
            if message and "tool_calls" in message:
                calls, results = ids.pair(message["tool_calls"], results)
                yield from self._exchange(message | {"tool_calls": calls}, results, traits)
                continue
            if message:
                yield message
            yield from results if traits.lone_results else _as_users(results)

    def _exchange(self, message: Message, results: list[Message], traits: Traits) -> Iterator[Message]:
        """A message with calls, and their results."""
        calls = message["tool_calls"]
        if self.syntax is None or not traits.calls:
            syntax = self.syntax or HERMES
            text = syntax.gap.join(filter(None, [joined(message["content"]), write_calls(calls, syntax)]))
            yield _without(message, "tool_calls") | {"content": text}
            yield from results if self.syntax and traits.lone_results else _as_users(results)
            return
        if joined(message["content"]).strip() and not traits.text_before_calls:
            yield _without(message, "tool_calls")
            message = _without(message, *THOUGHT_KEYS) | {"content": ""}
        answers = {result["tool_call_id"]: result for result in results}
        for group in [calls] if traits.several_calls else [[call] for call in calls]:
            yield message | {"tool_calls": group}
            message = {"role": "assistant", "content": ""}
            own = [answers[call["id"]] for call in group if call["id"] in answers]
            yield from own if traits.results else _as_users(own)
        yield from _as_users([result for result in results if result["tool_call_id"] is None])


def has_calls(messages: list[Message]) -> bool:
    """Or results."""
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


class _CallIds:
    """Gives every call an id that the template takes, and every result its call's id and name."""

    def __init__(self, short: bool) -> None:
        self._short = short
        self._numbers = (f"{number:09}" for number in itertools.count(1))
        self._used: set[str] = set()

    def pair(self, calls: list[Message], results: list[Message]) -> tuple[list[Message], list[Message]]:
        """The results come in the order of their calls, since few templates show ids. Any that has none comes last."""
        waiting: dict[str, list[int]] = {}  # the places of the calls with no result yet, by the client's id
        for place, call in reversed(list(enumerate(calls))):
            waiting.setdefault(str(call.get("id")), []).append(place)
        answers: dict[int, Message] = {}
        unnamed = []
        for result in results:
            if places := waiting.get(str(result.get("tool_call_id"))):
                answers[places.pop()] = result
            else:
                unnamed.append(result)
        unanswered = [place for place in range(len(calls)) if place not in answers]
        answers.update(zip(unanswered, unnamed, strict=False))

        calls = [call | {"id": self._id_for(call.get("id"))} for call in calls]
        paired = [
            {"name": calls[place]["function"]["name"], **answers[place], "tool_call_id": calls[place]["id"]}
            for place in sorted(answers)
        ]
        return calls, paired + [result | {"tool_call_id": None} for result in unnamed[len(unanswered) :]]

    def _id_for(self, given: object) -> str:
        chosen = given if isinstance(given, str) else ""
        while not chosen or chosen in self._used or (self._short and not _SHORT_ID.fullmatch(chosen)):
            chosen = next(self._numbers)
        self._used.add(chosen)
        return chosen


def _with_their_results(messages: list[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Each message, and the results that follow it. Those after a remark go back to the call that they name."""
    groups: list[tuple[Message | None, list[Message]]] = [(None, [])]
    open_calls: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool":
            open_calls.get(str(message.get("tool_call_id")), groups[-1][1]).append(message)
            continue
        groups.append((message, []))
        if message["role"] == "assistant":
            open_calls = {str(call["id"]): groups[-1][1] for call in message.get("tool_calls", ()) if "id" in call}
    return groups


def _join_parts_of_turns(messages: list[Message]) -> list[Message]:
    """Some clients send a turn's thought, its text and each of its calls as messages of their own."""
    kept: list[Message] = []
    for is_assistants, group in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        run = list(group)
        in_parts = any("tool_calls" in message or not message["content"] for message in run)
        kept += [_merged(run)] if is_assistants and in_parts else run
    return kept


def _fit_systems(messages: list[Message], traits: Traits) -> list[Message]:
    first = list(itertools.takewhile(lambda message: message["role"] in INSTRUCTING, messages))
    rest = messages[len(first) :]
    if not traits.late_system:
        rest = _instructions_as_users(rest)
    if first and not traits.system:
        opening = [*first, *rest[:1]] if rest and rest[0]["role"] == "user" else first
        return [_merged(opening) | {"role": "user"}, *rest[len(opening) - len(first) :]]
    if len(first) > 1 and not traits.several_systems:
        first = [_merged(first)]
    return first + rest


def _instructions_as_users(messages: list[Message]) -> list[Message]:
    """Each stays in its place, and joins the user's messages beside it."""
    kept: list[Message] = []
    for _, group in itertools.groupby(messages, lambda message: message["role"] in ("user", *INSTRUCTING)):
        run = list(group)
        instructs = any(message["role"] in INSTRUCTING for message in run)
        kept += [_merged(run) | {"role": "user"}] if instructs else run
    return kept


def _with_instructions(messages: list[Message], text: str) -> list[Message]:
    added = {"role": "system", "content": text}
    if messages[0]["role"] in INSTRUCTING:
        return [_merged([messages[0], added]), *messages[1:]]
    return [added, *messages]


def _says_something(message: Message) -> bool:
    return message["role"] != "assistant" or "tool_calls" in message or bool(joined(message["content"]).strip())


def _alternating(messages: list[Message], traits: Traits) -> list[Message]:
    """Nobody speaks twice in a row."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        would_lose_text = has_calls(run) and not traits.text_before_calls
        turns += [_merged(run)] if role in ("user", "assistant") and not would_lose_text else run
    return turns


def _user_first(messages: list[Message]) -> list[Message]:
    """After any system messages."""
    first = list(itertools.takewhile(lambda message: message["role"] in INSTRUCTING, messages))
    rest = messages[len(first) :]
    if rest and rest[0]["role"] == "user":
        return messages
    return [*first, {"role": "user", "content": " "}, *rest]


def _as_users(results: list[Message]) -> list[Message]:
    text = "\n".join(write_result(joined(result["content"])) for result in results)
    return [{"role": "user", "content": text}] if results else []


def _merged(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    merged = run[0] | {"content": "\n\n".join(filter(None, (joined(message["content"]) for message in run)))}
    for key in THOUGHT_KEYS:
        if thoughts := [message[key] for message in run if key in message]:
            merged[key] = "\n\n".join(thoughts)
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _with_all_fields(tool: dict[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return {"type": "function", "function": {"description": "", **function, "parameters": parameters}}


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}
