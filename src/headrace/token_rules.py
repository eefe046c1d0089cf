"""What limits a request's tokens, in the form that the engine applies. The front works it out."""

from collections.abc import Iterable, Sequence

import msgspec


class BannedSequences(msgspec.Struct, omit_defaults=True):
    """Runs of tokens that must never be completed."""

    singles: list[int] = []
    longer: dict[int, list[list[int]]] = {}  # by their last token but one

    @classmethod
    def of(cls, sequences: Iterable[list[int]]) -> "BannedSequences":
        banned = cls()
        for sequence in sequences:
            if len(sequence) == 1:
                banned.singles.append(sequence[0])
            elif sequence:
                banned.longer.setdefault(sequence[-2], []).append(sequence)
        return banned

    def after(self, history: Sequence[int]) -> list[int]:
        """The tokens that would complete one."""
        begun = self.longer.get(history[-1], ())
        return self.singles + [run[-1] for run in begun if history[1 - len(run) :] == run[:-1]]


class ModelRules(msgspec.Struct, omit_defaults=True):
    """What generation_config.json asks of every answer."""

    banned: BannedSequences | None = None
    banned_at_first: list[int] = []
    no_repeat_ngram_size: int = 0
    end_ids: list[int] = []  # banned until both of the next two are reached
    min_new_tokens: int = 0
    min_length: int = 0  # prompt and output together
    stop_strings: list[str] = []  # for the front


class TokenRules(msgspec.Struct, omit_defaults=True):
    bad_words: BannedSequences | None = None
    allowed: bytes | None = None  # `allowed_token_ids`, as a mask like `Draw.allowed`
    model: ModelRules | None = None
