"""Splits a reply, as it arrives, into reasoning, content and tool calls."""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TypeVar

from headrace.text.json_scanner import JsonScanner
from headrace.text.reply_format import CallFormat, ReplyFormat, Thinking, ThinkTags
from headrace.text.stop_strings import unfinished_start

T = TypeVar("T")
Waits = Generator[None, None, T]  # yields whenever it needs more text

_SPACE = re.compile(r"\s*")
_JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_NAME_HEAD = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*(?=\{)")


@dataclass(slots=True)
class ToolCall:
    """A call, or a piece of one. Only its first piece has `id` and `name`."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""  # JSON text


@dataclass(slots=True)
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Parses one choice. How the text is cut into pieces does not change what they add up to.

    Space around markers is dropped. What looks like a call but is none stays in the content.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.called = False  # there is a call, and none is left unfinished
        self._format = reply_format
        self._text = ""
        self._at = 0  # the text before this has been dealt with
        self._ended = False
        self._call_count = 0
        self._news = Reply()
        self._steps = self._parse() if reply_format.markers else None

    def push(self, text: str, last: bool = False) -> Reply:
        """What this text adds. Given all of the text at once, that is the whole reply."""
        if self._steps is None:
            return Reply(content=text)
        self._text += text
        self._ended = last
        next(self._steps, None)
        news = self._news
        self._news = Reply()
        if self._format.single_call:
            news.calls = [call for call in news.calls if call.index == 0]
        return news

    def _parse(self) -> Waits[None]:
        if self._format.think_tags:
            yield from self._reasoning(self._format.think_tags)
        form = self._format.calls
        if form:
            if form.unmarked:
                yield from self._calls(form)
            while (yield from self._pass_until(form.opening, "content")):
                if not (yield from self._calls(form)):
                    self._pass("content", self._text.index(form.opening, self._at) + len(form.opening))
        while True:
            self._pass("content", len(self._text))
            yield

    def _reasoning(self, tags: ThinkTags) -> Waits[None]:
        if not self._format.continues_thought:
            opened = yield from self._take(tags.opening)
            if not opened and self._format.thinking is not Thinking.BEGUN:
                return
            yield from self._skip_space()
        yield from self._pass_until(tags.closing, "reasoning")
        yield from self._take(tags.closing)
        yield from self._skip_space()

    def _calls(self, form: CallFormat) -> Waits[bool]:
        """Read all the calls that come next. False if there is none."""
        first = self._at
        while True:
            start = self._at
            marked = yield from self._take(form.opening)
            yield from self._take("[")
            yield from self._skip_space()
            if self._text.startswith("{", self._at):
                found = yield from self._json_call(form, marked)
            else:
                found = marked and form.name_first and (yield from self._name_first_call(form))
            if not found:
                self._at = start
                return start > first
            for punctuation in filter(None, ("]", form.closing, ",", ";")):
                yield from self._take(punctuation)
            yield from self._skip_space()

    def _json_call(self, form: CallFormat, marked: bool) -> Waits[bool]:
        whole = JsonScanner(self._at)
        while True:
            head = _JSON_HEAD.match(self._text, self._at)
            if head or whole.scan(self._text) or self._ended:
                break
            yield
        name, arguments = (head[1], "") if head else _read_call(self._text[self._at : whole.position])
        if not name or not (marked or name in self._format.tool_names):
            return False
        self._begin_call(form, name, arguments)
        if head:
            yield from self._arguments(head.end())
        while not (whole.scan(self._text) or self._ended):
            yield
        self._at = whole.position
        return True

    def _name_first_call(self, form: CallFormat) -> Waits[bool]:
        while self._text.find("{", self._at) < 0 and not self._ended:
            yield
        head = _NAME_HEAD.match(self._text, self._at)
        if head:
            self._begin_call(form, head[1], "")
            yield from self._arguments(head.end())
        return head is not None

    def _begin_call(self, form: CallFormat, name: str, arguments: str) -> None:
        self._news.calls.append(ToolCall(self._call_count, form.new_id(), name, arguments))
        self._call_count += 1
        self.called = True

    def _arguments(self, start: int) -> Waits[None]:
        scanner = JsonScanner(start)
        self._at = start
        while True:
            self.called = scanner.scan(self._text)
            piece = self._text[self._at : scanner.position]
            if piece:
                if not self._news.calls:
                    self._news.calls.append(ToolCall(self._call_count - 1))
                self._news.calls[-1].arguments += piece
                self._at = scanner.position
            if self.called or self._ended:
                return
            yield

    def _pass_until(self, marker: str, part: str) -> Waits[bool]:
        """Pass text on, up to the space before `marker`. False if the reply ends first."""
        while True:
            found = self._text.find(marker, self._at)
            if self._ended and found < 0:
                self._pass(part, len(self._text))
                return False
            end = found if found >= 0 else unfinished_start(self._text, marker, self._at)
            self._pass(part, self._at + len(self._text[self._at : end].rstrip()))
            if found >= 0:
                return True
            yield

    def _pass(self, part: str, end: int) -> None:
        setattr(self._news, part, getattr(self._news, part) + self._text[self._at : end])
        self._at = end

    def _take(self, expected: str) -> Waits[bool]:
        """Step over `expected` and the space before it, if that comes next."""
        while True:
            start = self._after_space()
            if self._text.startswith(expected, start):
                self._at = start + len(expected)
                return True
            if self._ended or not expected.startswith(self._text[start:]):
                return False
            yield

    def _skip_space(self) -> Waits[None]:
        while self._after_space() == len(self._text) and not self._ended:
            yield
        self._at = self._after_space()

    def _after_space(self) -> int:
        space = _SPACE.match(self._text, self._at)
        assert space
        return space.end()


def _read_call(text: str) -> tuple[str, str]:
    """The name and arguments of a call whose fields are not in the usual order. No name if it is not a call."""
    try:
        call = json.loads(text)
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        f"{call['name']}{arguments}".encode()  # an escape may have stood for a lone surrogate
    except (ValueError, KeyError, RecursionError):
        return "", ""
    return call["name"] if isinstance(call["name"], str) else "", arguments
