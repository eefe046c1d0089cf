"""The automaton of a pattern, look-around included, and a pattern without any that says the same."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from headrace.engine.grammars.schemas.regex_syntax import (
    ANY,
    Character,
    Choice,
    Look,
    Node,
    PatternError,
    Repeat,
    parse,
)

Range = tuple[int, int]  # of code points, with its last
Letter = tuple[Range, ...]  # characters that a pattern does not tell apart

_MAX_STEPS = 100_000  # a fraction of a second
_MAX_PATTERN_CHARACTERS = 60_000

# Surrogates, and spaces on which the syntaxes differ. A rewritten pattern allows none of them.
_NEVER = [(0x1C, 0x1F), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029)]
_NEVER += [(0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000), (0xD800, 0xDFFF), (0xFEFF, 0xFEFF)]
_CODE_POINTS = 0x110000
_ANYTHING = Repeat(ANY, 0, None)


class Thread(NamedTuple):
    """One way to go on: what is left to match, and the look-aheads that are not yet decided."""

    rest: tuple[Node, ...]
    promises: frozenset[tuple[bool, frozenset["Thread"]]] = frozenset()


Threads = frozenset[Thread]

_MATCHED = Thread((_ANYTHING,))


class Automaton:
    """Accepts the texts in which the pattern is found. State 0 is the start, and every state can lead to an end."""

    def __init__(self, pattern: str) -> None:
        tree = parse(pattern)
        letters = _letters(pattern, tree)
        moves, ends = _Explorer(tree).explore([chr(letter[0][0]) for letter in letters])
        merged = _merge_equal_states(moves, ends)
        self._ends = {merged[state] for state in ends}
        self._edges: dict[int, dict[int, list[Range]]] = {}
        alive = _leading_to(ends, moves)
        for state in sorted(alive):
            edges = self._edges[merged[state]] = defaultdict(list)
            for letter, target in zip(letters, moves[state], strict=True):
                if target in alive:
                    edges[merged[target]] += letter

    def texts(self, most: int) -> list[str] | None:
        """All that it accepts, or None if they are over `most`."""
        found: list[str] = []
        beginnings = [("", 0)] if self._edges else []
        while beginnings:
            found += [text for text, state in beginnings if state in self._ends]
            longer = []
            for text, state in beginnings:
                for character, target in self._characters_from(state):
                    longer.append((text + character, target))
                    if len(found) + len(longer) > most:
                        return None
            beginnings = longer
        return found if len(found) <= most else None

    def pattern(self) -> str:
        """Takes out one state after another, and writes the ways through it on the edges around it."""
        first, last = -1, -2
        after = {state: {to: _class(ranges) for to, ranges in edges.items()} for state, edges in self._edges.items()}
        if not after:
            return r"[^\s\S]"
        after[first] = {0: ""}
        for state in self._ends:
            after[state][last] = ""
        before = defaultdict(set)
        for state, edges in after.items():
            for target in edges:
                before[target].add(state)

        left = sorted(self._edges, reverse=True)
        while left:
            state = min(left, key=lambda each: _growth(each, before, after))
            left.remove(state)
            _bypass(state, before, after)
        return f"^{after[first][last]}$"

    def _characters_from(self, state: int) -> Iterator[tuple[str, int]]:
        for target, ranges in self._edges[state].items():
            for first, last in ranges:
                yield from ((chr(code), target) for code in range(first, last + 1))


class _Explorer:
    """Follows all ways through a pattern at once. Beside them, it follows the body of each look-behind."""

    def __init__(self, tree: Node) -> None:
        self._tree = tree
        self._behinds = [node for node in dict.fromkeys(_nodes(tree)) if isinstance(node, Look) and not node.ahead]
        self._steps = 0
        self._repeat = cache(Repeat)
        self._settle_ahead = cache(self._settle)  # many threads wait for the same look-ahead

    def explore(self, characters: list[str]) -> tuple[list[list[int]], set[int]]:
        """For each state, where each character leads; and the states in which a text may end."""
        behinds = [[Thread((_ANYTHING, look.body))] for look in self._behinds]
        start = self._state([*behinds, [Thread((_ANYTHING, self._tree, _ANYTHING))]])
        numbers = {start: 0}
        states = [start]
        moves = []
        for state in states:
            row = []
            for character in characters:
                target = self._state([_advance(threads, character) for threads in state])
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
                row.append(numbers[target])
            moves.append(row)
        return moves, {number for state, number in numbers.items() if _may_end(state[-1])}

    def _state(self, moved: Sequence[Iterable[Thread]]) -> tuple[Threads, ...]:
        """The look-behinds' threads, the inner ones first, and last those of the pattern."""
        matched: frozenset[Look] = frozenset()
        state = []
        for look, threads in zip(self._behinds, moved, strict=False):
            state.append(self._settle(threads, matched))
            if any(thread.promises for thread in state[-1]):
                raise PatternError("a look-behind looks ahead")
            if _may_end(state[-1]):
                matched |= {look}
        return (*state, self._settle(moved[-1], matched))

    def _settle(self, threads: Iterable[Thread], matched: frozenset[Look]) -> Threads:
        """Follow the threads until each needs a character, or has ended."""
        waiting = [kept for thread in threads if (kept := self._keep_promises(thread, matched))]
        seen = set()
        settled = set()
        while waiting:
            self._steps += 1
            if self._steps > _MAX_STEPS:
                raise PatternError("its automaton is too large")
            thread = waiting.pop()
            if thread == _MATCHED:
                return frozenset([_MATCHED])
            if thread in seen:
                continue
            seen.add(thread)
            if not thread.rest or isinstance(thread.rest[0], Character):
                settled.add(thread)
            else:
                waiting += self._unfold(thread, matched)
        return frozenset(settled)

    def _unfold(self, thread: Thread, matched: frozenset[Look]) -> Iterator[Thread]:
        rest = thread.rest[1:]
        match thread.rest[0]:
            case Choice(sequences):
                yield from (Thread((*sequence, *rest), thread.promises) for sequence in sequences)
            case Repeat(body, least, most) as repeat:
                if least == 0:
                    yield Thread(rest, thread.promises)
                if least == 0 and most is None:
                    yield Thread((body, repeat, *rest), thread.promises)
                elif most != 0:
                    fewer = self._repeat(body, max(least - 1, 0), most and most - 1)
                    yield Thread((body, fewer, *rest), thread.promises)
            case Look(body, True, positive):
                promise = (positive, frozenset([Thread((body, _ANYTHING))]))
                if kept := self._keep_promises(Thread(rest, thread.promises | {promise}), matched):
                    yield kept
            case Look(positive=positive) as look if (look in matched) == positive:
                yield Thread(rest, thread.promises)

    def _keep_promises(self, thread: Thread, matched: frozenset[Look]) -> Thread | None:
        """Without the look-aheads that have come true. None if one has come out false."""
        undecided = set()
        for positive, threads in thread.promises:
            settled = self._settle_ahead(threads, matched)
            if settled and _MATCHED not in settled:
                undecided.add((positive, settled))
            elif bool(settled) != positive:
                return None
        return Thread(thread.rest, frozenset(undecided))


