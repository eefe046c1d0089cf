"""Reads a model's text files, and has the engine load its weights."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.checkpoints.text_assets import TextAssets
from headrace.config import EngineConfig
from headrace.engine.messages import Ready, Start
from headrace.errors import InvalidRequestError
from headrace.inputs.params import ParamsFitter
from headrace.inputs.pooling_inputs import InputBuilder
from headrace.inputs.prompts import PromptBuilder
from headrace.llm.pins import Pins
from headrace.process.supervisor import Supervisor
from headrace.progress import progress_bar
from headrace.settings.generation_config import GenerationConfig, read_generation_config
from headrace.settings.model_path import locate_model
from headrace.settings.model_text import load_model_text
from headrace.settings.modelfile import Modelfile
from headrace.settings.own_adapter import with_own_adapter
from headrace.settings.speculation import plan_speculation
from headrace.text.chat_format import ChatFormat
from headrace.text.encoder import Encoder
from headrace.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class LoadedModel:
    path: Path
    info: Ready
    assets: TextAssets
    vocabulary: Vocabulary
    known_ids: int  # the tokenizer's ids from here up have no row in the model
    eos_ids: list[int]
    generation: GenerationConfig
    modelfile: Modelfile
    prompts: PromptBuilder
    params: ParamsFitter
    pins: Pins
    inputs: InputBuilder

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """Fields of `SamplingParams`, for a request that lacks them, however it comes."""
        return self.generation.defaults | self.modelfile.sampling_defaults

    def check_known(self, prompt: list[int]) -> None:
        if self.known_ids == self.vocabulary.size:
            return
        token = max(prompt)
        if token >= self.known_ids:
            cause = f"the prompt holds token {token}, {self.vocabulary.text(token)!r}, which the model lacks"
            raise InvalidRequestError(f"{cause}: it has only {self.known_ids} of the tokenizer's ids", "prompt")


def load_model(config: EngineConfig, chat_template: str | None, supervisor: Supervisor) -> LoadedModel:
    """All that can be refused without the weights is checked before they are loaded."""
    path = locate_model(config)
    assets = load_model_text(path, config, chat_template)
    vocabulary = Vocabulary(assets.tokenizer)
    generation = read_generation_config(assets.generation_defaults, config)
    modelfile = Modelfile(config, path)
    encoder = Encoder(assets.tokenizer)
    chat_format = ChatFormat.of(assets, config)
    if chat_format:
        if chat_template:
            chat_format.template.check()
        else:
            modelfile.check_template(chat_format, assets.special_tokens)
    pins = Pins(config.pin_prompt or (), encoder, chat_format)
    speculation = plan_speculation(config, assets.tokenizer)
    engine_config, adapter = with_own_adapter(config, path)
    start = Start(engine_config, str(path), vocabulary.size, pins.prefixes, speculation, adapter)

    with progress_bar("Loading", shown=sys.stderr is not None and sys.stderr.isatty()) as progress:
        info = supervisor.load(start, progress)

    known_ids = min(vocabulary.size, info.vocabulary_size or vocabulary.size)
    eos_ids = sorted(token for token in assets.eos_token_ids if 0 <= token < known_ids)
    rules = generation.rules(eos_ids, known_ids)
    params = ParamsFitter(assets.tokenizer, known_ids, info.max_model_len, config.max_logprobs, generation, rules)
    prompts = PromptBuilder(encoder, chat_format, vocabulary.size, info.max_model_len, info.needs_landmarks, modelfile)
    inputs = InputBuilder(assets.tokenizer, prompts)
    return LoadedModel(
        path, info, assets, vocabulary, known_ids, eos_ids, generation, modelfile, prompts, params, pins, inputs
    )
