"""Runs one rank's share of a model's blocks."""

import torch
from torch import Tensor, distributed
from torch.nn import functional

from headrace.backends.memory import Groups, Pools
from headrace.backends.torch.adapters import Adapters
from headrace.backends.torch.batch import Batch, Layout
from headrace.backends.torch.caches import Caches
from headrace.backends.torch.kernels import kernels_for
from headrace.backends.torch.layers.branches import BlockLayer
from headrace.backends.torch.layers.embedding import EmbeddingLayer, LayerInputsLayer
from headrace.backends.torch.layers.placing import Placer, Step
from headrace.backends.torch.sharding import Rank, shard
from headrace.backends.torch.step_checks import Bounds
from headrace.backends.torch.tiles import ceil_div
from headrace.backends.torch.weights import Weights
from headrace.models.adapters.adapter import adaptable_linears
from headrace.models.blocks import Model


class Transformer:
    """Its matrices are allocated, and empty until `weights.load`. Every rank must make the same calls."""

    def __init__(
        self,
        whole: Model,
        rank: Rank,
        dtype: torch.dtype,
        device: torch.device,
        max_length: int | None = None,
        max_draft: int = 0,
        adapter_places: int = 0,
        max_lora_rank: int = 0,
    ) -> None:
        self._model = model = shard(whole, rank)
        self._rank = rank
        self._max_draft = max_draft
        self.weights = Weights(dtype, device)
        self.kernels = kernels_for(device)
        self.groups = Groups.of(model, max_length or model.context_length)
        self.vocabulary = whole.vocabulary_size
        self.hidden_size = model.hidden_size
        self.hidden_type = dtype if model.head else torch.float32

        self.adapters = None
        if adapter_places:
            self.adapters = Adapters(adapter_places, max_lora_rank, adaptable_linears(model), device)
        placer = Placer(self.weights, self.kernels, rank, self.groups, self.adapters)
        self._head = placer.product(model.head) if model.head else None
        is_tied = model.head is not None and model.head.weight is model.embedding.tokens
        tokens = self._head.weights[0] if self._head and is_tied else None
        self._embedding = EmbeddingLayer(model.embedding, tokens, self.vocabulary, placer)
        self._layer_inputs = model.layer_inputs and LayerInputsLayer(model.layer_inputs, self.vocabulary, placer)
        self._blocks = [BlockLayer(block, placer) for block in model.blocks]
        self._final_norm = placer.norm(model.final_norm)

        sights = dict.fromkeys(placer.sight(attention) for attention in model.attentions)
        self.layout = Layout(tuple(sights), model.embedding.segments is not None, bool(model.recurrents))
        self.sizes = Caches(self.groups, Pools(1, 1, 1), max_draft, dtype, torch.device("meta")).bytes  # of one each

    def new_caches(self, counts: Pools) -> Caches:
        return Caches(self.groups, counts, self._max_draft, self.weights.dtype, self.weights.device)

    def bounds(self, counts: Pools) -> Bounds:
        embedding = self._model.embedding
        return Bounds(
            vocabulary=self.vocabulary,
            positions=None if embedding.positions is None else embedding.positions.shape[0],
            counts=counts,
            window=self.groups.window,
            max_draft=self._max_draft,
            is_causal=self._model.is_causal,
            generates=self._head is not None,
        )

    def run(self, batch: Batch, caches: Caches) -> Tensor:
        """Write what the layers remember of the batch to `caches`, and return its last hidden states, normalised."""
        add_norm = self.kernels.add_norm
        step = Step(batch, caches)
        if self.adapters:
            self.adapters.begin_step(batch.adapters)
        # The stream is float32, as some models' values outgrow float16. A result joins it as the next block reads it.
        residual, delta = self._embedding.run(batch)
        joint = self._embedding.joint
        if self._layer_inputs:
            embedded = add_norm(residual.clone(), delta, joint, None, self.weights.dtype)
            step.layer_inputs = self._layer_inputs.run(embedded, batch)
        for block in self._blocks:
            x = add_norm(residual, delta, joint, block.pre_norm, block.body.input_type)
            delta = block.whole_result(x, step)
            joint = block.joint
        return add_norm(residual, delta, joint, self._final_norm, self.hidden_type)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, the whole vocabulary]."""
        assert self._head
        logits = self._gather(self._head(hidden))
        cap = self._model.logit_cap
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits

    def _gather(self, own: Tensor) -> Tensor:
        ranks = self._rank.ranks
        if ranks == 1:
            return own
        own = functional.pad(own, (0, ceil_div(self.vocabulary, ranks) - own.shape[1]))
        shares = [torch.empty_like(own) for _ in range(ranks)]
        distributed.all_gather(shares, own)
        return torch.cat(shares, dim=1)[:, : self.vocabulary]
