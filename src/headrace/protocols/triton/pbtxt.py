"""Reads protobuf's text format without a schema, so that a config.pbtxt may hold any field of any Triton release."""

import re
from typing import Any

from headrace.errors import ConfigError

Message = dict[str, list[Any]]  # every field as if repeated; a value is a Message, or a scalar's text

_TOKEN = re.compile(r"""\s+|#.*|(?P<token>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S)""")
_CLOSING = {"{": "}", "<": ">"}
_QUOTES = ('"', "'")
_END = ""


def parse_pbtxt(text: str, source: str) -> Message:
    """Escapes in strings stay as they are written."""
    return _Parser(text, source).message(_END)


class _Parser:
    def __init__(self, text: str, source: str) -> None:
        self._text = text
        self._source = source
        self._tokens = ((match["token"], match.start()) for match in _TOKEN.finditer(text) if match["token"])
        self._token, self._position = _END, 0
        self._take()

    def message(self, closing: str) -> Message:
        fields: Message = {}
        while not self._accept(closing):
            if not self._token.isidentifier():
                raise self._expected("a field's name")
            values = fields.setdefault(self._take(), [])
            if not self._accept(":") and self._token not in ("[", *_CLOSING):
                raise self._expected("':'")
            values += self._list() if self._accept("[") else [self._value()]
            self._accept(",", ";")
        return fields

    def _list(self) -> list[Any]:
        values = []
        while not self._accept("]"):
            values.append(self._value())
            self._accept(",")
        return values

    def _value(self) -> Message | str:
        if self._token in _CLOSING:
            return self.message(_CLOSING[self._take()])
        if re.match(r"[\w.+-]", self._token):
            return self._take()
        pieces = []  # strings side by side are one
        while self._token.startswith(_QUOTES) and self._token not in _QUOTES:
            pieces.append(self._take()[1:-1])
        if not pieces:
            raise self._expected("a value")
        return "".join(pieces)

    def _take(self) -> str:
        token = self._token
        self._token, self._position = next(self._tokens, (_END, len(self._text.rstrip())))
        return token

    def _accept(self, *tokens: str) -> bool:
        if found := self._token in tokens:
            self._take()
        return found

    def _expected(self, what: str) -> ConfigError:
        line = self._text.count("\n", 0, self._position) + 1
        found = repr(self._token[:40]) if self._token else "the end of the file"
        return ConfigError(f"{self._source}, line {line}: expected {what}, and found {found}")
