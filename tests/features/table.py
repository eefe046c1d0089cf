"""Which models work with which features. The tests beside this file run it, and docs/features.md shows it."""

import random
from itertools import combinations, product
from typing import NamedTuple

MODELS = {"plain": "llama", "experts": "qwen3_moe", "windows": "gemma3", "hybrid": "qwen3_5", "encoder": "bert"}
PROTOCOLS = {
    "OpenAI": ["openai chat", "openai completions"],
    "Responses": ["responses"],
    "Anthropic": ["anthropic"],
    "Triton HTTP": ["triton http"],
    "Triton gRPC": ["triton grpc"],
    "Ollama": ["ollama chat", "ollama generate"],
    "FastChat": ["fastchat"],
}
FEATURES = ["grammars", "lookup", "draft model", "adapters", "tenants", "tensor parallel", "replicas"]
FEATURES += [*PROTOCOLS, "run-batch"]


class Gap(NamedTuple):
    """Two things that do not go together. Any other two do."""

    one: str
    other: str
    outcome: str
    words: str  # of the error


STOPS = "The start stops"
REFUSED = "The request is refused"
NO_TEXT = "the model 'test' does not generate text"
GAPS = [
    Gap("encoder", "lookup", STOPS, "--speculation"),
    Gap("encoder", "draft model", STOPS, "--spec-model"),
    Gap("replicas", "Triton gRPC", STOPS, "--grpc-port cannot go with replicas"),
    Gap("run-batch", "replicas", STOPS, "--data-parallel-size"),
    Gap("run-batch", "tenants", STOPS, "--tenants"),
    Gap("encoder", "grammars", REFUSED, NO_TEXT),
    Gap("encoder", "Responses", REFUSED, NO_TEXT),
    Gap("encoder", "Anthropic", REFUSED, NO_TEXT),
    Gap("FastChat", "grammars", REFUSED, "structured_outputs is not supported"),
]


def gaps_among(names):
    return [gap for gap in GAPS if {gap.one, gap.other} <= set(names)]


def goes_together(*names):
    return not gaps_among(names)


class Setup(NamedTuple):
    """What is chosen at the start. Protocols, grammars and adapters are chosen by each request, so all are tried."""

    model: str
    speculation: str = "no drafts"
    keys: str = "no keys"
    command: str = "serve"
    layout: str = "one engine"

    @property
    def features(self):
        return {*self, *self.layout.split(" and ")}

    def __str__(self):
        return ", ".join(self)


CHOICES = Setup(
    model=list(MODELS),
    speculation=["no drafts", "lookup", "draft model"],
    keys=["no keys", "tenants"],
    command=["serve", "run-batch"],
    layout=["one engine", "tensor parallel", "replicas"],
)


def setups(layout):
    """A few that between them have every pair of choices that can go with this layout."""
    possible = [Setup(*each) for each in product(*CHOICES._replace(layout=[layout])) if goes_together(*each)]
    random.Random(0).shuffle(possible)
    missing = {pair for setup in possible for pair in _pairs(setup)}
    chosen = []
    while missing:
        chosen.append(max(possible, key=lambda setup: len(_pairs(setup) & missing)))
        missing -= _pairs(chosen[-1])
    return sorted(chosen)


def _pairs(setup):
    """Other layouts are slow to start, so they take only the pairs that they are in."""
    pairs = set(combinations(setup, 2)) - {(setup.model, "no drafts")}  # which is what a quiet run has
    if setup.model == "encoder":  # it never has drafts, so it shows nothing about going without them
        pairs = {pair for pair in pairs if setup.speculation not in pair}
    return pairs if setup.layout == "one engine" else {pair for pair in pairs if setup.layout in pair}


def as_markdown():
    """The two tables of docs/features.md."""
    cells = [[feature, *("no" if gaps_among([model, feature]) else "yes" for model in MODELS)] for feature in FEATURES]
    gaps = [[f"{gap.one} with {gap.other}", gap.outcome, f"`{gap.words}`"] for gap in GAPS]
    return _table(["", *MODELS], cells), _table(["Pair", "What happens", "It names"], gaps)


def _table(headings, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [headings, ["---"] * len(headings), *rows])
