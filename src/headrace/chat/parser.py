"""Splits a reply, as it arrives, into events."""

import re
import secrets

from headrace.chat.arguments import PairReader, read_json
from headrace.chat.cursor import Cursor, Waits
from headrace.chat.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from headrace.errors import InvalidRequestError
from headrace.reply_syntax import CHANNEL, END, MESSAGE, START, CallSyntax, ThinkTags, spellings
from headrace.text.bounded_json import load_json
from headrace.text.reply_format import ReplyFormat, Thinking

_CALL_ID = re.compile(r"\w*")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


class ReplyParser:
    """Parses one choice. How the text is cut into pieces does not change what the events add up to.

    Space around markers is dropped. What looks like a call but is none stays text.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.called = False  # there is a call, and the last one is complete
        self._format = reply_format
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._call_count = 0
        self._arguments: list[str] = []
        self._steps = self._parse() if reply_format.think_tags or reply_format.calls else None

    def push(self, text: str, last: bool = False) -> list[Event]:
        """What this text adds."""
        if self._steps is None:
            return [Text(text)] if text else []
        self._cursor.text += text
        self._cursor.ended = last
        next(self._steps, None)
        events = self._events
        self._events = []
        return events

    def _parse(self) -> Waits[None]:
        syntax = self._format.calls
        if syntax and syntax.channels:
            yield from self._messages()
            return
        if self._format.think_tags:
            yield from self._thought(self._format.think_tags, syntax)
        if syntax:
            yield from self._text_and_calls(syntax)
        yield from self._cursor.pass_until((), self._emit_text)

    def _thought(self, tags: ThinkTags, syntax: CallSyntax | None) -> Waits[None]:
        cursor = self._cursor
        if not self._format.continues_thought:
            yield from cursor.skip_space()
            opened = yield from cursor.take(tags.opening)
            if not opened and self._format.thinking is not Thinking.BEGUN:
                cursor.at = 0
                return
            yield from cursor.skip_space()
        markers = [tags.closing, syntax.opening] if syntax else [tags.closing]
        while True:
            start = cursor.at
            found = yield from cursor.pass_until(markers, self._emit_reasoning, trim=True)
            if syntax is None or found != syntax.opening:
                break
            space = self._space_since(start)
            if (yield from self._is_draft(tags, syntax)) or not (yield from self._calls(syntax)):
                self._emit_reasoning(space + found)
                cursor.at += len(found)
        yield from cursor.take(tags.closing)
        yield from cursor.skip_space()

    def _is_draft(self, tags: ThinkTags, syntax: CallSyntax) -> Waits[bool]:
        """A call within a thought counts if the thought ends with a call, or is never closed. That takes waiting."""
        cursor = self._cursor
        start = cursor.at
        cursor.at += len(syntax.opening)
        is_draft = True
        if (yield from cursor.take(syntax.lead)) and (yield from self._name(syntax)):
            rest, closed = yield from cursor.read_until([tags.closing])
            ending = (syntax.closing or syntax.after_arguments or "}").strip()
            is_draft = closed is not None and not rest.rstrip().endswith(ending)
        cursor.at = start
        return is_draft

    def _text_and_calls(self, syntax: CallSyntax) -> Waits[None]:
        cursor = self._cursor
        if syntax.unmarked:
            start = cursor.at
            yield from cursor.skip_space()
            if not (yield from self._calls(syntax)):
                cursor.at = start
        while True:
            start = cursor.at
            if not (yield from cursor.pass_until([syntax.opening], self._emit_text, trim=True)):
                return
            space = self._space_since(start)
            if not (yield from self._calls(syntax)):
                self._emit_text(space + syntax.opening)
                cursor.at += len(syntax.opening)

    def _space_since(self, start: int) -> str:
        passed = self._cursor.text[start : self._cursor.at]
        return passed[len(passed.rstrip()) :]

    def _calls(self, syntax: CallSyntax) -> Waits[bool]:
        """Read the calls of one opening. If there is none, the cursor stays where it was."""
        cursor = self._cursor
        start = cursor.at
        yield from cursor.take(syntax.opening)
        if not ((yield from cursor.take(syntax.lead)) and (yield from self._call(syntax))):
            cursor.at = start
            return False
        while syntax.separator and self.called:
            start = cursor.at
            if not ((yield from cursor.take(syntax.separator)) and (yield from self._call(syntax))):
                cursor.at = start
                break
        yield from self._skip(syntax.closing)
        yield from cursor.skip_space()
        return True

    def _call(self, syntax: CallSyntax) -> Waits[bool]:
        name = yield from self._name(syntax)
        if name is None or not self._may_call(name):
            return False
        self._start_call(name)
        if syntax.pairs:
            reader = PairReader(self._cursor, syntax.pairs, self._format.tools[name], self._emit_arguments)
            yield from reader.read(syntax.after_arguments)
        elif (yield from read_json(self._cursor, self._emit_arguments)):
            yield from self._skip(syntax.after_arguments)
        self._end_call()
        return True

    def _name(self, syntax: CallSyntax) -> Waits[str | None]:
        """Step over a call's head, up to its arguments."""
        cursor = self._cursor
        if not (yield from cursor.take(syntax.before_name)):
            return None
        name = yield from cursor.take_any(self._format.tools)
        if name and syntax.id_marker and (yield from cursor.take(syntax.id_marker)):
            yield from cursor.read_run(_CALL_ID)
        return name if name and (yield from cursor.take(syntax.after_name)) else None

    def _skip(self, part: str) -> Waits[None]:
        """Step over a closing part, or as much of it as was written before the reply was cut off."""
        cursor = self._cursor
        if not (yield from cursor.take(part)) and cursor.ended:
            rest = cursor.text[cursor.at :]
            if any(spelling.startswith(rest) for spelling in spellings(part)):
                cursor.at = len(cursor.text)

    def _messages(self) -> Waits[None]:
        """Harmony. Headers are often malformed, so only the words that matter are looked for in them."""
        cursor = self._cursor
        while True:
            header, found = yield from cursor.read_until([MESSAGE])
            if found is None:
                if not header.startswith((CHANNEL, START)):  # otherwise it is the cut-off syntax alone
                    self._emit_text(header)
                return
            recipient = _RECIPIENT.search(header)
            if recipient and self._may_call(recipient[1]):
                self._start_call(recipient[1])
                yield from cursor.pass_until([END], self._emit_arguments)
                self._end_call()
            else:
                emit = self._emit_reasoning if f"{CHANNEL}analysis" in header else self._emit_text
                yield from cursor.pass_until([END], emit)
            yield from cursor.take(END)

    def _may_call(self, name: str) -> bool:
        return name in self._format.tools and not (self._format.single_call and self._call_count)

    def _start_call(self, name: str) -> None:
        self._events.append(CallStart(self._call_count, _new_id(self._format.short_ids), name))
        self._call_count += 1
        self._arguments.clear()

    def _end_call(self) -> None:
        try:
            self.called = isinstance(load_json("".join(self._arguments), "arguments"), dict)
        except InvalidRequestError:
            self.called = False
        self._events.append(CallEnd(self.called))

    def _emit_text(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def _emit_reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text))

    def _emit_arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._events.append(Arguments(text))


def _new_id(short: bool) -> str:
    return secrets.token_hex(5)[:9] if short else f"chatcmpl-tool-{secrets.token_hex(16)}"
