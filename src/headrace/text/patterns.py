"""Searching a text for any of thousands of strings."""

import re
from collections import defaultdict
from collections.abc import Iterable

_NEVER = "(?!)"
_DEEPEST_FORK = 32  # Python's compiler of patterns is recursive


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest. It is a trie: a flat list would try every string at every `<` of the text."""
    distinct = set(strings) - {""}
    return re.compile(_trie(distinct, 0) if distinct else _NEVER)


def _trie(strings: set[str], depth: int) -> str:
    if len(strings) == 1 or depth == _DEEPEST_FORK:
        branches = [re.escape(string) for string in sorted(strings, key=len, reverse=True)]
    else:
        endings: dict[str, set[str]] = defaultdict(set)
        for string in strings - {""}:
            endings[string[0]].add(string[1:])
        branches = [re.escape(first) + _trie(rest, depth + 1) for first, rest in endings.items()]
        if "" in strings:
            branches.append("")
    return f"(?:{'|'.join(branches)})"
