"""A tiny random model of each family, in which every part of the family shows in the logits.

Windows are shorter than `TOKENS`, decays are near 1, and no norm, scale, sink or bias has its neutral value.
GGUF can express all these settings.
"""

import copy

import numpy as np
import torch
from safetensors.torch import load_file

from tests.support.models.checkpoint_tools import edit_json, edit_tensors
from tests.support.models.tiny_models import VOCAB_SIZE, tiny_model, tiny_tokenizer

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 70).tolist()
WINDOW = 20


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0} | settings}


def layers(*types):
    return {"layer_types": list(types), "num_hidden_layers": len(types)}


_FULL = "full_attention"
_SLIDING = "sliding_attention"
_DELTA = "linear_attention"
_TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.263,
    "logits_scaling": 5.0,
    "rms_norm_eps": 0.1,  # large enough to show
    "tie_word_embeddings": True,
}
_GRANITE_4 = _GRANITE | layers("attention", "attention") | {"position_embedding_type": "rope"}
_GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 32}
_GEMMA_3_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    _FULL: {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
_GEMMA_4 = layers(_SLIDING, _FULL) | {
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_GEMMA_4_SMALL = layers(_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL) | {
    "intermediate_size": 64,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
_QWEN_3_5 = layers(_DELTA, _FULL, _DELTA) | {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    **rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
_LFM_2 = layers("conv", _FULL, "conv")
_MINISTRAL_ROPE = rope(
    "yarn", factor=128.0, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3
)
_PHI_ROPE = rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=np.linspace(1, 2, 12).tolist(),
    long_factor=np.linspace(1, 9, 12).tolist(),
)
_GLM_MIXTURE = _TOP_2 | {"n_routed_experts": 6, "routed_scaling_factor": 1.5, "use_qk_norm": True}

# By name: the `model_type`, and the settings.
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 64}),
    "ministral3": ("ministral3", _MINISTRAL_ROPE),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", _TOP_2 | {"num_experts": 6, "norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", _QWEN_3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_3_5 | _TOP_2 | {"num_experts": 6, "shared_expert_intermediate_size": 96}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 6, "intermediate_size": 64}),
    "granite4": (
        "granitemoehybrid",
        _GRANITE_4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 256},
    ),
    "granite4_moe": ("granitemoehybrid", _GRANITE_4 | {"intermediate_size": 64, "shared_intermediate_size": 96}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"num_hidden_layers": 6, "intermediate_size": 64, "rope_parameters": _GEMMA_3_ROPES},
    ),
    "gemma4": ("gemma4_text", _GEMMA_4),
    "gemma4_e2b": ("gemma4_text", _GEMMA_4 | _GEMMA_4_SMALL),
    "gemma4_moe": ("gemma4_text", _GEMMA_4 | _GEMMA_4_EXPERTS),
    "lfm2": ("lfm2", _LFM_2 | {"block_multiple_of": 64}),
    "lfm2_moe": ("lfm2_moe", _LFM_2 | _TOP_2 | {"num_experts": 6, "num_dense_layers": 1}),
    "gpt2": ("gpt2", {"max_position_embeddings": 256, "n_ctx": 256}),
    "gpt_oss": ("gpt_oss", {"sliding_window": WINDOW, "num_local_experts": 6, "intermediate_size": 64}),
    "phi3": ("phi3", _PHI_ROPE | {"original_max_position_embeddings": 256}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "intermediate_size": 64}),
    "glm": ("glm", {"rms_norm_eps": 1e-5}),  # what llama.cpp's converter writes, whatever the setting is
    "glm4": ("glm4", {}),
    "glm4_moe": ("glm4_moe", _GLM_MIXTURE | {"attention_bias": True, "num_nextn_predict_layers": 0}),
}


def family_model(name, seed=0, **config):
    """The transformers model. `config` overrides the family's settings."""
    model_type, settings = FAMILIES[name]
    model = tiny_model(model_type, seed=seed, **copy.deepcopy({"pad_token_id": 0} | settings | config))
    return tempered(model, name)


def tempered(model, name):
    """Scales the random weights that would otherwise hide a part of the family `name`."""
    for parameter_name, parameter in model.named_parameters():
        if name.startswith("gemma4") and parameter_name.endswith("q_norm.weight"):
            parameter /= len(parameter) ** 0.5  # its scores are not scaled
        elif name == "gpt_oss" and parameter_name.endswith("experts.gate_up_proj"):
            parameter *= 4  # so that the clamps bind
        elif name == "gpt_oss" and parameter_name.endswith("experts.down_proj"):
            parameter /= 16
    return model


def write_family(folder, name, dtype="float32", seed=0, **config):
    """Writes a model and its tokenizer to `folder`. Returns the model, in float32 with the weights as written."""
    model = family_model(name, seed, **config)
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.to(getattr(torch, dtype)))
    copy.deepcopy(model).to(getattr(torch, dtype)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def ready_to_convert(folder, name):
    """Edits a written model into what llama.cpp's converter expects."""
    if name.startswith("granite4"):  # the converter does not know transformers' new name
        edit_json(folder / "config.json", layer_types=["attention"] * 2)
    if name.startswith("qwen3_5"):
        _add_draft_layer(folder)


def _add_draft_layer(folder):
    """As the published Qwen3.5 has one, which the converter expects."""
    tensors = load_file(folder / "model.safetensors")
    draft = {f"mtp.layers.0.{key.split('layers.1.')[1]}": tensors[key] for key in tensors if "layers.1." in key}
    norms = {f"mtp.{name}.weight": torch.ones(128) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    edit_tensors(folder, draft | norms | {"mtp.fc.weight": torch.ones(128, 256)})
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
