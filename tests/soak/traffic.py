"""Seeded requests, and how each one's client behaves."""

import json
import random
from enum import Enum
from itertools import cycle
from typing import NamedTuple

from tests.soak.deployment import CAPPED, CONTEXT, TENANTS, Model
from tests.soak.routes import GRPC, ROUTES, Question, Route

MOST_CHOICES = 3  # that one request gives an engine

_SCHEMA = json.dumps({"type": "object", "properties": {"river": {"type": "string"}, "mills": {"type": "integer"}}})
_CHARACTERS = "0123456789  "  # each is a token, or ends a word, in every tiny tokenizer
_LONG_ANSWER = 120
_CROWDS_ANSWER = 200
_FAVOURITES_SHARE = 0.6  # of a round's requests


class Manner(Enum):
    READS = "read to the end"
    STALLS = "stopped reading for a while"
    LEAVES = "left in mid-stream"
    STALLS_AND_LEAVES = "stopped reading, then left"
    LEAVES_UNANSWERED = "left without a look"  # so it cannot know whether it was admitted
    LEAVES_UNSENT = "left with half the body sent"
    INVALID = "invalid"


STALLING = (Manner.STALLS, Manner.STALLS_AND_LEAVES)
LEAVING_A_STREAM = (Manner.LEAVES, Manner.STALLS_AND_LEAVES)
_WEIGHTS = dict(zip(Manner, (70, 3, 8, 2, 6, 3, 8), strict=True))


class Request(NamedTuple):
    route: Route
    model: Model
    tenant: str
    body: dict | bytes
    manner: Manner = Manner.READS
    pause: float = 0.0  # seconds of stalling, or before leaving
    resets: bool = False  # it leaves with a TCP reset
    question: tuple[str, Question] | None = None  # if the quiet run answered it: the route's meaning, and the question

    def __str__(self):
        return f"{self.route.path} for {self.model.name}, by {self.tenant}, {self.manner.value}: {self.body!r:.2000}"

    @property
    def choices(self):
        return self.body.get("n", 1) if isinstance(self.body, dict) else 1


class Traffic:
    def __init__(self, deployment, questions, seed):
        """Each model gets this many `questions` for each meaning of its routes."""
        self._random = random.Random(seed)
        self._deployment = deployment
        self._favourites = cycle(deployment.engines)
        self._prefixes = [self._text(20, 200) for _ in range(40)]
        self._routes_in_turn = {model.job: cycle(self._routes(model)) for model in deployment.models}
        self._known = {}
        for model in deployment.models:
            for route in self._routes(model):
                if (model, route.meaning) not in self._known:
                    self._known[model, route.meaning] = [self._question(model, route) for _ in range(questions)]

    def quiet(self):
        """Each known question once."""
        for (model, meaning), questions in self._known.items():
            route = next(route for route in ROUTES if route.meaning == meaning)
            for question in questions:
                yield Request(route, model, "ordinary", route.ask(question), question=(meaning, question))

    def mixed(self, count, without=()):
        """The engines take turns at being the favourite, so that each sees both full steps and light ones."""
        favourite = next(self._favourites)
        manners = [manner for manner in Manner if manner not in without]
        weights = [_WEIGHTS[manner] for manner in manners]
        return [self._request(manner, favourite) for manner in self._random.choices(manners, weights, k=count)]

    def crowd(self, count):
        """Streams for the first model, which take its engine far longer to finish than the server to admit."""
        model = self._deployment.models[0]
        routes = self._random.choices([route for route in ROUTES if route.streams], k=count)
        tenants = cycle([*TENANTS, *(name for name in TENANTS if name != CAPPED)])
        return [
            Request(route, model, next(tenants), route.ask(Question(model.name, self.prompt(), _CROWDS_ANSWER)))
            for route in routes
        ]

    def prompt(self):
        """Commas part it into the inputs of an encoder."""
        endings = [self._text(1, 20) for _ in range(self._random.randint(1, 3))]
        return self._random.choice(self._prefixes) + ",".join(endings)

    def _request(self, manner, favourite):
        chance = self._random
        needs_stream = manner in (*STALLING, *LEAVING_A_STREAM)
        model = self._model(needs_stream, favourite)
        routes = [route for route in self._routes(model) if route.streams or not needs_stream]
        route = chance.choice([route for route in routes if route.path != GRPC or manner is not Manner.LEAVES_UNSENT])
        pause = chance.uniform(0, 1 if manner in STALLING else 0.02)
        request = Request(route, model, chance.choice(list(TENANTS)), {}, manner, pause, resets=chance.random() < 0.5)
        if manner is Manner.INVALID:
            return request._replace(body=self._invalid(model, route))
        if manner is Manner.READS and chance.random() < 0.6:
            return self._known_request(request)
        return request._replace(body=self._fresh_body(model, route, manner))

    def _model(self, must_generate, favourite):
        engines = self._deployment.engines
        names = [name for name, engine in engines.items() if engine.job == "generate" or not must_generate]
        is_favoured = favourite in names and self._random.random() < _FAVOURITES_SHARE
        engine = favourite if is_favoured else self._random.choice(names)
        return self._random.choice([model for model in self._deployment.models if model.engine == engine])

    def _known_request(self, request):
        """The routes take turns, so that even a short soak compares answers on each."""
        route = next(self._routes_in_turn[request.model.job])
        known = self._known[request.model, route.meaning]
        question = self._random.choice([question for question in known if route.takes_schemas or not question.schema])
        return request._replace(route=route, body=route.ask(question), question=(route.meaning, question))

    def _fresh_body(self, model, route, manner):
        question = self._question(model, route)
        body = route.ask(question if manner is Manner.READS else question._replace(tokens=_LONG_ANSWER))
        if manner in STALLING:
            return body | (route.bulky or {})
        variation = self._random.choice(({}, *route.variations))
        if "store" in variation and manner is not Manner.READS:  # nobody would know what to delete
            return body
        return body | variation

    def _question(self, model, route):
        schema = _SCHEMA if route.takes_schemas and self._random.random() < 0.1 else None
        return Question(model.name, self.prompt(), self._random.randint(1, 30), schema)

    def _invalid(self, model, route):
        bodies = [route.ask(Question(model.name, "7 " * CONTEXT)), route.ask(Question(model.name, [{}]))]
        if route.path == GRPC:  # any value can be sent as text
            bodies[1] = route.ask(Question(model.name, None))
        else:
            bodies += [b'{"prompt": "cut sh', b"[" * 5000, b"\xff\xfe", b"[]"]
        if route.takes_schemas:
            bodies.append(route.ask(Question(model.name, "7", "many")))
            bodies.append(route.ask(Question(model.name, "7", schema='{"$ref": "#/nowhere"}')))
        return self._random.choice(bodies)

    def _routes(self, model):
        return [route for route in ROUTES if route.job == model.job]

    def _text(self, least, most):
        return "1" + "".join(self._random.choices(_CHARACTERS, k=self._random.randint(least, most)))
