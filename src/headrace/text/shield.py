"""Tells the markers that a template wrote from those that came with the messages.

A template may cut, join and wrap what it is given, so a marker can form that no single input holds. But every such
marker has a sign, like `<`, that came from outside. So a chat is rendered with stand-ins for those signs:
the markers that are left then are the template's own.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from headrace.checks import check_text
from headrace.text.marked_text import MarkedText, mask
from headrace.text.markers import Markers
from headrace.text.messages import THOUGHT_KEYS, Message
from headrace.text.patterns import any_of

_NO_SIGNS = frozenset("_-/=.,'\"\\\N{LOWER ONE EIGHTH BLOCK}")  # too common, or escaped in JSON
_FIRST_STAND_IN = 0xD900  # lone surrogates, which no valid text holds
_ESCAPED_STAND_IN = re.compile(r"\\u(d9[0-9a-f]{2})")  # as `tojson` and `repr` may write one
_OWN_TEXT = ("content", *THOUGHT_KEYS)


class Shield:
    def __init__(self, markers: Markers, known_words: Collection[str]) -> None:
        """`known_words` are those that the template looks up or compares with, and so have to stay as they are."""
        every = markers.of_turns | markers.within_turns
        self._marker = any_of(every)
        self._within_turns = markers.within_turns
        self._signs = "".join({sign for marker in every for sign in _signs(marker)})

        # A template that writes `'<' ~ key ~ '>'` makes a marker of a bare name.
        self._names = {marker.strip(self._signs).lower() for marker in every} - {"", *known_words}
        self._longest_name = max(map(len, self._names), default=0)

        initials = "".join(name[0] + name[0].upper() for name in self._names)
        hidden = sorted(set(self._signs + initials))
        self._stand_ins = {character: chr(_FIRST_STAND_IN + index) for index, character in enumerate(hidden)}

    def hide(self, value: Any) -> Any:
        """A copy, in whose strings no marker can form."""
        if isinstance(value, str):
            check_text("messages", value)
            return self._hide_name(self._hide_signs(value))
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self.hide(entry) for entry in value]
        if isinstance(value, tuple):
            return tuple(self.hide(entry) for entry in value)
        return value

    def hide_message(self, message: Message, keeps_tags: bool) -> Message:
        """With `keeps_tags`, its own text keeps the markers that stand within turns."""
        hidden = {}
        for key, value in message.items():
            if key == "role":
                hidden[key] = value
            elif key in _OWN_TEXT:
                hidden[key] = self._hide_but_tags(value) if keeps_tags else self.hide(value)
            else:
                hidden[self.hide(key)] = self.hide(value)
        return hidden

    def markers_in(self, text: str) -> list[str]:
        return self._marker.findall(text)

    def has_turn_marker(self, text: str) -> bool:
        return not self._within_turns.issuperset(self.markers_in(text))

    def reveal(self, with_stand_ins: str) -> MarkedText:
        """Put the signs back, and mask each marker that needs one of them."""
        with_stand_ins = _ESCAPED_STAND_IN.sub(self._unescape, with_stand_ins)

        def mask_if_quoted(marker: re.Match[str]) -> str:
            is_own = with_stand_ins.startswith(marker[0], marker.start())
            return marker[0] if is_own else mask(len(marker[0]))

        text = with_stand_ins
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return MarkedText(text, self._marker.sub(mask_if_quoted, text))

    def _unescape(self, escape: re.Match[str]) -> str:
        character = chr(int(escape[1], 16))
        return character if character in self._stand_ins.values() else escape[0]

    def _hide_but_tags(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._hide_but_tags(part) for part in value]
        hidden = self.hide(value)
        if isinstance(value, str) and hidden != value:
            for tag in self._within_turns:
                if tag in value:
                    hidden = hidden.replace(self._hide_signs(tag), tag)
        return hidden

    def _hide_signs(self, text: str) -> str:
        for sign in self._signs:
            if sign in text:
                text = text.replace(sign, self._stand_ins[sign])
        return text

    def _hide_name(self, text: str) -> str:
        word = text.strip()
        if len(word) <= self._longest_name and word.lower() in self._names and word[0] in self._stand_ins:
            return text.replace(word[0], self._stand_ins[word[0]], 1)
        return text


def _signs(marker: str) -> list[str]:
    signs = [each for each in marker if not (each.isalnum() or each.isspace() or each in _NO_SIGNS)]
    return signs or [marker.strip()[0]]
