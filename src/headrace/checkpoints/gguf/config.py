"""A GGUF file's metadata, as the config.json that transformers would have for the same model."""

from typing import Annotated, Any

import msgspec

from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.checkpoints.gguf.metadata import Metadata

_USUAL_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rotary_dim": "rope.dimension_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
# Of two keys, the second is Ollama's.
_SCALING_KEYS = {
    "original_max_position_embeddings": ("original_context_length",),
    "attention_factor": ("yarn_attn_factor",),
    "beta_fast": ("yarn_beta_fast", "beta_fast"),
    "beta_slow": ("yarn_beta_slow", "beta_slow"),
}
# Keys that change the answer, each with the values at which it does not. A family that reads one lifts its refusal.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),  # none or softmax
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "pooling_type": (0,),  # an embedding model or a reranker
    "residual_scale": (0, 1),
    "rope.dimension_count_swa": (),
    "rope.freq_base_swa": (),
    "rope.scaling.alpha": (0, 1),
    "rope.scaling.extrapolation_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.scaling_beta": (0,),
    "use_parallel_residual": (False,),
}

_Count = Annotated[int, msgspec.Meta(ge=0)]


def read_config(metadata: Metadata, dialect: GgufDialect) -> dict[str, Any]:
    config: dict[str, Any] = {
        "model_type": dialect.architectures[metadata.architecture],
        "num_hidden_layers": metadata.layers,
        "vocab_size": metadata.rows("token_embd.weight"),
        "head_dim": metadata.get("attention.key_length"),
        "num_key_value_heads": _same_in_every_layer(metadata.get("attention.head_count_kv")),
        "attention_bias": False,  # the tensors say so
        "rope_scaling": rope_scaling(metadata),
        "sliding_window": None,
    }
    copied = {setting: metadata.get(key) for setting, key in {**_USUAL_KEYS, **dialect.keys}.items()}
    copied["intermediate_size"] = _same_in_every_layer(metadata.get("feed_forward_length"))
    copied["moe_intermediate_size"] = metadata.get("expert_feed_forward_length") or _expert_size(metadata)
    config |= {setting: value for setting, value in copied.items() if value}  # llama.cpp takes 0 to mean "not given"
    if dialect.has_windows:
        config |= _windows(metadata)
    return config | dialect.settings(metadata)


def rope_scaling(metadata: Metadata, default_kind: str = "linear") -> dict[str, Any]:
    scaling = {"attn_factor": metadata.get("rope.scaling.attn_factor")}
    kind = metadata.get("rope.scaling.type") or default_kind
    factor = metadata.get("rope.scaling.factor") or metadata.get("rope.scale_linear")
    if kind == "none" or (kind == "linear" and not factor):
        return scaling
    for setting, keys in _SCALING_KEYS.items():
        values = [metadata.get(f"rope.scaling.{key}") for key in keys]
        scaling[setting] = next(filter(None, values), None)
    return scaling | {"rope_type": kind, "factor": factor}


def _expert_size(metadata: Metadata) -> int | None:
    """Ollama's files of some families have no key for it."""
    last = f"blk.{metadata.layers - 1}"
    fused_size = metadata.rows(f"{last}.ffn_gate_up_exps.weight")
    return fused_size // 2 if fused_size else metadata.rows(f"{last}.ffn_up_exps.weight")


def _windows(metadata: Metadata) -> dict[str, Any]:
    """Without a pattern, the family's settings say which layers slide."""
    size = metadata.get("attention.sliding_window", _Count)
    if not size:
        return {}
    windows = {"use_sliding_window": True, "sliding_window": size, "max_window_layers": 0}
    # For each layer whether it slides; or n, if every nth layer does not.
    pattern = metadata.get("attention.sliding_window_pattern", list[bool | int] | _Count)
    if pattern is None:
        return windows
    if isinstance(pattern, int):
        pattern = [pattern == 0 or (layer + 1) % pattern != 0 for layer in range(metadata.layers)]
    return windows | {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern]}


def _same_in_every_layer(setting: object) -> object:
    """Some files list a setting for each layer. A list whose entries differ stays a list, for its family to read."""
    if isinstance(setting, tuple) and len(set(setting)) == 1:
        return setting[0]
    return setting
