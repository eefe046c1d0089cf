"""How a family's tensors and settings are spelled in GGUF."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.checkpoints.gguf.metadata import Metadata

# The names that most families share: transformers' and GGUF's. Those of a layer are given without its number.
_USUAL_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
}
_IN_LAYER = re.compile(r".*?\.(\d+)(?:\.(.*))?")


@dataclass(frozen=True)
class GgufDialect:
    """What differs from the usual names, which are in this file, and from the usual keys, in config.py."""

    architectures: Mapping[str, str]  # the `model_type` for each `general.architecture`
    names: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)  # of several, the first that a file has
    keys: Mapping[str, str] = field(default_factory=dict)  # the key for each setting that is simply copied
    settings: Callable[[Metadata], dict[str, Any]] = lambda metadata: {}  # those that are worked out
    has_windows: bool = False
    pairs_neighbours: bool = False  # the converter puts the channels that RoPE turns together side by side
    unsure_adapters: Collection[str] = ()  # architectures whose adapters may have their rows in either order

    def spellings(self, name: str) -> list[str]:
        """What a tensor or a layer may be called in a file."""
        in_layer = _IN_LAYER.fullmatch(name)
        if not in_layer:
            return self._translated(name)
        number, rest = in_layer.groups()
        if rest is None:
            return [f"blk.{number}"]
        return [f"blk.{number}.{spelling}" for spelling in self._translated(rest)]

    def names_tensor(self, stored_name: str) -> bool:
        """Whether the family asks for this tensor of a layer itself."""
        rest = stored_name.split(".", 2)[-1]
        return any(rest in _several(spellings) for spellings in self.names.values())

    def _translated(self, name: str) -> list[str]:
        whole = self.names.get(name) or _USUAL_NAMES.get(name)
        if whole:
            return list(_several(whole))
        layer, _, ending = name.rpartition(".")
        if layer and ending in ("weight", "bias"):
            return [f"{spelling}.{ending}" for spelling in self._translated(layer)]
        return [name]


def mlp_names(module: str, ending: str) -> dict[str, str]:
    """The names of an MLP's matrices: `ending` is `exps` for stacked experts, and `shexp` for a shared expert."""
    return {f"{module}.{role}_proj": f"ffn_{role}_{ending}" for role in ("gate", "up", "gate_up", "down")}


def _several(spellings: str | tuple[str, ...]) -> tuple[str, ...]:
    return (spellings,) if isinstance(spellings, str) else spellings
