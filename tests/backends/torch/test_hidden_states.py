"""What embedding and scoring read, against transformers: of encoders, and of causal models."""

import numpy as np
import pytest
import torch

from headrace.backends.interface import Chunk, Draw
from headrace.backends.torch import backend as loading
from headrace.backends.torch.memory_plan import GpuMemory
from tests.support.backends.torch_backend import GREEDY, backend_on_ranks, packed_states, torch_backend
from tests.support.models.tiny_encoders import ENCODERS, POSITIONS, write_encoder
from tests.support.models.tiny_models import reference_logits, tiny_model, write_tiny_model

FULL = pytest.mark.full
INPUTS = [np.random.default_rng(length).integers(2, 80, length).tolist() for length in (7, 1, 150, 33, 1)]


def states_of(model, tokens, **inputs):
    return model(torch.tensor([tokens]), **inputs).last_hidden_state[0].numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [*((family, 1) for family in ENCODERS), pytest.param("mpnet", 2, marks=FULL), pytest.param("bert", 2, marks=FULL)],
)
def test_inputs_that_are_packed_into_a_step_do_not_see_each_other(tmp_path, device, family, ranks):
    reference = write_encoder(tmp_path, family)
    expected = np.concatenate([states_of(reference, tokens) for tokens in INPUTS])
    with backend_on_ranks(tmp_path, device, ranks, max_num_batched_tokens=256) as backend:
        assert_close(packed_states(backend, INPUTS), expected)  # padded, for a graph
        assert_close(packed_states(backend, 2 * INPUTS), np.concatenate([expected, expected]))


def test_the_second_text_of_a_pair_has_its_own_segment(tmp_path, device):
    reference = write_encoder(tmp_path)
    backend = torch_backend(tmp_path, device)
    backend.step([], [Chunk(INPUTS[0], 0, [], [], hidden_rows=7, second_segment=3)])
    expected = states_of(reference, INPUTS[0], token_type_ids=torch.tensor([[0, 0, 0, 1, 1, 1, 1]]))
    assert_close(backend.hidden_states(), expected)


def test_an_encoder_has_no_pages_and_a_step_holds_its_longest_input_on_a_gpu_too(tmp_path, monkeypatch):
    write_encoder(tmp_path)
    monkeypatch.setattr(loading, "gpu_memory", lambda device: GpuMemory(4 << 30, 4 << 30))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 << 30, 4 << 30))
    backend = torch_backend(tmp_path, max_num_batched_tokens=16)
    info = backend.info
    assert (info.page_count, info.max_step_tokens, info.is_causal, info.generates) == (0, POSITIONS, False, False)
    for chunk in (Chunk([2] * (POSITIONS + 1), 0, [], []), Chunk([2], 1, [], [])):
        with pytest.raises(ValueError):
            backend.step([], [chunk])


def test_a_causal_model_gives_hidden_states_beside_draws(tmp_path, device):
    backend = torch_backend(write_tiny_model(tmp_path), device)
    reference = tiny_model()
    prompt, _, _, text, _ = INPUTS
    backend.step([], [Chunk(text[:20], 0, [1], [])])
    drawing = Chunk(prompt, 0, [0], [Draw(GREEDY, 0, prompt, 7, 7)])
    (drawn,) = backend.step([], [drawing, Chunk(text[20:], 20, [1, 2], [], hidden_rows=4)])
    assert drawn.token == reference_logits(reference, prompt)[-1].argmax()
    assert_close(backend.hidden_states(), states_of(reference.model, text)[-4:])
