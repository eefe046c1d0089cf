"""A GGUF file's metadata, as the config.json that transformers would have for the same model."""

from typing import Annotated, Any

import msgspec

from headrace.checkpoints.files import refuse_settings, validate
from headrace.checkpoints.tensor import Tensors
from headrace.errors import CheckpointError

_CONFIG_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rotary_dim": "rope.dimension_count",
}
_ROPE_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "attn_factor": "rope.scaling.attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# Each of these means "none" if it is 0 or missing.
_GRANITE_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "logits_scaling": "logit_scale",
    "residual_multiplier": "residual_scale",
}
# Keys that ask for what we do not compute, each with the values at which it asks for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "pooling_type": (0,),  # an embedding model or a reranker
    "residual_scale": (0, 1),
    "rope.dimension_count_swa": (),
    "rope.freq_base_swa": (),
    "rope.scaling.alpha": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "use_parallel_residual": (False,),
}

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Windows(msgspec.Struct):
    layers: Annotated[int, msgspec.Meta(le=1 << 16)] = msgspec.field(default=0, name="block_count")
    size: _Count = msgspec.field(default=0, name="attention.sliding_window")
    # For each layer whether it slides; or n, if every nth layer does not.
    pattern: list[bool | int] | _Count = msgspec.field(default=0, name="attention.sliding_window_pattern")

    def sliding_layers(self) -> list[bool]:
        if isinstance(self.pattern, list):
            return [bool(slides) for slides in self.pattern]
        if self.pattern == 0:
            return [True] * self.layers
        return [(layer + 1) % self.pattern != 0 for layer in range(self.layers)]


def read_config(metadata: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    architecture = metadata.get("general.architecture")
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if own.get("expert_count"):
        raise CheckpointError(f"{tensors.path} is a mixture of experts, which is not supported")
    if architecture == "granitehybrid":
        raise CheckpointError(f"{tensors.path}: Granite with Mamba layers is not supported")

    config = {ours: own[theirs] for ours, theirs in _CONFIG_KEYS.items() if theirs in own}
    config["model_type"] = architecture
    config["tie_word_embeddings"] = "output.weight" not in tensors
    if "token_embd.weight" in tensors:
        config["vocab_size"] = next(iter(tensors["token_embd.weight"].shape), 0)
    config["rope_scaling"] = _rope_scaling(own)
    config["num_key_value_heads"] = _same_in_every_layer(config.get("num_key_value_heads"))
    if architecture == "granite":
        config["attention_multiplier"] = None
        config |= {ours: own[theirs] for ours, theirs in _GRANITE_KEYS.items() if own.get(theirs)}

    windows = validate(own, _Windows, tensors.path)
    if windows.size:
        config["use_sliding_window"] = True
        config["sliding_window"] = windows.size
        config["layer_types"] = [
            "sliding_attention" if slides else "full_attention" for slides in windows.sliding_layers()
        ]
    return config


def refuse_unsupported_keys(metadata: dict[str, Any], tensors: Tensors) -> None:
    architecture = metadata.get("general.architecture")
    neutral = _NEUTRAL_VALUES
    if architecture == "granite":
        neutral = {key: values for key, values in neutral.items() if key not in _GRANITE_KEYS.values()}
        neutral["rope.scaling.finetuned"] = (True,)  # here false turns RoPE off
    refuse_settings(metadata, {f"{architecture}.{key}": values for key, values in neutral.items()}, tensors.path)


def _same_in_every_layer(setting: object) -> object:
    """Some files list a setting for each layer. A list whose entries differ stays a list, and is refused later."""
    if isinstance(setting, tuple) and len(set(setting)) == 1:
        return setting[0]
    return setting


def _rope_scaling(own: dict[str, Any]) -> dict[str, Any]:
    scaling = {ours: own.get(theirs) for ours, theirs in _ROPE_KEYS.items()}
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind == "none" or (kind == "linear" and not factor):
        return {"attn_factor": scaling["attn_factor"]}
    return scaling | {"rope_type": kind, "factor": factor}
