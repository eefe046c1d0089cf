"""What a generation_config.json does to requests. The keys and their meanings are those of transformers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from headrace.checks import INT32_MAX, check_json
from headrace.config import EngineConfig
from headrace.errors import CheckpointError, ConfigError, InvalidRequestError
from headrace.limits import LOWEST_TOP_P
from headrace.sampling import Count, SamplingParams
from headrace.token_rules import BannedSequences, ModelRules

_StopString = Annotated[str, msgspec.Meta(min_length=1)]

_UNSET_MAX_LENGTH = 20  # transformers' own default, which its older versions wrote into every file

# Keys that set a default, with the field of `SamplingParams` that each sets.
_DEFAULT_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",  # from a GGUF
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}

# Keys that would change the answer and that we cannot honour, each with its values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "mirostat": (0,),  # from a GGUF
    "num_beams": (1,),
    "sequence_bias": ([], {}),
    "token_healing": (False,),
    "watermarking_config": (),
    "xtc_probability": (0,),  # from a GGUF
}
_UNSUPPORTED_IN_SAMPLING: dict[str, tuple[Any, ...]] = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}
_UNSUPPORTED_IN_SEARCH: dict[str, tuple[Any, ...]] = {"penalty_alpha": (0,)}


class _Keys(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The keys that are honoured."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None
    skip_special_tokens: bool | None = None
    max_new_tokens: int | None = None
    max_length: Count | None = None

    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []
    no_repeat_ngram_size: Count = 0
    min_new_tokens: Count | None = None
    min_length: Count = 0
    stop_strings: _StopString | list[_StopString] = []


@dataclass(frozen=True)
class GenerationConfig:
    defaults: dict[str, Any] = field(default_factory=dict)  # fields of `SamplingParams`, for a request that lacks them
    max_tokens_cap: int | None = None  # the operator's
    max_length: int | None = None  # of prompt and output together, for a request that sets no limit
    keys: _Keys = field(default_factory=_Keys)

    def rules(self, end_ids: Collection[int], vocabulary_size: int) -> ModelRules | None:
        """None if there are none. An id that the model lacks is left out, as it is never drawn."""
        keys = self.keys
        known = range(vocabulary_size)
        sequences = [[token] for token in keys.suppress_tokens]
        sequences += [run for run in keys.bad_words_ids if len(run) != 1 or run[0] not in end_ids]  # an end is no word
        sequences = [run for run in sequences if all(token in known for token in run)]
        rules = ModelRules(
            banned=BannedSequences.of(sequences) if sequences else None,
            banned_at_first=[token for token in keys.begin_suppress_tokens if token in known],
            no_repeat_ngram_size=keys.no_repeat_ngram_size,
            min_new_tokens=keys.min_new_tokens or 0,
            min_length=keys.min_length if keys.min_new_tokens is None else 0,
            stop_strings=[keys.stop_strings] if isinstance(keys.stop_strings, str) else keys.stop_strings,
        )
        if rules == ModelRules():
            return None
        rules.end_ids = list(end_ids)
        return rules


def read_generation_config(settings: Mapping[str, Any], config: EngineConfig) -> GenerationConfig:
    """`settings` are the file's keys, with the operator's override on top."""
    override = config.override_generation_config or {}
    try:
        keys = _read_keys(settings)
        if keys.do_sample is False and override.get("temperature") is None:
            keys.temperature = 0.0
        defaults = _defaults(keys)
    except InvalidRequestError as error:
        remedy = f"""To run without it, give --override-generation-config '{{"{error.param}": null}}'"""
        raise CheckpointError(f"In the model's generation config, {error}. {remedy}") from None
    if keys.max_new_tokens is not None or keys.max_length == _UNSET_MAX_LENGTH:
        keys.max_length = None
    is_operators = "max_new_tokens" in override or config.generation_config not in ("auto", "vllm")
    return GenerationConfig(
        defaults=defaults,
        max_tokens_cap=keys.max_new_tokens if is_operators else None,
        max_length=keys.max_length,
        keys=keys,
    )


def check_override(override: Mapping[str, Any]) -> None:
    """A model's own file may hold any key, but what the operator asks for must take effect."""
    unsupported = _UNSUPPORTED | _UNSUPPORTED_IN_SAMPLING | _UNSUPPORTED_IN_SEARCH
    for key in override:
        if key not in _Keys.__struct_fields__ and key not in unsupported:
            known = ", ".join(_Keys.__struct_fields__)
            raise ConfigError(f"override_generation_config cannot set {key!r}, only {known}")
    try:
        _refuse(override, unsupported)
        _defaults(_read_keys(override))
    except InvalidRequestError as error:
        raise ConfigError(f"override_generation_config is wrong: {error}") from None


def _read_keys(settings: Mapping[str, Any]) -> _Keys:
    """Null means absent, and 20.0 or "20" may stand for 20."""
    values = {}
    for key in msgspec.structs.fields(_Keys):
        if settings.get(key.name) is None:
            continue
        try:
            values[key.name] = msgspec.convert(settings[key.name], key.type, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise InvalidRequestError(f"{key.name} is wrong: {error}", key.name) from None
        check_json(key.name, values[key.name])
    keys = _Keys(**values)
    _refuse(settings, _UNSUPPORTED)
    _refuse(settings, _UNSUPPORTED_IN_SAMPLING if keys.do_sample else _UNSUPPORTED_IN_SEARCH)
    return keys


def _refuse(settings: Mapping[str, Any], unsupported: Mapping[str, tuple[Any, ...]]) -> None:
    for key, harmless in unsupported.items():
        if settings.get(key) not in (None, *harmless):
            raise InvalidRequestError(f"{key} would change the answers, and is not supported", key)


def _defaults(keys: _Keys) -> dict[str, Any]:
    given: dict[str, Any] = msgspec.to_builtins(keys)
    if keys.top_p == 0:
        given["top_p"] = LOWEST_TOP_P
    if keys.repeat_last_n == -1:  # llama.cpp's word for the whole context
        given["repeat_last_n"] = INT32_MAX
    if keys.repeat_last_n == 0:  # a window of nothing
        given |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    defaults = {}
    for key, name in _DEFAULT_FIELDS.items():
        if key not in given:
            continue
        try:
            SamplingParams(**{name: given[key]})
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error).replace(name, key, 1), key) from None
        defaults[name] = given[key]
    return defaults
