"""How long a soak is, and what befalls the server in which round."""

from collections.abc import Mapping
from typing import NamedTuple

from tests.soak.deployment import ENGINES, Engine

MIB = 1 << 20

_ROUNDS_BETWEEN_LATE_KILLS = 10


class Mishap(NamedTuple):
    kind: str  # "kill" or "unload"
    engine: str


class Plan(NamedTuple):
    rounds: int
    round_requests: int = 1000
    engines: Mapping[str, Engine] = ENGINES
    questions: int = 40  # for each model and meaning
    streams: int = 1000  # to be open at once, in a crowd of twice as many
    kv_bytes: int = 4 * MIB
    tokenized_prompts: int = 7000  # enough to fill each model's cache of texts
    allowed_growth: int = 4 * MIB  # for each process, over the second half of the rounds
    seed: int = 0

    @property
    def first_engine(self):
        return next(iter(self.engines))

    def mishaps(self):
        """By round. A new engine's memory grows at first, so after the first quarter only the first engine has any."""
        early = [Mishap(kind, engine) for kind in ("kill", "unload", "kill") for engine in self.engines]
        late = range(self.rounds // 2, self.rounds, _ROUNDS_BETWEEN_LATE_KILLS)
        mishaps = dict(zip(range(self.rounds // 4), early, strict=False))
        return mishaps | dict.fromkeys(late, Mishap("kill", self.first_engine))
