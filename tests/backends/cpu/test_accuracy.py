"""Real models against transformers in float32."""

import functools
from pathlib import Path

import pytest
import torch
import transformers

from headrace.checkpoints.locate import locate
from tests.support.backends.native import backend_logits, cpu_backend
from tests.support.models.q8_0 import RoundingAsQ8
from tests.support.servers.server import REAL_MODEL

GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-4.0-350m"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
WINDOW = 512
TEXTS = {kind: (Path(__file__).parents[2] / f"data/{kind}.txt").read_text() for kind in ("prose", "code")}


def windows(folder, text, count):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    return torch.tensor(ids[: count * WINDOW]).view(count, WINDOW)


def reference_model(folder):
    transformers.logging.disable_progress_bar()
    settings = {"dtype": torch.float32, "experts_implementation": "eager"}  # whose products can be rounded
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **settings).requires_grad_(False)


def mean_kl(expected, logits):
    divergence = functools.partial(torch.nn.functional.kl_div, log_target=True, reduction="batchmean")
    return divergence(torch.as_tensor(logits).log_softmax(-1), expected.log_softmax(-1)).item()


def test_exact_logits_agree_with_transformers(real_folder, instruction_set):
    ids = windows(real_folder, TEXTS["prose"], 1)[0, :200]
    expected = reference_model(real_folder)(ids[None]).logits[0]
    logits = torch.tensor(backend_logits(cpu_backend(real_folder, quantization="none"), ids.tolist()))
    # The logits span about 50; what differs is the rounding of keys and values to 16 bits.
    assert (logits - expected).abs().max() < 0.05
    assert mean_kl(expected, logits) < 2e-6


@pytest.mark.full
@pytest.mark.parametrize("name", [GPT2, GRANITE, MIXTURE, SMOLLM3])
def test_exact_logits_of_other_families_agree_with_transformers(name):
    folder = locate(name)
    ids = windows(folder, TEXTS["prose"], 1)[0, :100]
    expected = reference_model(folder)(ids[None]).logits[0]
    divergence = mean_kl(expected, backend_logits(cpu_backend(folder, quantization="none"), ids.tolist()))
    print(f"mean KL divergence with exact weights: {divergence:.1e}")
    assert divergence < 2e-5  # keys and values have 16 bits, which now and then flips a choice of experts


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize(
    "name,count,ratio",
    [
        (REAL_MODEL, 8, 1.0),
        pytest.param("HuggingFaceTB/SmolLM2-1.7B-Instruct", 2, 1.6, marks=pytest.mark.full),
        pytest.param(GRANITE, 2, 1.0, marks=pytest.mark.full),
        pytest.param(GPT2, 2, 1.0, marks=pytest.mark.full),
        pytest.param(MIXTURE, 2, 1.25, marks=pytest.mark.full),
        pytest.param(SMOLLM3, 2, 1.25, marks=pytest.mark.full),
    ],
)
def test_int8_stays_as_close_to_float32_as_q8_0(name, count, ratio, kind):
    folder = locate(name)
    model, backend, ids = reference_model(folder), cpu_backend(folder), windows(folder, TEXTS[kind], count)
    expected = [model(window[None]).logits[0] for window in ids]
    ours = theirs = 0
    for window, exact in zip(ids, expected, strict=True):
        ours += mean_kl(exact, backend_logits(backend, window.tolist())) / count
        with RoundingAsQ8():
            theirs += mean_kl(exact, model(window[None]).logits[0]) / count
    print(f"mean KL divergence on {kind}: int8 {ours:.5f}, Q8_0 {theirs:.5f}")
    assert 0 < ours <= ratio * theirs
