"""Which of a command's flags a word means, by vLLM's rules."""

import argparse
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from headrace.settings.foreign import plain_name


class Dialect(NamedTuple):
    """How the vLLM command that one of ours replaces names its flags. Only its flags may be shortened."""

    aliases: Mapping[str, str] = {}  # other spellings, each with the flag that it stands for
    current: Collection[str] = ()  # names as in Python, unless they are among the next two
    newest: Collection[str] = ()  # since 0.36
    retired: Collection[str] = ()


class FlagNames:
    def __init__(self, parser: argparse.ArgumentParser) -> None:
        """The parser's default for `dialect`, if it has one, says what else its flags are called."""
        self._parser = parser
        self._actions = parser._option_string_actions
        self._dialect: Dialect = parser.get_default("dialect") or Dialect()
        self._inverses = self._find_inverses()
        self._meanings = self._inverses | {flag: self._long_form(flag) for flag in self._actions}
        self._meanings.update(self._dialect.aliases)

    def knows(self, flag: str) -> bool:
        return flag in self._actions

    def is_switch(self, flag: str) -> bool:
        """Whether it takes no value, and has an opposite."""
        return self.knows(flag) and self._actions[flag].nargs == 0 and self.knows(self.opposite(flag))

    def keeps_one_value(self, flag: str) -> bool:
        return isinstance(self._actions.get(flag), argparse._StoreAction)

    @staticmethod
    def opposite(flag: str) -> str:
        return f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"

    def full_name(self, word: str) -> str:
        """An unknown word is left for the parser to report. An ambiguous one ends the program, as it does there."""
        if word.startswith("--"):
            word = word.replace("_", "-")
        if word in self._meanings:
            return self._meanings[word]
        matches = self._lengthenings(word) if word.startswith("--") else []
        if len(matches) > 1:
            self._parser.error(f"ambiguous option: {word} could match {', '.join(matches)}")
        return matches[0] if matches else word

    def _long_form(self, flag: str) -> str:
        return flag if flag.startswith("--") else max(self._actions[flag].option_strings, key=len)

    def _lengthenings(self, word: str) -> list[str]:
        """A flag that vLLM has just gained, or has dropped, does not spoil a shortening of an established one."""
        matches: defaultdict[tuple[int, bool], set[str]] = defaultdict(set)
        for spelling, flag in self._meanings.items():
            if not spelling.startswith(word):
                continue
            plain_flag = self._long_form(self._actions[flag].option_strings[0])
            rank = self._rank(spelling, plain_name(plain_flag))
            is_opposite = word.startswith("--no-") and flag != plain_flag  # so that `--no-s` is `--no-stream`
            if rank is not None:
                matches[rank, is_opposite].add(flag)
        return sorted(matches[min(matches)]) if matches else []

    def _rank(self, spelling: str, name: str) -> int | None:
        if name in self._dialect.retired or plain_name(spelling) in self._dialect.retired:
            return 2
        if name in self._dialect.newest or spelling in self._inverses:
            return 1
        return 0 if name in self._dialect.current else None

    def _find_inverses(self) -> dict[str, str]:
        """`--disable-x` is `--no-enable-x`, and `--enable-x` is `--no-disable-x`."""
        inverses = {}
        for flag in filter(self.is_switch, self._actions):
            for verb, other_verb in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
                inverse = other_verb + flag.removeprefix(verb)
                if flag.startswith(verb) and not self.knows(inverse):
                    inverses[inverse] = self.opposite(flag)
        return inverses
