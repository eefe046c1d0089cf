"""The parts that most decoders share, under the names that Llama gave them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.models.blocks import (
    Attention,
    Block,
    Branch,
    Embedding,
    Experts,
    KeyValues,
    Linear,
    Mlp,
    Model,
    Parallel,
    RmsNorm,
    Rope,
    Router,
    Vector,
)
from headrace.models.number_types import MAX_SIZE
from headrace.models.reading.rope import Positions, read_positions
from headrace.models.reading.settings import DecoderSettings, read_settings
from headrace.models.reading.weights import Weights, select_outputs, split

S = TypeVar("S", bound=DecoderSettings)

_MAX_EXPERTS = 1 << 17  # in all layers together: four times the largest published model's


class MlpNames(NamedTuple):
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    gate_and_up: str = "gate_up_proj"  # where one matrix holds both, the gate first


USUAL_MLP = MlpNames()
NUMBERED_MLP = MlpNames(gate="w1", up="w3", down="w2")


class _Module(Weights, Generic[S]):
    def __init__(self, checkpoint: Checkpoint, module: str, settings: S) -> None:
        super().__init__(checkpoint, module)
        self.settings = settings

    def norm(self, name: str, size: int | None = None) -> RmsNorm:
        weight = self.vector(f"{name}.weight", size or self.settings.hidden_size)
        if self.settings.NORM_OFFSET and not self.checkpoint.is_gguf:
            weight = weight + np.float32(self.settings.NORM_OFFSET)
        return RmsNorm(weight, self.settings.rms_norm_eps)


class Layer(_Module[S]):
    def __init__(self, checkpoint: Checkpoint, settings: S, index: int) -> None:
        super().__init__(checkpoint, f"model.layers.{index}", settings)
        self.index = index
        self.type = settings.layer_type(index)

    def attention(
        self,
        rope: Rope | None,
        head_norms: tuple[str, str] | None = None,
        output: str = "o_proj",
        pairs_neighbours: bool = False,
    ) -> Attention:
        """`head_norms` names the norms of queries and keys. `pairs_neighbours`: RoPE turns channels 2i and 2i + 1."""
        settings = self.settings
        size = settings.head_size
        heads = settings.num_attention_heads
        self.check_heads(size, settings.key_heads)
        query, key, value = self.projections(heads * size, settings.key_heads * size)
        if rope and (pairs_neighbours or self.checkpoint.pairs_neighbours):
            query = _pair_halves(query, size, rope)
            key = _pair_halves(key, size, rope)
        query_norm = self.norm(f"self_attn.{head_norms[0]}", size) if head_norms else None
        key_norm = self.norm(f"self_attn.{head_norms[1]}", size) if head_norms else None
        return Attention(
            query=query,
            key_values=KeyValues(key, value, settings.key_heads, size, key_norm, window=settings.window(self.index)),
            output=self.linear(f"self_attn.{output}", settings.hidden_size, heads * size, settings.needs_bias("o")),
            heads=heads,
            score_scale=size**-0.5,
            rope=rope,
            query_norm=query_norm,
        )

    def check_heads(self, size: int, key_heads: int) -> None:
        heads = self.settings.num_attention_heads
        if heads % key_heads or size not in range(2, 4097, 2) or heads * size > MAX_SIZE:
            raise self.error(f"attention cannot have {heads} heads of size {size} with {key_heads} key heads")

    def projections(self, queries: int, keys: int) -> list[Linear]:
        return [self.projection(name, queries, keys) for name in "qkv"]

    def projection(self, name: str, queries: int, keys: int) -> Linear:
        """`q`, which has `queries` outputs, or `k` or `v`, which have `keys`. One matrix may hold all three."""
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        hidden = self.settings.hidden_size
        return self.at("self_attn").part(f"{name}_proj", "qkv_proj", sizes, hidden, self.settings.needs_bias(name))

    def mlp(self, name: str = "mlp", size: int | None = None, names: MlpNames = USUAL_MLP) -> Mlp:
        module = self.at(name)
        size = size or self.settings.intermediate_size
        hidden = self.settings.hidden_size
        bias = self.settings.mlp_bias
        sizes = {names.gate: size, names.up: size}
        gate, up = (module.part(name, names.gate_and_up, sizes, hidden, bias) for name in sizes)
        return Mlp(gate, up, module.linear(names.down, hidden, size, bias), self.settings.activation)

    def also_named(self, mlp: Mlp, name: str, names: MlpNames = USUAL_MLP) -> Mlp:
        """For an MLP that another format calls otherwise, as an adapter of that format then does too."""
        assert mlp.gate
        module = self.at(name)
        size, hidden = mlp.up.weight.shape
        sizes = {names.gate: size, names.up: size}
        gate_origins, up_origins = (module.origins_of_part(part, names.gate_and_up, sizes, hidden) for part in sizes)
        gate = replace(mlp.gate, origins=mlp.gate.origins + gate_origins)
        up = replace(mlp.up, origins=mlp.up.origins + up_origins)
        down = replace(mlp.down, origins=(*mlp.down.origins, module.origin(names.down, hidden, size)))
        return replace(mlp, gate=gate, up=up, down=down)

    def router(self, name: str, experts: int, top_k: int, bias: bool = False) -> Router:
        """One that weighs by a softmax over the chosen experts."""
        if not 0 < top_k <= experts or experts * self.settings.num_hidden_layers > _MAX_EXPERTS:
            raise self.error(f"a layer cannot choose {top_k} of {experts} experts")
        return Router(self.linear(name, experts, self.settings.hidden_size, bias), top_k)

    def experts(self, name: str, router: Router, size: int, names: MlpNames = USUAL_MLP) -> Experts:
        """They may be stored one by one, or stacked."""
        count = router.logits.weight.shape[0]
        if self.has(f"{name}.0"):
            experts = [self.mlp(f"{name}.{index}", size, names) for index in range(count)]
        else:
            experts = self._stacked(self.at(name), count, size, names)
        if len({_form(expert) for expert in experts}) > 1:
            raise self.error(f"the experts of layer {self.index} are stored in different ways, which is not supported")
        return Experts(router, tuple(experts))

    def _stacked(self, module: Weights, count: int, size: int, names: MlpNames) -> list[Mlp]:
        hidden = self.settings.hidden_size
        if not module.has(names.down):
            names = USUAL_MLP
        if module.has(names.gate_and_up):
            fused = module.stack(names.gate_and_up, count, 2 * size, hidden)
            pairs = [split(Linear(matrix), (size, size)) for matrix in fused]
        else:
            gates = module.stack(names.gate, count, size, hidden)
            ups = module.stack(names.up, count, size, hidden)
            pairs = [[Linear(gate), Linear(up)] for gate, up in zip(gates, ups, strict=True)]
        downs = module.stack(names.down, count, hidden, size)
        activation = self.settings.activation
        return [Mlp(gate, up, Linear(down), activation) for (gate, up), down in zip(pairs, downs, strict=True)]


class Decoder(_Module[S]):
    def __init__(self, checkpoint: Checkpoint, kind: type[S]) -> None:
        super().__init__(checkpoint, "model", read_settings(checkpoint, kind))
        self.layers = [Layer(checkpoint, self.settings, index) for index in range(self.settings.num_hidden_layers)]
        self.layers[0].check_heads(self.settings.head_size, self.settings.key_heads)

    @cached_property
    def positions(self) -> Positions:
        settings = self.settings
        length = settings.max_position_embeddings
        return read_positions(self.checkpoint, settings.head_size, length, settings.ROPE_DEFAULTS)

    @property
    def rope(self) -> Rope:
        return self.positions.rope

    def model(
        self,
        blocks: Sequence[Block],
        final_norm: str = "norm",
        embedding_gain: float = 1.0,
        context_length: int | None = None,
    ) -> Model:
        """Puts the embedding before the blocks, and the head after them. RoPE gives the context's length by default."""
        settings = self.settings
        table, head = self.checkpoint.embedding_and_head(
            "model.embed_tokens", settings.vocab_size, settings.hidden_size, settings.tie_word_embeddings
        )
        context_length = context_length or self.positions.context_length
        chunks = settings.dual_chunk_attention_config
        if chunks:
            context_length = min(context_length, chunks.chunk_size - chunks.local_size)
        embedding = Embedding(table, embedding_gain)
        return Model(embedding, list(blocks), self.norm(final_norm), Linear(head), context_length)


def beside(experts: Experts, shared: Mlp) -> Parallel:
    """The sum of the chosen experts and one that every token takes."""
    return Parallel((Branch(None, experts), Branch(None, shared)))


def with_sigmoid(router: Router, choice_bias: Vector | None, normalizes: bool, gain: float) -> Router:
    gains = None if gain == 1 else np.full(router.logits.weight.shape[0], gain, np.float32)
    return replace(router, scoring="sigmoid", choice_bias=choice_bias, normalizes=normalizes, gains=gains)


def _pair_halves(linear: Linear, head_size: int, rope: Rope) -> Linear:
    """Moves the channels that RoPE turns together from side by side to where `Rope` expects them."""
    turned = 2 * len(rope.frequencies)
    in_head = np.concatenate([np.arange(0, turned, 2), np.arange(1, turned, 2), np.arange(turned, head_size)])
    head_starts = np.arange(0, linear.weight.shape[0], head_size)
    return select_outputs(linear, np.add.outer(head_starts, in_head).ravel())


def _form(expert: Mlp) -> tuple[object, ...]:
    return tuple((linear.weight.form, linear.bias is None) for linear in expert.linears)
