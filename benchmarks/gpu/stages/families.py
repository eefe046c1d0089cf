"""The tests' tiny models with the bodies that Llama lacks, against transformers. Every step replays a graph."""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.gpu.measuring import attempt, relative_error
from benchmarks.gpu.setting import Row, Setting
from headrace.backends.interface import Backend
from tests.support.backends.torch_backend import (
    error_in_logits,
    packed_states,
    scoring_chunk,
    step_logprobs,
    torch_backend,
)
from tests.support.models.families import TOKENS, write_family
from tests.support.models.tiny_encoders import write_encoder
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits

NAMES = ["qwen3_5_moe", "gemma4_moe", "gpt_oss", "lfm2"]
ADAPTER_RANK = 8
TOLERANCE = 2e-4  # relative. They run in float32, as in 16 bits a router's near ties would fall otherwise


def run(setting: Setting) -> Iterator[Row]:
    yield attempt("mpnet", partial(_compare_encoder, setting.scratch / "mpnet", setting.device))
    for name in setting.choose(NAMES, NAMES[:1]):
        decoder = Decoder(setting.scratch / name, name, setting.device)
        yield attempt(name, decoder.compare)
        yield attempt(f"{name}, after a draft", decoder.compare_after_draft)
        yield attempt(f"{name}, with an adapter", decoder.compare_with_adapter)


class Decoder:
    """All is made at first use, within an `attempt`, so that one family's failure hides no other."""

    def __init__(self, folder: Path, name: str, device: str) -> None:
        self._folder = folder
        self._name = name
        self._device = device

    @cached_property
    def _reference(self) -> torch.nn.Module:
        return write_family(self._folder / "model", self._name)

    @cached_property
    def _backend(self) -> Backend:
        settings = {"dtype": "float32", "max_num_batched_tokens": 48, "speculation": True, "enable_lora": True}
        return torch_backend(self._folder / "model", self._device, **settings)

    def compare(self) -> Row:
        expected = reference_logits(self._reference, TOKENS)
        return _row(error_in_logits(step_logprobs(self._backend, TOKENS, VOCAB_SIZE), expected))

    def compare_after_draft(self) -> Row:
        """Three of seven guesses are right, and the next step goes on behind those."""
        expected = reference_logits(self._reference, TOKENS)[13:20]
        backend = self._backend
        guessed = TOKENS[:13] + [1] * (len(TOKENS) - 13)
        backend.step([], [scoring_chunk(backend, guessed, 0, 9, 1)])
        backend.step([], [replace(scoring_chunk(backend, guessed, 9, 17, 1, source=0), drafted=7)])
        drawn = backend.step([], [scoring_chunk(backend, TOKENS, 13, 20, VOCAB_SIZE, source=0)])
        return _row(error_in_logits(np.array([each.logprobs.top_logprobs for each in drawn]), expected))

    def compare_with_adapter(self) -> Row:
        merged = _write_adapter(self._folder / "adapter", self._reference)
        self._backend.load_adapter(1, str(self._folder / "adapter"))
        logprobs = step_logprobs(self._backend, TOKENS, VOCAB_SIZE, adapter=1)
        return _row(error_in_logits(logprobs, reference_logits(merged, TOKENS)))


def _write_adapter(folder: Path, model: torch.nn.Module) -> torch.nn.Module:
    """As PEFT would, which a GPU machine may lack. Returns the model with the adapter added to its weights."""
    torch.manual_seed(0)
    merged = deepcopy(model)
    tensors = {}
    for name, layer in merged.named_modules():
        if isinstance(layer, torch.nn.Linear) and "_proj" in name:
            down = torch.randn(ADAPTER_RANK, layer.in_features) / layer.in_features**0.5
            up = torch.randn(layer.out_features, ADAPTER_RANK) / ADAPTER_RANK
            layer.weight += up @ down
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK}))
    return merged


def _compare_encoder(folder: Path, device: str) -> Row:
    reference = write_encoder(folder, "mpnet")
    inputs = [list(range(2, 9)), list(range(10, 50))]
    expected = torch.cat([reference(torch.tensor([tokens])).last_hidden_state[0] for tokens in inputs])
    backend = torch_backend(folder, device, dtype="float32", max_num_batched_tokens=48, max_model_len=48)
    return _row(relative_error(torch.from_numpy(packed_states(backend, inputs)), expected))


def _row(error: float) -> Row:
    return {"relative_error": error, "passed": error < TOLERANCE}
