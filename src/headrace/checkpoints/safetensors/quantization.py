"""Which tool quantised a folder's weights, and with what settings."""

from pathlib import Path
from typing import Any

from headrace.checkpoints.files import read_optional_json, validate
from headrace.checkpoints.layout import QUANTIZATION_FILES
from headrace.checkpoints.safetensors.awq import Awq
from headrace.checkpoints.safetensors.compressed_tensors import CompressedTensors
from headrace.checkpoints.safetensors.float_methods import Fp8, ModelOpt, Mxfp4
from headrace.checkpoints.safetensors.gptq import Gptq
from headrace.errors import CheckpointError

Method = Gptq | Awq | CompressedTensors | Fp8 | Mxfp4 | ModelOpt
_METHODS: dict[str, type[Method]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
}


def read_method(config: dict[str, Any], config_path: Path) -> Method | None:
    source = config_path
    settings = _own_settings(config) or _own_settings(config.get("text_config"))
    for name in QUANTIZATION_FILES:
        if not settings:
            source = config_path.with_name(name)
            settings = read_optional_json(source)
    if not settings:
        return None
    settings = validate(settings, dict[str, Any], source)
    method = _method_name(settings, config)
    if method == "modelopt":
        settings = settings.get("quantization", settings)
    if method not in _METHODS:
        raise CheckpointError(f"{source}: quantisation {method!r} is not supported (only {', '.join(_METHODS)})")
    return validate(settings, _METHODS[method], source)


def _own_settings(config: object) -> Any:
    if not isinstance(config, dict):
        return None
    return config.get("quantization_config") or config.get("compression_config")


def _method_name(settings: dict[str, Any], config: dict[str, Any]) -> str:
    if "quant_algo" in settings or "quantization" in settings:
        return "modelopt"
    if "quant_method" in settings:
        return str(settings["quant_method"]).lower()
    if "quantization" in config:
        return "mlx"
    return "awq" if "w_bit" in settings else "gptq"
