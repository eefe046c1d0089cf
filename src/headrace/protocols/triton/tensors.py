"""The tensors of Triton's vLLM back end."""

from typing import Any, NamedTuple

Tensors = dict[str, list[Any]]  # the elements of each, by name


class TensorSpec(NamedTuple):
    datatype: str
    size: int  # -1 is any
    optional: bool = True


_SWITCH = TensorSpec("BOOL", 1)

OUTPUTS = {
    "text_output": TensorSpec("BYTES", -1),
    "finish_reason": TensorSpec("BYTES", -1),
    "cumulative_logprob": TensorSpec("FP32", -1),
    "logprobs": TensorSpec("BYTES", -1),
    "num_input_tokens": TensorSpec("UINT32", 1),
    "num_output_tokens": TensorSpec("UINT32", -1),
}
EXTRA_OUTPUTS = [name for name in OUTPUTS if name != "text_output"]

INPUTS = {
    "text_input": TensorSpec("BYTES", 1, optional=False),
    "image": TensorSpec("BYTES", -1),
    "stream": _SWITCH,
    "sampling_parameters": TensorSpec("BYTES", 1),
    "exclude_input_in_output": _SWITCH,
    **{f"return_{name}": _SWITCH for name in EXTRA_OUTPUTS},
    "embedding_request": TensorSpec("BYTES", 1),
}


def as_metadata(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": name, "datatype": spec.datatype, "shape": [spec.size]} for name, spec in specs.items()]


def config_inputs() -> list[dict[str, Any]]:
    return [_in_config(name, spec) | {"optional": spec.optional} for name, spec in INPUTS.items()]


def config_outputs() -> list[dict[str, Any]]:
    return [_in_config(name, spec) for name, spec in OUTPUTS.items()]


def _in_config(name: str, spec: TensorSpec) -> dict[str, Any]:
    data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
    return {"name": name, "data_type": data_type, "dims": [spec.size]}
