"""How a program names a LoRA adapter, as in vLLM."""

import os
from dataclasses import dataclass

from headrace.errors import InvalidRequestError


@dataclass(frozen=True)
class LoRARequest:
    """Only `lora_path` counts: an adapter is known by its contents, so one whose files have changed is read again."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False


def source_of(request: object) -> str | None:
    """A folder, a GGUF file or a hub name."""
    if request is None:
        return None
    path = getattr(request, "lora_path", None)
    if not isinstance(path, str | os.PathLike) or not path:
        raise InvalidRequestError("lora_request must be a LoRARequest with a lora_path", "lora_request")
    return os.fsdecode(path)
