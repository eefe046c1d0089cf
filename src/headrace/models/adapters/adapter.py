"""What an adapter adds to each of a model's linears."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.checkpoints.adapters.read import read_adapter
from headrace.checkpoints.adapters.stored import Factors, StoredAdapter
from headrace.checkpoints.exact import read_float32
from headrace.errors import CheckpointError
from headrace.models.adapters.orders import Orders
from headrace.models.blocks import Experts, Linear, Model, Origin, Vector
from headrace.models.load import DIALECTS

# What the classes around a model put before its layers' names.
_WRAPPERS = re.compile(
    r"((base_model|model|language_model|transformer|bert|roberta|distilbert|mpnet|auto_model|module|_orig_mod|0)\.)*"
)
# No text goes through these, so the model's own are not read either.
_TOWER = re.compile(
    r"(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp)\."
)
_UNADAPTABLE = re.compile(r"\.experts\.|_exps$|^(lm_head|embed_tokens|wte|output|token_embd)$")
_LARGEST = 1e15  # of a factor's values, so that their products are finite too


class Update(NamedTuple):
    """A linear's weight gains `up @ down`."""

    down: Vector  # [rank, inputs]
    up: Vector  # [outputs, rank]


class Adapter:
    """Making one checks that all of it fits the model. Its values are read when they are asked for."""

    def __init__(self, path: Path, model: Model, max_rank: int) -> None:
        stored = read_adapter(path)
        _check_architecture(stored, model)
        self._factors = _match(stored, adaptable_linears(model))
        if stored.rank > max_rank:
            raise CheckpointError(f"{path} has rank {stored.rank}, but max_lora_rank is {max_rank}: raise it")
        self._orders = Orders(model, stored.gguf_architecture)

    def rank_for(self, linear: Linear) -> int:
        """0 if it leaves the linear as it is."""
        origin = self._origin_of(linear)
        return self._factors[origin.layer].rank if origin else 0

    def update_for(self, linear: Linear) -> Update:
        """For one that it changes: a linear of the model, or a part of one."""
        origin = self._origin_of(linear)
        assert origin
        factors = self._factors[origin.layer]
        outputs, inputs = self._orders.places_of(origin)
        down = read_float32(factors.down, 0, factors.rank)[:, inputs]
        up = read_float32(factors.up, 0, factors.shape[0])[outputs]
        if not (np.abs(down).max() < _LARGEST and float(np.abs(up).max()) * abs(factors.gain) < _LARGEST):
            raise factors.tensor.error("or its pair has values that are not finite, or are far too large")
        return Update(down, up * np.float32(factors.gain))

    def _origin_of(self, linear: Linear) -> Origin | None:
        return next((origin for origin in linear.origins if origin.layer in self._factors), None)


def adaptable_linears(model: Model) -> list[Linear]:
    """All but the head, and the experts that a router chooses among."""
    mixtures = [body for body in model.bodies if isinstance(body, Experts)]
    routed = {linear for mixture in mixtures for expert in mixture.experts for linear in expert.linears}
    return [linear for linear in model.linears if linear not in routed]


def _check_architecture(stored: StoredAdapter, model: Model) -> None:
    theirs = stored.gguf_architecture
    if theirs and (theirs not in DIALECTS or model.gguf_architecture not in (None, theirs)):
        raise CheckpointError(f"{stored.path} is an adapter for the architecture {theirs!r}, which is not the model's")
    if theirs and theirs in DIALECTS[theirs].unsure_adapters:
        raise CheckpointError(f"{stored.path}: the order of rows in a {theirs!r} adapter is unsure; use PEFT's folder")


def _match(stored: StoredAdapter, linears: Iterable[Linear]) -> dict[str, Factors]:
    """By the names in the linears' origins."""
    by_name: dict[str, Factors] = {}
    for name, factors in stored.layers.items():
        if not _TOWER.match(_bare(name)) and by_name.setdefault(_bare(name), factors) is not factors:
            raise factors.tensor.error("adapts a layer that another tensor adapts too")

    matched: dict[str, Factors] = {}
    wanted_shapes: dict[str, tuple[int, int]] = {}
    for linear in linears:
        found = {}
        for origin in linear.origins:
            for name in by_name.keys() & _spellings(origin.layer, stored):
                wanted_shapes[name] = origin.shape
                if by_name[name].shape == origin.shape:  # in GGUF a fused matrix may have the name of one of its parts
                    found[origin.layer] = by_name[name]
        if len(found) > 1:
            raise found.popitem()[1].tensor.error("adapts a layer that another tensor adapts too")
        matched |= found

    used = set(matched.values())
    for name, factors in by_name.items():
        if factors not in used:
            raise factors.tensor.error(_misfit(name, factors, wanted_shapes.get(name)))
    if not matched:
        raise CheckpointError(f"{stored.path} matches no tensor of the model, so it would change nothing")
    return matched


def _spellings(layer: str, stored: StoredAdapter) -> list[str]:
    return DIALECTS[stored.gguf_architecture].spellings(layer) if stored.gguf_architecture else [_bare(layer)]


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name, count=1)


def _misfit(name: str, factors: Factors, wanted_shape: tuple[int, int] | None) -> str:
    if wanted_shape:
        shapes = f"is for a layer of shape {list(factors.shape)}, but the model's is {list(wanted_shape)}"
        return f"{shapes}: the adapter was made for another model"
    if _UNADAPTABLE.search(name):
        return "adapts the embedding, the head or an expert, which is not supported: merge the adapter into its model"
    return "matches no linear layer of the model"
