"""A classifier as models of the registry, and the choice of its encoders."""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.learning.english import english_of
from headrace.learning.recipe import Recipe
from headrace.registry import Model, Slot

ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_LONGEST_TEXT = 256  # in tokens, as for the English encoder. Its own files say 128, and it has positions for 512


def models_for(
    name: str, recipe: Recipe, encoder: str | None, config_for: Callable[[str], EngineConfig]
) -> list[Model]:
    """Blocks. With no `encoder`, English examples get a helper too, for the messages in other languages."""
    _check(recipe)
    if encoder:
        return [Model(Slot(config_for(encoder)), [name], attachment=recipe)]
    config = config_for(MULTILINGUAL_ENCODER)
    multilingual = Slot(msgspec.structs.replace(config, max_model_len=config.max_model_len or _LONGEST_TEXT))
    english_config = config_for(ENGLISH_ENCODER)
    english = english_of([text for text, _ in recipe.examples.lessons()], english_config)
    if english is None:
        return [Model(multilingual, [name], attachment=recipe)]
    helper = f"{name}-multilingual"
    return [
        Model(Slot(english_config), [name], attachment=replace(recipe, english=english, helper=helper)),
        Model(multilingual, [helper], attachment=recipe, is_listed=False),
    ]


def _check(recipe: Recipe) -> None:
    for flag, value in (("--min-confidence", recipe.min_confidence), ("--fallback-below", recipe.fallback_below)):
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise ConfigError(f"{flag} must be a number from 0 to 1, not {value!r}")
    if recipe.fallback and recipe.fallback_below <= recipe.min_confidence:
        raise ConfigError("--fallback-below must be above --min-confidence: the model gets what lies between the two")