@cache
def _advance(threads: Threads, character: str) -> Threads:
    if _MATCHED in threads:
        return threads
    moved = []
    for rest, promises in threads:
        if rest and isinstance(rest[0], Character) and rest[0].matcher.fullmatch(character):
            promises = frozenset((positive, _advance(ahead, character)) for positive, ahead in promises)
            moved.append(Thread(rest[1:], promises))
    return frozenset(moved)


def _may_end(threads: Threads) -> bool:
    ended = [thread for thread in threads if not thread.rest or thread == _MATCHED]
    return any(all(_may_end(ahead) == positive for positive, ahead in thread.promises) for thread in ended)


def _nodes(node: Node) -> Iterator[Node]:
    """Each after those within it."""
    if isinstance(node, Choice):
        for sequence in node.sequences:
            for item in sequence:
                yield from _nodes(item)
    elif not isinstance(node, Character):
        yield from _nodes(node.body)
    yield node


def _letters(pattern: str, tree: Node) -> list[Letter]:
    named = {*map(ord, pattern), *(int(code, 16) for code in re.findall(r"\\[xu]([0-9a-fA-F]{2})", pattern))}
    named |= {int(code, 16) for code in re.findall(r"\\u([0-9a-fA-F]{4})", pattern)}
    cuts = {*range(0x80), _CODE_POINTS}
    for first, last in [*_NEVER, *((code, code) for code in named)]:
        cuts |= {first, last + 1}
    matchers = {node.matcher for node in _nodes(tree) if isinstance(node, Character)}
    alike = defaultdict(list)
    for first, end in pairwise(sorted(cuts)):
        if not any(low <= first <= high for low, high in _NEVER):
            alike[tuple(bool(matcher.fullmatch(chr(first))) for matcher in matchers)].append((first, end - 1))
    return [tuple(ranges) for ranges in alike.values()]


