"""What a model from Ollama's store takes from its Modelfile. Any other model has an empty one."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.checkpoints.ollama import StoredModelfile, read_modelfile
from headrace.config import EngineConfig
from headrace.errors import CheckpointError, InvalidRequestError
from headrace.sampling import SamplingParams
from headrace.settings.ollama_options import sampling_fields
from headrace.text.chat_format import ChatFormat
from headrace.text.samples import MARK

# The options that generation_config.json calls by another name.
_GENERATION_CONFIG_KEYS = {
    "num_predict": "max_new_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop": "stop_strings",
}

# The actions of a Go template that write nothing, and those that write a message's role or the prompt.
_CONTROL_ACTION = re.compile(r"\{\{-?\s*(?:(?:if|else|range|with|end)\b.*?|/\*.*?\*/\s*-?)\}\}", re.DOTALL)
_ROLE_ACTION = re.compile(r"\{\{-?\s*[$\w.]*\.Role\s*-?\}\}")
_TEXT_ACTION = re.compile(r"\{\{-?\s*\.(?:Prompt|Response)\s*-?\}\}")
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|[^\s<\[]+")  # as in `<|im_end|>`, `[INST]` and `USER:`


class Modelfile:
    def __init__(self, config: EngineConfig, path: Path) -> None:
        """`path` is where `config.model` was found."""
        found = read_modelfile(config.model, path)
        stored = found or StoredModelfile()
        self.is_stored = found is not None
        self._name = config.model
        self._template = stored.template
        self.system = stored.system
        self.messages = stored.messages
        self.options = _not_overridden(stored.options, config.override_generation_config or {})
        try:
            self.sampling_defaults = sampling_fields(self.options)
            SamplingParams(**self.sampling_defaults)
        except InvalidRequestError as error:
            raise CheckpointError(f"a PARAMETER in the Modelfile of {self._name} cannot be honoured: {error}") from None

    @property
    def wraps_prompts(self) -> bool:
        """Whether its TEMPLATE writes anything around a prompt."""
        return bool(_TEXT_ACTION.sub("", _CONTROL_ACTION.sub("", self._template)).strip())

    def opened(self, messages: list[Any], examples: bool = True) -> list[Any]:
        """A chat after SYSTEM, unless it opens with a system message of its own, and with `examples` after MESSAGE."""
        if not messages or not (self.system or self.messages):
            return messages
        stored = self.messages if examples else []
        match messages:
            case [{"role": "system" | "developer"} as own, *rest]:
                return [own, *stored, *rest]
        if self.system:
            return [{"role": "system", "content": self.system}, *stored, *messages]
        return [*stored, *messages]

    def check_template(self, chat: ChatFormat, special_tokens: Mapping[str, str]) -> None:
        """A Go template cannot run here. The file's own stands in for it only if both mark turns alike."""
        if not self._template:
            return
        written = _CONTROL_ACTION.sub("", self._template)
        for_each_role = "\n".join(_ROLE_ACTION.sub(role, written) for role in ("user", "assistant"))
        missing = [marker for marker in _turn_markers(chat, special_tokens) if marker not in for_each_role]
        if missing:
            raise CheckpointError(
                f"the TEMPLATE in the Modelfile of {self._name} lacks the turn markers of the file's own template "
                f"({' '.join(missing)}), and Go templates cannot run here: give it in Jinja with --chat-template"
            )


def _not_overridden(options: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """The operator's word counts for more than the Modelfile's."""
    return {name: value for name, value in options.items() if _GENERATION_CONFIG_KEYS.get(name, name) not in override}


def _turn_markers(chat: ChatFormat, special_tokens: Mapping[str, str]) -> list[str]:
    """What the template writes between a question and its answer, and between that and the next question."""
    try:
        text = chat.render([{"role": role, "content": MARK} for role in ("user", "assistant", "user")])
        _, after_question, after_answer, _ = text.split(MARK)
    except ValueError:  # it fails, or does not write each message once, and so cannot be compared
        return []
    for name in ("bos_token", "eos_token"):  # older Go templates leave these to the runner
        after_answer = after_answer.replace(special_tokens.get(name, " "), " ")
    markers = _MARKER.findall(f"{after_question} {after_answer}")
    return [marker for marker in dict.fromkeys(markers) if marker not in (chat.think_tags or ())]
