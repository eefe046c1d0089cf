"""What the engine may expect of any back end, checked through `step` alone against transformers."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from headrace.backends.interface import NO_TOKEN, Chunk, Draw, PageCopy
from headrace.sampling import SamplingParams
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model, write_tiny_model

TOLERANCE = 0.01  # on a log probability; keys and values are rounded to 16 bits
TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 150).tolist()
PROMPT = TOKENS[:8]
GREEDY = SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def backend(make_backend, folder):
    return make_backend(folder)


def reference(tokens):
    return torch.tensor(reference_logits(tiny_model(), tokens)).log_softmax(-1).numpy()


def pages_from(backend, first, tokens):
    return list(range(first, first + -(-len(tokens) // backend.info.page_size)))


def scoring(tokens, start, end, pages):
    """A chunk that scores the token after each of its own."""
    draws = [Draw(GREEDY, 0, tokens, at, len(tokens), logprobs=0, given=tokens[at]) for at in range(start + 1, end + 1)]
    return Chunk(tokens[start:end], start, pages, draws)


def assert_scores(drawn, tokens, start):
    expected = reference(tokens)[np.arange(len(drawn)) + start, tokens[start + 1 : start + 1 + len(drawn)]]
    np.testing.assert_allclose([each.logprobs.logprob for each in drawn], expected, atol=TOLERANCE)


def draw_many(backend, params, seeds, history=PROMPT, prompt_length=None, **fields):
    """The token after `history`, once for each seed."""
    last, size = len(history) - 1, backend.info.page_size
    assert last < size
    backend.step([], [Chunk(history[:last], 0, [0], [])])
    drawn = []
    for first in range(0, len(seeds), 100):
        batch = list(enumerate(seeds[first : first + 100], 1))
        chunks = [
            Chunk(
                history[last:],
                last,
                [page],
                [Draw(params, seed, history, last + 1, prompt_length or last + 1, **fields)],
            )
            for page, seed in batch
        ]
        drawn += backend.step([PageCopy(0, page) for page, _ in batch], chunks)
    return drawn


def draw_one(backend, params, **fields):
    return draw_many(backend, params, [0], **fields)[0]


@pytest.mark.parametrize("cuts", [[0, 149], [0, 1, 17, 64, 65, 130, 149]])
def test_a_sequence_scores_the_same_however_it_is_cut(backend, cuts):
    pages = pages_from(backend, 3, TOKENS)[::-1]
    drawn = []
    for start, end in pairwise(cuts):
        drawn += backend.step([], [scoring(TOKENS, start, end, pages)])
    assert_scores(drawn, TOKENS, 0)


def test_sequences_share_full_pages_and_copy_the_partial_one(backend):
    size, shared = backend.info.page_size, 101
    owner = pages_from(backend, 0, TOKENS)
    assert backend.step([], [Chunk(TOKENS[:120], 0, owner, [])]) == []

    forks = [TOKENS[:shared] + TOKENS[fork : fork + 2 + 9 * fork] for fork in range(4)]
    tables = [owner[: shared // size] + pages_from(backend, 20 * (i + 1), fork) for i, fork in enumerate(forks)]
    chunks = [scoring(fork, shared, len(fork) - 1, table) for fork, table in zip(forks, tables, strict=True)]
    copies = [PageCopy(owner[shared // size], table[shared // size]) for table in tables]
    drawn = backend.step(copies, [*chunks, scoring(TOKENS, 120, 121, owner)])

    for fork, chunk in zip(forks, chunks, strict=True):
        assert_scores(drawn[: len(chunk.draws)], fork, shared)
        drawn = drawn[len(chunk.draws) :]
    assert_scores(drawn, TOKENS, 120)


def test_copies_are_made_in_order_and_before_anything_is_written(backend):
    backend.step([], [Chunk(TOKENS[:5], 0, [0], [])])
    overwrite = Chunk(TOKENS[50:58], 0, [0], [])
    copies = [PageCopy(0, 0), PageCopy(0, 1), PageCopy(1, 2)]
    assert_scores(backend.step(copies, [overwrite, scoring(TOKENS, 5, 9, [2])]), TOKENS, 5)


def test_logprobs_are_the_models_own_whatever_the_settings(backend):
    expected = reference(PROMPT)[-1]
    order = np.argsort(-expected)
    token, logprobs = draw_one(backend, SamplingParams(temperature=0.3, logit_bias={int(order[3]): 100}), logprobs=5)
    assert (token, logprobs.rank, logprobs.top_ids) == (order[3], 4, order[:5].tolist())
    assert logprobs.logprob == logprobs.top_logprobs[3]
    np.testing.assert_allclose(logprobs.top_logprobs, expected[order[:5]], atol=TOLERANCE)


def test_candidates_are_reported_in_their_own_order(backend):
    logprobs = draw_one(backend, GREEDY, logprobs=0, candidates=[9, 4, 200]).logprobs
    assert logprobs.top_ids == [9, 4, 200]
    np.testing.assert_allclose(logprobs.top_logprobs, reference(PROMPT)[-1, [9, 4, 200]], atol=TOLERANCE)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5},
        {"temperature": 1.5, "top_k": 7},
        {"temperature": 0.4, "top_p": 0.5},
        {"temperature": 1.0, "min_p": 0.4},
        {"temperature": 0.7, "min_p": 0.1, "top_k": 20, "top_p": 0.6},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers_warpers(backend, settings):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    scores = torch.tensor(reference(PROMPT)[-1:]).double()
    for name, value in settings.items():
        scores = warpers[name](value)(None, scores)
    expected = scores.softmax(-1)[0].numpy() * 3000

    counts = Counter(each.token for each in draw_many(backend, SamplingParams(**settings), range(3000)))
    seen = np.array([counts[token] for token in range(VOCAB_SIZE)])
    assert not seen[expected == 0].any()
    common = expected >= 5
    bins = [np.append(side[common], side[~common].sum()) for side in (seen, expected)]
    assert chisquare(bins[0][bins[1] > 0], bins[1][bins[1] > 0]).pvalue > 1e-3


def test_a_draw_depends_on_its_seed_and_not_on_the_batch(backend):
    together = draw_many(backend, SamplingParams(), range(20))
    assert len({each.token for each in together}) > 10
    assert [draw_many(backend, SamplingParams(), [seed])[0] for seed in range(20)] == together


@pytest.mark.parametrize("repetition,frequency,presence", [(1.6, 0, 0), (1, 0.8, 0), (1, 0, 1.5), (0.7, -0.4, 1.0)])
def test_penalties_count_the_tokens_that_they_should(backend, repetition, frequency, presence):
    history = [5, 6, 7, 7, 8, 8, 8, 9]  # the prompt is the first three
    logits = torch.tensor(reference_logits(tiny_model(), history)[-1:])
    for rival in np.argsort(-logits[0].numpy())[:120:6].tolist():
        for token in (5, 7, 8, 9):
            scores = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))(torch.tensor([history]), logits)[
                0
            ]
            for seen, count in Counter(history[3:]).items():
                scores[seen] -= frequency * count + presence
            if rival in history or abs(scores[token] - scores[rival]) < 0.05:
                continue
            params = SamplingParams(
                temperature=0, repetition_penalty=repetition, frequency_penalty=frequency, presence_penalty=presence
            )
            allowed = (1 << token | 1 << rival).to_bytes(VOCAB_SIZE // 8, "little")
            drawn = draw_one(backend, params, history=history, prompt_length=3, allowed=allowed)
            assert drawn.token == (token if scores[token] > scores[rival] else rival)


def test_banned_tokens_are_passed_over(backend):
    order = np.argsort(-reference(PROMPT)[-1]).tolist()
    assert draw_one(backend, GREEDY, banned=order[:2]).token == order[2]


@pytest.mark.parametrize("params", [GREEDY, SamplingParams(top_k=3, top_p=0.5)])
def test_forbidding_every_token_fails_the_draw(backend, params):
    assert draw_one(backend, params, allowed=b"\x04" + bytes(VOCAB_SIZE // 8 - 1), banned=[2]).token == NO_TOKEN


def test_padding_rows_of_the_output_layer_are_never_drawn(make_backend, folder):
    backend = make_backend(folder, tokenizer_size=VOCAB_SIZE - 64)
    tokens = [each.token for each in draw_many(backend, SamplingParams(temperature=2), range(500), history=[3, 4, 5])]
    assert VOCAB_SIZE - 80 < max(tokens) < VOCAB_SIZE - 64


def test_a_sequence_that_is_not_finite_fails_alone_and_leaves_its_pages_usable(make_backend, tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    model.model.embed_tokens.weight[0] = float("nan")
    model.save_pretrained(tmp_path)
    backend = make_backend(tmp_path)
    poisoned = Chunk([0] * 12, 0, [0], [Draw(SamplingParams(), 0, [0] * 12, 12, 12)])
    failed, *drawn = backend.step([], [poisoned, scoring(TOKENS, 0, 5, [1])])
    assert failed.token == NO_TOKEN
    assert_scores(drawn, TOKENS, 0)
    assert_scores(backend.step([], [scoring(TOKENS, 0, 5, [0])]), TOKENS, 0)
