"""Random LoRA adapters, made and run by PEFT."""

import copy
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import torch
from transformers.pytorch_utils import Conv1D

from tests.support.models.families import TOKENS, write_family
from tests.support.models.tiny_models import reference_logits


class Adapted(NamedTuple):
    model: object  # transformers', without the adapter
    base: Path
    adapter: Path
    logits: np.ndarray  # PEFT's, for `TOKENS`


def write_adapter(folder, model, seed=0, **config):
    """On every linear layer but the head, unless `config` says otherwise. Returns PEFT's model."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)}
    defaults = {
        "r": 8,
        "lora_alpha": 12,
        "target_modules": [name for name in layers if not name.startswith(("lm_head", "pooler"))],
        "fan_in_fan_out": any(isinstance(each, Conv1D) for each in layers.values()),
    }
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**defaults | config))
    adapted.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            parameter.normal_(0, 0.5 * parameter.shape[1] ** -0.5, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def adapted_families(new_folder):
    """What the fixture `adapted` gives."""

    @functools.cache
    def base(name):
        folder = new_folder(name)
        return write_family(folder, name), folder

    @functools.cache
    def write(name="llama", seed=0):
        model, folder = base(name)
        adapter = new_folder("adapter")
        return Adapted(model, folder, adapter, reference_logits(write_adapter(adapter, model, seed), TOKENS))

    return write
