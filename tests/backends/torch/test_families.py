"""Every family against transformers: alone, over ranks, and behind the engine with drafts and shared prefixes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.device import choose_dtype
from headrace.backends.torch.sharding import Rank
from headrace.config import EngineConfig
from headrace.engine.drafts.drafter import Guess
from headrace.engine.engine import Engine
from headrace.models.load import load_model
from tests.support.backends.gloo_ranks import save_logprobs
from tests.support.backends.ledger import request, run_to_end, tokens_of
from tests.support.backends.torch_backend import (
    backend_on_ranks,
    error_in_logits,
    scoring_chunk,
    step_logprobs,
    torch_backend,
)
from tests.support.models.families import FAMILIES, TOKENS, write_family
from tests.support.models.interpreter import interpreted_logits
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits

TOLERANCE = 5e-5  # relative, in the logits
FULL = pytest.mark.full


def error_of(backend, reference):
    return error_in_logits(step_logprobs(backend, TOKENS, VOCAB_SIZE), reference_logits(reference, TOKENS))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches(tmp_path, device, name):
    reference = write_family(tmp_path, name)
    assert error_of(torch_backend(tmp_path, device, dtype="float32"), reference) < TOLERANCE


@pytest.mark.parametrize("name", ["gemma4_e2b", "qwen3_5", "lfm2", "gpt2"])
def test_in_bfloat16(tmp_path, device, name):
    reference = write_family(tmp_path, name, "bfloat16")
    assert error_of(torch_backend(tmp_path, device, dtype="bfloat16"), reference) < 0.06


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        pytest.param(2, ["gemma4_e2b", "gemma4_moe", "qwen3_5_moe", "lfm2"], id="every body"),
        pytest.param(2, list(FAMILIES), id="two", marks=FULL),
        pytest.param(4, list(FAMILIES), id="four", marks=FULL),
    ],
)
def test_each_family_matches_over_ranks(tmp_path, ranks, names):
    """One set of processes runs them all, as starting one takes longer than all the models."""
    expected = {name: reference_logits(write_family(tmp_path / name, name), TOKENS) for name in names}
    torch.multiprocessing.spawn(save_logprobs, (ranks, tmp_path, names, TOKENS), ranks)
    errors = {name: error_in_logits(np.load(tmp_path / f"{name}.npy"), expected[name]) for name in names}
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@FULL
@pytest.mark.parametrize("name", ["gemma4_e2b", "qwen3_5_moe"])
def test_window_pages_and_states_reach_the_ranks(tmp_path, device, name):
    reference = write_family(tmp_path, name)
    with backend_on_ranks(tmp_path, device, 2) as backend:
        assert error_of(backend, reference) < TOLERANCE


class Oracle:
    """Knows each answer, and is wrong at every fourth position."""

    chances = (0.9,)

    def __init__(self, answers):
        self._answers = answers

    def guess(self, drafts):
        guesses = {}
        for stream, draft in drafts.items():
            known = next(answer for answer in self._answers if answer[: len(stream.tokens)] == stream.tokens)
            position = len(stream.tokens) + len(draft)
            if position < len(known):
                guesses[stream] = Guess(known[position] if position % 4 else 1, 0)
        return guesses


@pytest.mark.parametrize("name", ["gemma4_e2b", "qwen3_5", "lfm2"])
def test_behind_the_engine_shared_prompts_and_drafts_change_no_token(tmp_path, device, name):
    reference = write_family(tmp_path, name)
    prompts = [[*TOKENS, 7, 8], [*TOKENS, 9], TOKENS[:5]]
    backend = torch_backend(tmp_path, device, dtype="float32", speculation=True)

    def answers_of(engine):
        finished = run_to_end(engine, *(request(number, prompt, 16) for number, prompt in enumerate(prompts)))
        return [prompt + tokens_of(finished[number, 0]) for number, prompt in enumerate(prompts)]

    engine = Engine(EngineConfig(model=name), backend)
    answers = answers_of(engine)
    assert engine.stats().computed_tokens < sum(map(len, answers)) - len(TOKENS)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert (
            reference_logits(reference, answer)[len(prompt) - 1 : -1].argmax(axis=1).tolist() == answer[len(prompt) :]
        )

    engine = Engine(EngineConfig(model=name), backend, clock=iter(np.arange(0, 100, 0.001)).__next__)
    engine.speculate([Oracle(answers)])
    assert answers_of(engine) == answers
    counts = engine.stats().drafts
    assert 0 < counts.accepted < sum(counts.verified_by_position)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
def test_a_state_goes_on_after_any_number_of_its_drafted_tokens_and_nowhere_else(tmp_path, device, name):
    expected = reference_logits(write_family(tmp_path, name), TOKENS)
    backend = torch_backend(tmp_path, device, dtype="float32", speculation=True)
    for accepted in (0, 1, 7):
        guessed = TOKENS[: 10 + accepted] + [1] * (len(TOKENS) - 10 - accepted)
        backend.step([], [replace(scoring_chunk(backend, guessed, 0, 17, 1), drafted=7)])
        for wrong_start in (9, 18):
            with pytest.raises(ValueError, match=f"slot 0 holds no state for position {wrong_start}"):
                backend.step([], [scoring_chunk(backend, TOKENS, wrong_start, 20, 1, source=0)])
        with pytest.raises(ValueError, match=f"token {VOCAB_SIZE}"):  # and the state stays where it is
            backend.step([], [scoring_chunk(backend, TOKENS, 10, 20, VOCAB_SIZE + 1, source=0)])
        drawn = backend.step([], [scoring_chunk(backend, TOKENS, 10 + accepted, 20, VOCAB_SIZE, source=0)])
        logprobs = np.array([each.logprobs.top_logprobs for each in drawn])
        assert error_in_logits(logprobs, expected[10 + accepted : 20]) < TOLERANCE


def test_states_have_no_room_for_drafts_unless_speculation_is_asked_for(tmp_path):
    write_family(tmp_path, "lfm2")
    plain, speculating = (torch_backend(tmp_path, speculation=setting) for setting in (None, True))
    assert (plain.info.max_draft, speculating.info.max_draft) == (0, 7)
    assert plain.transformer.sizes.states == 2 * 2 * 128 * 4  # layers, past inputs, channels, bytes


def test_a_position_past_a_table_of_them_is_refused(tmp_path):
    write_family(tmp_path, "gpt2")
    backend = torch_backend(tmp_path)
    with pytest.raises(ValueError, match="cannot run from position 250 to 257"):
        backend.step([], [scoring_chunk(backend, [1] * 300, 250, 257, 1)])


def test_a_residual_stream_beyond_float16_does_not_overflow(tmp_path, device):
    write_family(tmp_path, "gemma2", "float16")
    model = load_model(tmp_path)
    model = replace(model, blocks=[replace(block, scale=1e5) for block in model.blocks])
    config = EngineConfig(model="m", dtype="float16", kv_cache_memory_bytes=1 << 22, max_num_batched_tokens=128)
    backend = TorchBackend(config, model, VOCAB_SIZE, lambda *_: None, torch.device(device), Rank())
    assert error_in_logits(step_logprobs(backend, TOKENS, VOCAB_SIZE), interpreted_logits(model, TOKENS)) < 0.01
    assert choose_dtype(EngineConfig(model="m"), model, torch.device("cuda")) == torch.bfloat16


def test_steps_are_larger_with_experts(tmp_path):
    write_family(tmp_path / "dense", "granite")
    write_family(tmp_path / "sparse", "granitemoe")
    dense, sparse = (torch_backend(tmp_path / name).info.min_step_work for name in ("dense", "sparse"))
    assert sparse > 1.5 * dense
