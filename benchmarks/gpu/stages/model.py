"""A small random model, written by transformers and read from its files, against transformers' own logits."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import transformers
from torch import Tensor

from benchmarks.gpu.measuring import attempt, relative_error
from benchmarks.gpu.setting import TINY, Row, Setting
from benchmarks.gpu.step_shapes import GREEDY
from headrace.backends.interface import Backend, Chunk, Draw
from headrace.backends.load import load_backend
from headrace.backends.torch.runner import GRAPH_ROWS
from headrace.backends.torch.tiles import pages_for
from headrace.config import EngineConfig

TOLERANCE = {"float16": 5e-3, "bfloat16": 4e-2}  # relative, in the logits
VOCABULARY = 320
SHAPE = TINY | {"vocab_size": VOCABULARY, "hidden_size": 512, "num_hidden_layers": 2, "dtype": "float32"}
EAGER_ROWS = GRAPH_ROWS[-1] + 1
STEPS = {"eager": [EAGER_ROWS], "with graphs": [148, 37, 1, 1, 5, 1]}  # the rows of each step


def run(setting: Setting) -> Iterator[Row]:
    folder = setting.scratch / "small model"
    reference = _random_model()
    reference.save_pretrained(folder)
    tokens = torch.randint(VOCABULARY, (1, EAGER_ROWS))
    expected = reference(tokens).logits[0]
    for dtype in setting.dtypes:
        config = EngineConfig(
            model=str(folder),
            backend="torch",
            device=setting.device,
            dtype=dtype,
            threads=1,
            kv_cache_memory_bytes=1 << 24,
            max_num_batched_tokens=EAGER_ROWS,
        )
        backend = load_backend(config, str(folder), VOCABULARY, lambda done, total: None)
        for name, steps in STEPS.items():
            compare = partial(_compare, backend, tokens[0].tolist(), steps, expected, TOLERANCE[dtype])
            yield attempt(f"{name}, {dtype}", compare)


def _random_model() -> transformers.PreTrainedModel:
    """Every layer keeps its input's scale, so that each shows in the logits. Weights are exact in bfloat16."""
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SHAPE))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("norm.weight"):
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 0.5 if name.endswith("bias") else 1 / math.sqrt(parameter.shape[1]))
        parameter.copy_(parameter.bfloat16())
    return model.eval()


def _compare(backend: Backend, tokens: list[int], steps: list[int], expected: Tensor, tolerance: float) -> Row:
    pages = list(reversed(range(pages_for(len(tokens)))))
    logprobs = []
    for rows in steps:
        start = len(logprobs)
        positions = range(start + 1, start + rows + 1)
        draws = [Draw(GREEDY, 0, tokens, at, len(tokens), logprobs=0, candidates=range(VOCABULARY)) for at in positions]
        drawn = backend.step([], [Chunk(tokens[start : start + rows], start, pages, draws)])
        logprobs += [each.logprobs.top_logprobs for each in drawn]
    error = relative_error(_centred(torch.tensor(logprobs)), _centred(expected[: len(logprobs)]))
    return {"relative_error": error, "passed": error < tolerance}


def _centred(rows: Tensor) -> Tensor:
    """Log probabilities do not show a row's mean."""
    return rows - rows.mean(dim=1, keepdim=True)