def _merge_equal_states(moves: list[list[int]], ends: set[int]) -> list[int]:
    """For each state, the first one that accepts the same texts."""
    groups = [int(state in ends) for state in range(len(moves))]
    while True:
        firsts: dict[tuple[int, ...], int] = {}
        marks = [(groups[state], *(groups[target] for target in row)) for state, row in enumerate(moves)]
        refined = [firsts.setdefault(mark, state) for state, mark in enumerate(marks)]
        if refined == groups:
            return groups
        groups = refined


def _leading_to(ends: set[int], moves: list[list[int]]) -> set[int]:
    sources = defaultdict(set)
    for state, row in enumerate(moves):
        for target in row:
            sources[target].add(state)
    found = set(ends)
    waiting = list(ends)
    while waiting:
        new = sources[waiting.pop()] - found
        found |= new
        waiting += new
    return found


def _growth(state: int, before: dict[int, set[int]], after: dict[int, dict[int, str]]) -> int:
    """By how many characters a bypass of this state would lengthen the pattern."""
    entries = [len(after[source][state]) for source in before[state] if source != state]
    exits = [len(way) for target, way in after[state].items() if target != state]
    loop = len(after[state].get(state, ""))
    return sum(entries) * (len(exits) - 1) + sum(exits) * (len(entries) - 1) + loop * (len(entries) * len(exits) - 1)


def _bypass(state: int, before: dict[int, set[int]], after: dict[int, dict[int, str]]) -> None:
    exits = after.pop(state)
    loop = f"(?:{exits.pop(state)})*" if state in exits else ""
    for target in exits:
        before[target].discard(state)
    for source in sorted(before.pop(state) - {state}):
        entry = after[source].pop(state)
        for target, way_out in exits.items():
            way = entry + loop + way_out
            if target in after[source]:
                way = f"(?:{after[source][target]}|{way})"
            if len(way) > _MAX_PATTERN_CHARACTERS:
                raise PatternError("it is too long without look-around")
            after[source][target] = way
            before[target].add(source)


def _class(ranges: list[Range]) -> str:
    joined: list[Range] = []
    for first, last in sorted(ranges):
        if joined and joined[-1][1] + 1 == first:
            first = joined.pop()[0]
        joined.append((first, last))
    parts = [_escaped(first) if first == last else f"{_escaped(first)}-{_escaped(last)}" for first, last in joined]
    return f"[{''.join(parts)}]"


def _escaped(code: int) -> str:
    character = chr(code)
    return character if character.isalnum() or code > 0xFF else f"\\x{code:02x}"
