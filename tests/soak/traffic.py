"""Seeded requests, and how each one's client behaves."""

import random
import string
from enum import Enum
from typing import NamedTuple

from tests.soak.routes import GRPC, ROUTES, Route

CONTEXT = 2048
_SCHEMA = {"type": "object", "properties": {"river": {"type": "string"}, "mills": {"type": "integer"}}}


class Manner(Enum):
    READS = "read to the end"
    STALLS = "stopped reading for a while"
    LEAVES = "left in mid-stream"
    STALLS_AND_LEAVES = "stopped reading, then left"
    LEAVES_UNANSWERED = "left without a look"  # so it cannot know whether it was admitted
    LEAVES_UNSENT = "left with half the body sent"
    INVALID = "invalid"


_WEIGHTS = dict(zip(Manner, (62, 5, 9, 3, 6, 3, 12), strict=True))
_ON_STREAMS = (Manner.STALLS, Manner.LEAVES, Manner.STALLS_AND_LEAVES)


class Request(NamedTuple):
    route: Route
    body: dict | bytes
    manner: Manner
    pause: float = 0.0  # seconds of stalling, or before leaving
    resets: bool = False  # it leaves with a TCP reset
    question: tuple | None = None  # requests with the same one must get the same text

    @property
    def choices(self):
        return self.body.get("n", 1)


class Traffic:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._prefixes = [self._digits(20, 400) for _ in range(40)]
        self._known = [(self._fresh_prompt(), self._random.choice((1, 8, 40))) for _ in range(100)]

    def mixed(self, count, without=()):
        manners = [manner for manner in Manner if manner not in without]
        return [*map(self._request, self._random.choices(manners, [*map(_WEIGHTS.get, manners)], k=count))]

    def crowd(self, count, tokens):
        """Streams that take the engine far longer to finish than the server to admit."""
        routes = self._random.choices([route for route in ROUTES if route.streams], k=count)
        return [Request(route, route.ask(self._fresh_prompt(), tokens), Manner.READS) for route in routes]

    def _request(self, manner):
        chance = self._random
        routes = [route for route in ROUTES if route.streams or manner not in _ON_STREAMS]
        route = chance.choice([each for each in routes if each.path != GRPC or manner is not Manner.LEAVES_UNSENT])
        if manner is Manner.INVALID:
            return Request(route, self._invalid(route), manner)
        if manner is Manner.READS and chance.random() < 0.5:
            prompt, tokens = chance.choice(self._known)
            return Request(route, route.ask(prompt, tokens), manner, question=(route.chat, prompt, tokens))
        body = route.ask(self._fresh_prompt(), chance.randint(1, 48) if manner is Manner.READS else 200)
        stalls = manner in (Manner.STALLS, Manner.STALLS_AND_LEAVES)
        if route.path.startswith("/v1"):
            logprobs = {"logprobs": True, "top_logprobs": 20} if route.chat else {"logprobs": 20}
            schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}}
            extras = [{"n": 3, "temperature": 1}, {"stop": ["e", "12"]}, {"temperature": 0.8, "top_p": 0.9}, schema]
            body |= logprobs if stalls else chance.choice([logprobs, *extras])  # logprobs overfill a socket's buffers
        return Request(route, body, manner, chance.uniform(0, 1 if stalls else 0.02), chance.random() < 0.5)

    def _invalid(self, route):
        bodies = [
            route.ask("7" * (CONTEXT + 1), 1),
            route.ask("7", "many"),
            route.ask(None if route.path == GRPC else {}, 1),
        ]
        if route.path != GRPC:
            bodies += [b'{"prompt": "cut sh', b"[" * 5000, b"\xff\xfe", b"[]"]
        return self._random.choice(bodies)

    def _fresh_prompt(self):
        return self._random.choice(self._prefixes) + self._digits(1, 40)

    def _digits(self, least, most):
        """The tiny tokenizer gives each a token."""
        return "".join(self._random.choices(string.digits, k=self._random.randint(least, most)))
