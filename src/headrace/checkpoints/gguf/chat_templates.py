"""A GGUF file's chat templates.

Ollama writes prompts with code of its own, so the files that it converts often have none. They get one of ours.
"""

from typing import Any

from headrace.checkpoints.own_templates import own_template

_KEY = "tokenizer.chat_template"
_STAND_INS = {
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gptoss": "harmony",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2",
    "mistral3": "mistral",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
}


def read_chat_templates(metadata: dict[str, Any]) -> dict[str, str]:
    templates = {
        key.removeprefix(_KEY).lstrip(".") or "default": template
        for key, template in metadata.items()
        if key.startswith(_KEY) and isinstance(template, str)
    }
    stand_in = _STAND_INS.get(str(metadata.get("general.architecture")))
    by_llama_cpp = "general.type" in metadata  # it keeps a template if there is one, so this is a base model
    if templates.get("default") or by_llama_cpp or stand_in is None:
        return templates
    is_small = bool(metadata.get("gemma4.attention.shared_kv_layers"))
    return templates | {"default": own_template(stand_in, is_small=is_small)}
