"""Every pair of a model and a feature, or of two features, gives the answers of a quiet run or says why it cannot."""

import json
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import pytest

from headrace import LLM
from headrace.errors import ConfigError
from headrace.metrics.snapshot import Series, Snapshot
from tests.features import witness
from tests.features.questions import (
    ADAPTER,
    OPENING,
    PROMPTS,
    SCHEMA,
    TEAMS,
    Question,
    ask_for_vector,
    questions_for,
    read_vector,
    vector_request,
)
from tests.features.subjects import OPERATOR
from tests.features.table import (
    CHOICES,
    FEATURES,
    GAPS,
    MODELS,
    PROTOCOLS,
    REFUSED,
    STOPS,
    Setup,
    as_markdown,
    gaps_among,
    goes_together,
    setups,
)
from tests.support.servers.server import HEADRACE, ROOT, free_port, serve_command
from tests.support.servers.ways import RefusedError, Way, read_events

QUICK = setups("one engine")
SLOW = [*setups("tensor parallel"), *setups("replicas")]
# Four ranks on a few cores take long over each step, and an encoder needs only one for an answer.
SLOW.append(Setup("encoder", keys="tenants", layout="tensor parallel and replicas"))
AT_ONCE = 4  # enough to share steps, and few enough to get drafts
ROUNDS = 5  # drafts are made only while they are measured to pay, which a busy machine can put off


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """Gives what the back ends have written down so far."""
    monkeypatch.setenv(witness.NOTES, str(tmp_path / "notes"))
    return lambda: set((tmp_path / "notes").read_text().splitlines())


@pytest.mark.parametrize("setup", [*QUICK, *(pytest.param(each, marks=pytest.mark.full) for each in SLOW)], ids=str)
def test_the_answers_are_those_of_a_quiet_run(setup, subject_of, notes, tmp_path, request):
    subject = subject_of(setup.model)
    questions = questions_for(setup)
    expected = {question: subject.quiet_answer(setup, question) for question in questions}
    if setup.model == "encoder":
        expected = {question: pytest.approx(vector, abs=1e-5) for question, vector in expected.items()}
    if "replicas" in setup.features:
        request.getfixturevalue("ray_home")

    with (Served if setup.command == "serve" else Batched).start(subject, setup, tmp_path) as run:
        for _ in range(ROUNDS):
            assert dict(zip(questions, run.answer(questions), strict=True)) == expected
            if must_meet(setup) <= notes():
                break
        assert must_meet(setup) <= notes()
        run.check_the_rest()
    assert ("draft model" in notes()) == ("draft model" in must_meet(setup))


def must_meet(setup):
    """Drafts, an adapter and a grammar in one chunk, as far as the setup has them."""
    if setup.model == "encoder":
        return {witness.describe(has_draft=False, has_adapter=True, has_grammar=False)}
    together = witness.describe(has_draft=setup.speculation != "no drafts", has_adapter=True, has_grammar=True)
    return {together, *({"draft model"} & setup.features)}


class Served:
    def __init__(self, server, setup):
        self._server = server
        self._setup = setup
        self._sent = Counter()  # by key

    @classmethod
    @contextmanager
    def start(cls, subject, setup, _):
        port = free_port()
        grpc = ["--grpc-port", port] if goes_together(*setup.features, "Triton gRPC") else []
        with serve_command(*subject.arguments(setup), *grpc) as server:
            threading.Thread(target=lambda: print(server.process.stderr.read()), daemon=True).start()
            server.grpc_address = f"127.0.0.1:{port}"
            server.request("GET", "/health")  # answered once gRPC is up too
            yield cls(server, setup)

    def answer(self, questions):
        self._sent.update(question.way.key for question in questions)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            return list(threads.map(self._ask, questions))

    def check_the_rest(self):
        setup = self._setup
        page = self._server.request("GET", "/metrics", headers=OPERATOR)[1]
        counts = Snapshot.parse(page.decode(), b"").values
        assert not counts[Series("headrace:rejected_steps_total")]
        has_drafts = setup.speculation != "no drafts"
        assert bool(counts[Series("vllm:spec_decode_num_accepted_tokens_total")]) == has_drafts
        assert bool(counts[Series("vllm:prompt_tokens_cached_total")]) == (setup.model != "encoder")
        if setup.keys == "tenants":
            assert {key: counts[Series("headrace:tenant_requests_total", tenant=key)] for key in TEAMS} == self._sent
        if setup.keys == "tenants" and setup.model != "encoder":
            red, blue = TEAMS
            assert [self._is_cached_for(key) for key in (red, red, blue, blue)] == [False, True, False, True]
        self._check_refused_requests()

    def _ask(self, question):
        if self._setup.model == "encoder":
            return ask_for_vector(self._server, question)
        return question.way.ask(self._server, question.prompt, **question.fields)

    def _is_cached_for(self, key):
        way = Way("openai chat", stream=False, key=key)
        (reply,) = read_events(*self._server.request("POST", *way.request("?" + OPENING, max_tokens=1), way.headers))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > reply["usage"]["prompt_tokens"] / 2

    def _check_refused_requests(self):
        for protocol, routes in PROTOCOLS.items():
            for grammar, fields in {"none": {}, "grammars": {"schema": SCHEMA}}.items():
                gaps = gaps_among([*self._setup.features, protocol, grammar])
                words = [gap.words for gap in gaps if gap.outcome == REFUSED]
                if words and not any(gap.outcome == STOPS for gap in gaps):
                    with pytest.raises(RefusedError, match="|".join(words)):
                        Way(routes[0], stream=False, key=TEAMS[0]).ask(self._server, **fields)


