"""The pooler that sentence-transformers' modules describe."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import structs

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.files import read_json, read_optional_json, refuse_settings, validate
from headrace.checkpoints.layout import WEIGHTS
from headrace.checkpoints.safetensors.header import read_header
from headrace.checkpoints.sentence_modules import MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS, Module
from headrace.checkpoints.tensor import Tensors
from headrace.errors import CheckpointError
from headrace.models.blocks import Dense, Model, Pooler
from headrace.models.number_types import Count, Size
from headrace.models.poolers.heads import squash_of, token_verdict
from headrace.pooling import Method, Pooling

# Each mode's name, its older switch, and ours. The results of the switches are joined in this order.
_MODES: dict[str, tuple[str, Method]] = {
    "cls": ("pooling_mode_cls_token", "cls"),
    "max": ("pooling_mode_max_tokens", "max"),
    "mean": ("pooling_mode_mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "weighted_mean"),
    "lasttoken": ("pooling_mode_lasttoken", "last"),
}
_ACTIVATIONS: dict[str, Literal["tanh", "relu"] | None] = {"Identity": None, "Tanh": "tanh", "ReLU": "relu"}


class _Pooling(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Dense(msgspec.Struct):
    out_features: Size
    bias: bool = True
    activation_function: str | None = "Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class _LogitScore(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


class _Transformer(msgspec.Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] | None = None


class _Whole(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


def sentence_pooler(checkpoint: Checkpoint, model: Model, modules: list[Module]) -> Pooler:
    """`model.pooler` is the head that the model has of its own, if any."""
    folder = checkpoint.config_path.parent
    pooler = model.pooler
    for module in modules:
        if module.kind != "Dropout":
            pooler = _followed_by(pooler, module, checkpoint, model)
    if pooler is None:
        raise CheckpointError(f"{folder / MODULES} has no Pooling module")
    return replace(pooler, pooling=_with_settings(pooler.pooling, checkpoint, model.context_length))


def _followed_by(pooler: Pooler | None, module: Module, checkpoint: Checkpoint, model: Model) -> Pooler:
    is_open = pooler is not None and not pooler.pooling.normalizes and not pooler.pooling.labels
    if module.kind == "Pooling" and pooler is None:
        return Pooler(_pooling(module.config_path))
    if module.kind == "LogitScore" and pooler is None:
        tokens = validate(read_json(module.config_path), _LogitScore, module.config_path)
        layer = token_verdict(checkpoint, model, tokens.true_token_id, tokens.false_token_id)
        return Pooler(Pooling(methods=("last",), labels=("LABEL_0",), squash="sigmoid"), (layer,))
    if module.kind == "Dense" and pooler and is_open:
        return _with_dense(pooler, module, model.hidden_size)
    if module.kind == "Normalize" and pooler and is_open:
        return replace(pooler, pooling=structs.replace(pooler.pooling, normalizes=True))
    path = checkpoint.config_path.parent / MODULES
    raise CheckpointError(f"{path}: the module {module.kind[:100]!r} is not supported, or not in that place")


def _pooling(path: Path) -> Pooling:
    config = read_json(path)
    settings = validate(config, _Pooling, path)
    modes = settings.pooling_mode or [mode for mode, (switch, _) in _MODES.items() if config.get(switch)] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := set(modes) - _MODES.keys():
        raise CheckpointError(f"{path}: the pooling mode {min(unknown)[:100]!r} is not supported")
    if len(set(modes)) < len(modes):
        raise CheckpointError(f"{path} names a pooling mode twice")
    return Pooling(methods=tuple(_MODES[mode][1] for mode in modes), pools_prompt=settings.include_prompt)


def _with_dense(pooler: Pooler, module: Module, hidden_size: int) -> Pooler:
    path = module.config_path
    settings = validate(read_json(path), _Dense, path)
    activation = (settings.activation_function or "Identity").rpartition(".")[2]
    refuse_settings({"activation_function": activation}, {"activation_function": tuple(_ACTIVATIONS)}, path)
    refuse_settings({"use_residual": settings.use_residual}, {"use_residual": (False,)}, path)
    if not (module.folder / WEIGHTS).exists():
        raise CheckpointError(f"{module.folder / WEIGHTS} is missing; pickled weights can run code and are not loaded")

    pooling = pooler.pooling
    inputs = len(pooler.layers[-1].weight) if pooler.layers else hidden_size * len(pooling.methods)
    outputs = settings.out_features
    tensors = Tensors(module.folder, read_header(module.folder / WEIGHTS))
    weight = tensors["linear.weight"].expect((outputs, inputs)).read_float32()
    bias = tensors["linear.bias"].expect((outputs,)).read_float32() if settings.bias else None
    if settings.module_output_name == "scores":
        labels = tuple(f"LABEL_{number}" for number in range(outputs))
        pooling = structs.replace(pooling, labels=labels, squash="sigmoid" if outputs == 1 else "softmax")
    return Pooler(pooling, (*pooler.layers, Dense(weight, bias, _ACTIVATIONS[activation])))


def _with_settings(pooling: Pooling, checkpoint: Checkpoint, context_length: int) -> Pooling:
    folder = checkpoint.config_path.parent
    path = folder / TRANSFORMER_SETTINGS
    transformer = validate(read_optional_json(path), _Transformer, path)
    whole = validate(read_optional_json(folder / MODEL_SETTINGS), _Whole, folder / MODEL_SETTINGS)
    if "message" in transformer.modality_config and not pooling.labels:
        raise CheckpointError(f"{path}: an embedder that takes every text through its chat template is not supported")
    if whole.default_prompt_name and whole.default_prompt_name not in whole.prompts:
        raise CheckpointError(f"{folder / MODEL_SETTINGS}: `default_prompt_name` is not among its `prompts`")
    if whole.activation_fn and len(pooling.labels) == 1:
        pooling = structs.replace(pooling, squash=squash_of(whole.activation_fn, checkpoint))
    length = transformer.max_seq_length or read_optional_json(folder / "tokenizer_config.json").get("model_max_length")
    return structs.replace(
        pooling,
        max_length=length if isinstance(length, int) and 0 < length < context_length else None,
        prompts={name: text for name, text in whole.prompts.items() if text is not None},
        default_prompt=whole.default_prompt_name,
        lowers_case=transformer.do_lower_case,
        template_variables=(transformer.processing_kwargs or {}).get("chat_template", {}),
    )
