"""The tests' tiny models with the bodies that Llama lacks, against transformers. Every step replays a graph."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.measuring import attempt, relative_error
from benchmarks.gpu.setting import Row, Setting
from tests.support.backends.torch_backend import error_in_logits, packed_states, step_logprobs, torch_backend
from tests.support.models.families import TOKENS, write_family
from tests.support.models.tiny_encoders import write_encoder
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits

NAMES = ["qwen3_5_moe", "gemma4_moe", "gpt_oss", "lfm2"]
TOLERANCE = 2e-4  # relative. They run in float32, as in 16 bits a router's near ties would fall otherwise


def run(setting: Setting) -> Iterator[Row]:
    yield attempt("mpnet", partial(_compare_encoder, setting.scratch / "mpnet", setting.device))
    for name in setting.choose(NAMES, NAMES[:1]):
        yield attempt(name, partial(_compare_decoder, setting.scratch / name, name, setting.device))


def _compare_decoder(folder: Path, name: str, device: str) -> Row:
    expected = reference_logits(write_family(folder, name), TOKENS)
    backend = torch_backend(folder, device, dtype="float32", max_num_batched_tokens=48)
    return _row(error_in_logits(step_logprobs(backend, TOKENS, VOCAB_SIZE), expected))


def _compare_encoder(folder: Path, device: str) -> Row:
    reference = write_encoder(folder, "mpnet")
    inputs = [list(range(2, 9)), list(range(10, 50))]
    expected = torch.cat([reference(torch.tensor([tokens])).last_hidden_state[0] for tokens in inputs])
    backend = torch_backend(folder, device, dtype="float32", max_num_batched_tokens=48, max_model_len=48)
    return _row(relative_error(torch.from_numpy(packed_states(backend, inputs)), expected))


def _row(error: float) -> Row:
    return {"relative_error": error, "passed": error < TOLERANCE}
