"""Patterns as llguidance takes them: without look-around, and so as several that must all match."""

import re
from functools import cache

from headrace.engine.grammars.schemas.automaton import Automaton
from headrace.engine.grammars.schemas.regex_syntax import WORD, PatternError
from headrace.engine.grammars.schemas.vocabulary import problem_with

# These caches last for one trial, whose process then ends.
automaton_of = cache(Automaton)


@cache
def plain_pattern(pattern: str) -> str:
    """One that allows nothing more. Raises PatternError if there is none."""
    if _is_taken(pattern):
        return pattern
    plain = automaton_of(pattern).pattern()
    if not _is_taken(plain):
        raise PatternError("it is too involved")
    return plain


def plain_patterns(pattern: str) -> list[str]:
    """Look-around at either end becomes a pattern of its own, as together they can need far more states."""
    words = WORD.findall(pattern)
    parts = []
    if words[:1] == ["^"] and _end_of_branch(words, 0) == len(words):
        while words[1:2] in (["(?="], ["(?!"]):
            end = _end_of_group(words, 2)
            body = "".join(words[2:end])
            parts.append(f"^(?:{body})" if words[1] == "(?=" else f"^(?!{body})")
            del words[1 : end + 1]
        for start, word in enumerate(words):
            if word in ("(?<=", "(?<!") and words[_end_of_group(words, start + 1) + 1 :] == ["$"]:
                parts.append("".join(words[start:]))
                del words[start:-1]
    return [plain_pattern(part) for part in [*parts, "".join(words)]]


def all_of(patterns: list[str]) -> str:
    if len(patterns) == 1:
        return patterns[0]
    return "^" + "".join(rf"(?=[\s\S]*(?:{pattern}))" for pattern in patterns)


def none_of(patterns: list[str]) -> str:
    return "^" + "".join(rf"(?![\s\S]*(?:{pattern}))" for pattern in patterns)


def one_of_texts(texts: list[str]) -> str:
    escaped = [re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", text) for text in texts]
    return f"^(?:{'|'.join(escaped)})$" if texts else r"[^\s\S]"


def matches(pattern: str, text: str) -> bool:
    return not problem_with({"const": text, "allOf": [{"pattern": part} for part in plain_patterns(pattern)]})


def _is_taken(pattern: str) -> bool:
    return not problem_with({"type": ["string", "null"], "pattern": pattern})  # null, as it may match nothing


def _end_of_branch(words: list[str], start: int) -> int:
    depth = 0
    for index in range(start, len(words)):
        if depth == 0 and words[index] in ("|", ")"):
            return index
        if words[index].startswith("("):
            depth += 1
        elif words[index] == ")":
            depth -= 1
    return len(words)


def _end_of_group(words: list[str], start: int) -> int:
    end = _end_of_branch(words, start)
    while words[end : end + 1] == ["|"]:
        end = _end_of_branch(words, end + 1)
    if end == len(words):
        raise PatternError("a group is not closed")
    return end