class Batched:
    def __init__(self, subject, setup, folder):
        self._arguments = subject.arguments(setup)
        self._gives_vectors = setup.model == "encoder"
        self._requests = folder / "requests.jsonl"
        self._results = folder / "results.jsonl"

    @classmethod
    @contextmanager
    def start(cls, subject, setup, folder):
        yield cls(subject, setup, folder)

    def answer(self, questions):
        self._requests.write_text("".join(self._line(number, each) for number, each in enumerate(questions)))
        files = ["-i", self._requests, "-o", self._results, "--overwrite", f"--max-inflight={AT_ONCE}"]
        ended = run_headrace("run-batch", *self._arguments, *files)
        assert f"0 of {len(questions)} requests failed" in ended.stderr
        replies = [json.loads(line)["response"]["body"] for line in self._results.read_bytes().splitlines()]
        if self._gives_vectors:
            return list(map(read_vector, replies))
        return [question.way.read([reply]) for question, reply in zip(questions, replies, strict=True)]

    def check_the_rest(self):
        """It shows nothing but its answers."""

    def _line(self, number, question):
        if self._gives_vectors:
            url, body = vector_request(question)
        else:
            url, body = question.way.request(question.prompt, **question.fields)
        return json.dumps({"custom_id": str(number), "method": "POST", "url": url, "body": body}) + "\n"


def run_headrace(*arguments):
    return subprocess.run([*HEADRACE, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)


@pytest.mark.parametrize("model", MODELS)
def test_each_choice_changes_the_quiet_answer_so_that_losing_one_would_show(model, subject_of):
    plain = Question(Way("openai chat", stream=False), PROMPTS[0])
    questions = [plain, plain._replace(way=plain.way._replace(model=ADAPTER)), plain._replace(prompt=PROMPTS[1])]
    if model != "encoder":
        questions += [plain._replace(has_grammar=True), plain._replace(is_seeded=True)]
    answers = [subject_of(model).quiet_answer(Setup(model), question) for question in questions]
    for one, other in combinations(answers, 2):
        assert one != pytest.approx(other, abs=1e-2) if model == "encoder" else one.text != other.text


@pytest.mark.parametrize("gap", [gap for gap in GAPS if gap.outcome == STOPS], ids=lambda gap: f"{gap[0]}, {gap[1]}")
def test_what_cannot_work_stops_the_start_by_name(gap, subject_of, tmp_path):
    pair = {gap.one, gap.other}
    setup = Setup(*(next(iter(pair.intersection(choices)), choices[0]) for choices in CHOICES))
    own = ["--port", 0, "--grpc-port", 0] if setup.command == "serve" else ["-i", tmp_path / "a", "-o", tmp_path / "b"]
    ended = run_headrace(setup.command, *subject_of(setup.model).arguments(setup), *own)
    assert ended.returncode != 0
    assert gap.words in ended.stderr.splitlines()[-1]


def test_python_refuses_speculation_for_an_encoder_too(subject_of):
    with pytest.raises(ConfigError, match="drop --speculation"):
        LLM(subject_of("encoder").folder / "model", speculation=True)


def test_an_encoder_passes_over_speculation_that_a_model_beside_it_takes(subject_of):
    models = [subject_of(kind).folder / "model" for kind in ("encoder", "plain")]
    with serve_command(*models, "--served-model-name", "encoder", "test", "--speculation", "--threads=1") as server:
        assert server.post("/v1/embeddings", {"model": "encoder", "input": "a"})[0] == 200
        assert server.post("/v1/completions", {"model": "test", "prompt": "a", "max_tokens": 1})[0] == 200


def test_every_pair_that_the_table_allows_is_asked_for():
    met = set()
    for setup in [*QUICK, *SLOW]:
        for question in questions_for(setup):
            protocol = next(name for name, routes in PROTOCOLS.items() if question.way.route in routes)
            names = {*setup.features, *["grammars"] * question.has_grammar, *["adapters"] * question.has_adapter}
            names.add(protocol if setup.command == "serve" else "run-batch")
            met |= set(map(frozenset, combinations(names, 2)))
    alternatives = [set(MODELS), {*PROTOCOLS, "run-batch"}, {"lookup", "draft model"}]
    pairs = map(frozenset, combinations([*MODELS, *FEATURES], 2))
    allowed = {pair for pair in pairs if goes_together(*pair) and not any(pair <= each for each in alternatives)}
    assert allowed - met == set()


def test_the_manual_shows_this_table():
    page = Path(ROOT, "docs/features.md").read_text()
    for table in as_markdown():
        assert f"\n{table}\n" in page, f"docs/features.md should have:\n{table}"
