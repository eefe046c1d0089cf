"""Splits a reply, as it arrives, into events."""

from headrace.chat.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from headrace.errors import InvalidRequestError
from headrace.text import reply_parser
from headrace.text.bounded_json import load_json
from headrace.text.reply_format import ReplyFormat


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self._parser = reply_parser.ReplyParser(reply_format)
        self._arguments: str | None = None

    @property
    def called(self) -> bool:
        return self._parser.called

    def push(self, text: str, last: bool = False) -> list[Event]:
        news = self._parser.push(text, last)
        events: list[Event] = [Reasoning(news.reasoning)] if news.reasoning else []
        if news.content and self._arguments is None:
            events.append(Text(news.content))
            news.content = ""
        for call in news.calls:
            if call.id and call.name:
                events += [*self._end_call(), CallStart(call.index, call.id, call.name)]
                self._arguments = ""
            if call.arguments and self._arguments is not None:
                self._arguments += call.arguments
                events.append(Arguments(call.arguments))
        if news.content or last:
            events += self._end_call()
        return [*events, Text(news.content)] if news.content else events

    def _end_call(self) -> list[Event]:
        arguments = self._arguments
        self._arguments = None
        if arguments is None:
            return []
        try:
            return [CallEnd(isinstance(load_json(arguments, "arguments"), dict))]
        except InvalidRequestError:
            return [CallEnd(False)]
