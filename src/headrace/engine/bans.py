"""Which tokens a draw may not choose under its request's `TokenRules`."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from headrace.backends.interface import Draw
from headrace.token_rules import ModelRules, TokenRules


def restrict(draw: Draw, rules: TokenRules) -> None:
    """Narrow a draw for the token that follows its whole history."""
    if rules.allowed is not None:
        draw.allowed = rules.allowed if draw.allowed is None else _both(draw.allowed, rules.allowed)
    if rules.bad_words is not None:
        draw.banned = [*draw.banned, *rules.bad_words.after(draw.history)]
    if rules.model is not None:
        banned = [*draw.banned, *_model_bans(rules.model, draw.history, draw.prompt_length)]
        if _leaves_a_token(draw.allowed, banned):  # a request's constraint comes before the model's habits
            draw.banned = banned


def _model_bans(rules: ModelRules, history: list[int], prompt_length: int) -> list[int]:
    generated = len(history) - prompt_length
    banned = rules.banned.after(history) if rules.banned else []
    if generated == 0:
        banned += rules.banned_at_first
    if generated < rules.min_new_tokens or len(history) < rules.min_length:
        banned += rules.end_ids
    if rules.no_repeat_ngram_size:
        banned += _would_repeat(history, rules.no_repeat_ngram_size)
    return banned


def _would_repeat(history: list[int], size: int) -> set[int]:
    """The tokens with which the history would end in a run of `size` that it already holds."""
    if size == 1:
        return set(history)
    ending = history[1 - size :]
    earlier = _positions(history, history[-1], start=size - 2, end=len(history) - 1)
    return {history[last + 1] for last in earlier if history[last + 2 - size : last + 1] == ending}


def _positions(tokens: list[int], token: int, start: int, end: int) -> Iterator[int]:
    with suppress(ValueError):
        while True:
            position = tokens.index(token, start, end)
            yield position
            start = position + 1


def _both(first: bytes, second: bytes) -> bytes:
    bits = int.from_bytes(first, "little") & int.from_bytes(second, "little")
    return bits.to_bytes(len(first), "little")


def _leaves_a_token(allowed: bytes | None, banned: Iterable[int]) -> bool:
    if allowed is None:
        return True
    left = bytearray(allowed)
    for token in banned:
        if token // 8 < len(left):
            left[token // 8] &= ~(1 << token % 8)
    return left.count(0) < len(left)
