"""What a soak has seen, and the checks that take the whole run."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.soak.deployment import Model
from tests.soak.ledger import OUTCOMES, Ledger
from tests.soak.plan import MIB, Plan
from tests.soak.routes import ROUTES
from tests.soak.watch import FRONT

_TOTALS = {
    "preemptions": "num_preemptions_total",
    "drafted tokens": "spec_decode_num_verified_tokens_total",
    "accepted tokens": "spec_decode_num_accepted_tokens_total",
    "aborted choices": "abort",
    "restarts": "engine_restarts_total",
}


class Sample(NamedTuple):
    """Of the idle server, after a round."""

    requests: int
    memory: dict[str, int]


@dataclass
class Report:
    plan: Plan
    models: list[Model]
    ledger: Ledger = field(default_factory=Ledger)
    samples: list[Sample] = field(default_factory=list)
    totals: Counter = field(default_factory=Counter)  # the server's counters over all its engines' lives
    kv_tokens: dict[str, int] = field(default_factory=dict)
    most_open: int = 0  # running and waiting, as the server counted
    seconds: float = 0.0
    log: str = ""

    def total(self, name):
        return sum(self.totals[name, engine] for engine in self.plan.engines)

    def turnovers(self, engine):
        """How many times over its KV cache has been computed."""
        uncached = self.totals["prompt_tokens_total", engine] - self.totals["prompt_tokens_cached_total", engine]
        return (uncached + self.totals["generation_tokens_total", engine]) / self.kv_tokens[engine]

    def late_memory(self):
        """Over the second half, of each process that lived through it."""
        late = self.samples[(len(self.samples) - 1) // 2 :]
        names = [name for name in (FRONT, *self.plan.engines) if name != self.plan.first_engine]
        return {name: [sample.memory[name] for sample in late] for name in names}

    def check(self):
        self._check_that_all_was_tried()
        kills = [mishap for mishap in self.plan.mishaps().values() if mishap.kind == "kill"]
        assert self.total("engine_restarts_total") == len(kills), "an engine was lost that nobody killed"
        assert not self.total("rejected_steps_total"), "a back end rejected a step"
        assert "Traceback" not in self.log, "the log has a traceback"
        for name, sizes in self.late_memory().items():
            growth = sizes[-1] - sizes[0]
            assert growth <= self.plan.allowed_growth, f"{name} grew by {growth / MIB:.1f} MiB"

    def show(self):
        ledger = self.ledger
        print(f"\n{ledger.outcomes.total():,} requests in {self.seconds:.0f} s:")
        for outcome, count in ledger.outcomes.most_common():
            print(f"{count:9,} {outcome}")
        compared = sum(ledger.compared[model] for model in self.models)
        print(f"{compared:,} answers matched the quiet run's, to {len(ledger.answers):,} questions.")
        print(f"Most open at once: {self.most_open:,}.")
        print("; ".join(f"{self.total(name):,.0f} {title}" for title, name in _TOTALS.items()) + ".")
        turnovers = ", ".join(f"{engine} {self.turnovers(engine):.0f}" for engine in self.kv_tokens)
        print(f"Times that each KV cache was computed over: {turnovers}.")
        print(f"\nMiB over the second half {'first':>7} {'last':>7} {'most':>7}")
        for name, sizes in self.late_memory().items():
            print(f"{name:24} {sizes[0] / MIB:7.1f} {sizes[-1] / MIB:7.1f} {max(sizes) / MIB:7.1f}")

    def _has_varied_answers(self, model):
        """Or a wrong answer might match by chance."""
        answers = [answer for (_, question), answer in self.ledger.answers.items() if question.model == model.name]
        return len(set(answers)) > len(answers) / 2

    def _check_that_all_was_tried(self):
        jobs = {model.job for model in self.models}
        paths = {route.path for route in ROUTES if route.job in jobs}
        untried = OUTCOMES - set(self.ledger.outcomes)
        untried |= {*self.models, *paths} - set(self.ledger.compared)
        untried |= {title for title, name in _TOTALS.items() if not self.total(name)}
        untried |= {f"a full KV cache in {engine}" for engine in self.kv_tokens if self.turnovers(engine) < 2}
        untried |= {f"varied answers from {model.name}" for model in self.models if not self._has_varied_answers(model)}
        if self.most_open < self.plan.streams:
            untried.add(f"{self.plan.streams} streams at once")
        assert not untried, f"the soak never saw {untried}"
