"""What each setup is asked, and how each protocol is asked for a vector."""

import json
import random
from itertools import product
from typing import NamedTuple

from tests.features.table import PROTOCOLS, goes_together
from tests.support.servers.ways import Way, read_events

ADAPTER = "tuned"  # its name; the base's is "test"
TEAMS = ["red", "blue"]  # each is its own key
BATCH_ROUTES = ["openai chat", "openai completions", "responses"]
MAX_TOKENS = 32
# The start that they share is longer than a window and than a page.
OPENING = "when the gate is open the stream is strong, and the stones grind the grain into flour for the whole town. "
PROMPTS = [OPENING + "why?", OPENING + "and when the gate is shut, what then?"]
TEXT = {"type": "string", "minLength": 16, "maxLength": 20}  # free enough for guesses, which end at forced tokens
SCHEMA = {"type": "object", "properties": {"a": TEXT}, "required": ["a"], "additionalProperties": False}
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 0.5, "seed": 7, "top_k": 4, "top_p": 1.0}
FEW_LETTERS = {"logit_bias": dict.fromkeys([70, 71, 72], 100.0)}  # such an answer repeats itself, so lookup is right


class Question(NamedTuple):
    way: Way
    prompt: str
    has_grammar: bool = False
    is_seeded: bool = False
    has_few_letters: bool = False

    @property
    def has_adapter(self):
        return self.way.model == ADAPTER

    @property
    def fields(self):
        sampling = SEEDED if self.is_seeded else GREEDY
        if self.has_few_letters:
            sampling = sampling | FEW_LETTERS
        return {"schema": SCHEMA if self.has_grammar else None, "max_tokens": MAX_TOKENS, **sampling}


def questions_for(setup):
    """On every route, with and without an adapter and a grammar. The rest is drawn from a seed."""
    chance = random.Random(str(setup))
    is_batch = setup.command == "run-batch"
    questions = []
    for (protocol, routes), model, grammar in product(PROTOCOLS.items(), ["test", ADAPTER], ["none", "grammars"]):
        if not goes_together(*setup.features, protocol, grammar):
            continue
        for route in [route for route in routes if route in BATCH_ROUTES or not is_batch]:
            key = chance.choice(TEAMS) if setup.keys == "tenants" else ""
            way = Way(route, stream=not is_batch and chance.random() < 0.5, model=model, key=key)
            is_seeded = protocol != "FastChat" and chance.random() < 0.5  # it has no field for a seed
            questions.append(Question(way, chance.choice(PROMPTS), grammar == "grammars", is_seeded))
    if setup.model != "encoder":
        way = Way("openai completions", stream=False, model=ADAPTER, key=TEAMS[0] if setup.keys == "tenants" else "")
        questions += [Question(way, prompt, has_few_letters=True) for prompt in PROMPTS]
    chance.shuffle(questions)
    return questions


def vector_request(question):
    """The path and the body."""
    way = question.way
    if way.route.startswith("triton"):
        return f"/v2/models/{way.model}/generate", {"embedding_request": json.dumps({"input": question.prompt})}
    paths = {"openai": "/v1/embeddings", "ollama": "/api/embed", "fastchat": "/worker_get_embeddings"}
    return paths[way.route.split()[0]], {"model": way.model, "input": question.prompt}


def ask_for_vector(server, question):
    way = question.way
    path, body = vector_request(question)
    if way.route == "triton grpc":
        return read_vector(way.over_grpc(server, body)[0])
    return read_vector(read_events(*server.request("POST", path, body, way.headers))[0])


def read_vector(reply):
    if "text_output" in reply:
        return json.loads(reply["text_output"])
    if "data" in reply:
        return reply["data"][0]["embedding"]
    return (reply.get("embeddings") or reply["embedding"])[0]
