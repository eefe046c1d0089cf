"""Real models against transformers in float32."""

import functools
from pathlib import Path

import pytest
import torch
import transformers

from headrace.checkpoints.locate import locate
from tests.support.backends.native import backend_logits, cpu_backend
from tests.support.servers.server import REAL_MODEL

WINDOW = 512
TEXTS = {kind: (Path(__file__).parents[2] / f"data/{kind}.txt").read_text() for kind in ("prose", "code")}


def windows(folder, text, count):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    return torch.tensor(ids[: count * WINDOW]).view(count, WINDOW)


def reference_model(folder):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def round_as_q8_0(x):
    blocks = x.unflatten(-1, (-1, 32))
    scale = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((blocks / scale).round() * scale.half().float()).flatten(-2)


def simulate_q8_0(model):
    """Rounds the weights and the inputs of every linear layer. The embedding stays exact, though ours does not."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(round_as_q8_0(layer.weight), requires_grad=False)
            layer.register_forward_pre_hook(lambda _, inputs: round_as_q8_0(inputs[0]))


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


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize(
    "name,count,ratio",
    [
        (REAL_MODEL, 8, 1.0),
        pytest.param("HuggingFaceTB/SmolLM2-1.7B-Instruct", 2, 1.6, marks=pytest.mark.full),
        pytest.param("ibm-granite/granite-4.0-350m", 2, 1.0, marks=pytest.mark.full),
    ],
)
def test_int8_stays_as_close_to_float32_as_q8_0(name, count, ratio, kind):
    folder = locate(name)
    model, backend, ids = reference_model(folder), cpu_backend(folder), windows(folder, TEXTS[kind], count)
    expected = [model(window[None]).logits[0] for window in ids]
    simulate_q8_0(model)
    ours = theirs = 0
    for window, exact in zip(ids, expected, strict=True):
        ours += mean_kl(exact, backend_logits(backend, window.tolist())) / count
        theirs += mean_kl(exact, model(window[None]).logits[0]) / count
    print(f"mean KL divergence on {kind}: int8 {ours:.5f}, Q8_0 {theirs:.5f}")
    assert 0 < ours <= ratio * theirs
