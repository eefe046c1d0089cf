"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from headrace.reply_syntax import spellings

ANY_TEXT = "/(?s:.*)/"

_TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


class Lark:
    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` are the tokens that no text matches, and that a grammar has to name by their ids."""
        self.token_ids = token_ids
        self._names: dict[tuple[str, str], str] = {}  # by options and body
        self._lines: list[str] = []

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        if (options, body) not in self._names:
            self._names[options, body] = self._add("rule_", options, body)
        return self._names[options, body]

    def terminal(self, body: str) -> str:
        if ("terminal", body) not in self._names:
            self._names["terminal", body] = self._add("TERMINAL_", "", body)
        return self._names["terminal", body]

    def define(self, name: str, body: str) -> None:
        """For a rule that is used before its body is known."""
        self._lines.append(f"{name}: {body}")

    def part(self, text: str) -> str:
        """A part of a syntax, in any of its spellings."""
        return either(self.literal(spelling) for spelling in spellings(text)) if text else ""

    def literal(self, text: str) -> str:
        words = []
        plain = ""
        for piece in _TAG.split(text):
            if piece in self.token_ids:
                words += [quoted(plain)] if plain else []
                words.append(f"<[{self.token_ids[piece]}]>")
                plain = ""
            else:
                plain += piece
        return " ".join([*words, quoted(plain)] if plain or not words else words)

    def tokens_in(self, text: str) -> list[str]:
        return [piece for piece in _TAG.findall(text) if piece in self.token_ids]

    def up_to(self, marker: str, before: str = ANY_TEXT) -> str:
        """Text that ends with its first `marker`, be that a token or spelled out."""
        spelled = self.rule(f"{before} {quoted(marker)}", "[lazy]")
        return f"({spelled} | {before} {self.literal(marker)})" if self.tokens_in(marker) else spelled

    def _add(self, prefix: str, options: str, body: str) -> str:
        name = f"{prefix}{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
