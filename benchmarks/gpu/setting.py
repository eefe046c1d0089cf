"""Where the stages run, and on which shapes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Row = dict[str, Any]  # figures by name

GPTQ_INT4 = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}}
QWEN2_7B = {
    "model_type": "qwen2",
    "dtype": "float16",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
}
QWEN2_72B = QWEN2_7B | {
    "hidden_size": 8192,
    "intermediate_size": 29696,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
TINY = QWEN2_7B | {
    "vocab_size": 1536,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@dataclass(frozen=True)
class Setting:
    rehearsal: bool
    scratch: Path

    def choose(self, real: T, rehearsed: T) -> T:
        return rehearsed if self.rehearsal else real

    @property
    def device(self) -> str:
        return self.choose("cuda", "cpu")

    @property
    def dtypes(self) -> list[str]:
        return self.choose(["float16", "bfloat16"], ["float16"])  # Triton's interpreter has no bfloat16 arithmetic

    @property
    def qwen2_7b(self) -> dict[str, Any]:
        return self.choose(QWEN2_7B, TINY)

    @property
    def qwen2_72b_int4(self) -> dict[str, Any]:
        return self.choose(QWEN2_72B, TINY) | GPTQ_INT4
