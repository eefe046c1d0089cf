"""`serve --classifier`: the models that it adds to the registry."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from headrace.cli.flags.model import read_config
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.learning.recipe import Recipe, is_classifier, labeller_of
from headrace.registry import Model, Registry

if TYPE_CHECKING:
    from headrace.learning.labeller import Labeller

_NAME_AND_FILE = re.compile(r"([^=\s][^=]*)=(.+)", re.DOTALL)
_FOR_CLASSIFIERS = ("encoder", "min_confidence", "fallback_below", "text_column", "label_column", "encoding")
# Beside a MODEL, its other flags do not reach an encoder.
_ABOUT_THE_MACHINE = (
    *("backend", "download_dir", "hf_token", "threads"),
    *("max_num_queued_reqs", "max_num_queued_tokens", "max_ttft", "scheduling_policy", "step_timeout"),
)


def classifier_models(args: argparse.Namespace, others: Sequence[Model]) -> list[Model]:
    """Blocks while it reads the examples. None is fitted yet."""
    if not args.classifier:
        for name in _FOR_CLASSIFIERS:
            if getattr(args, name):
                raise ConfigError(f"--{name.replace('_', '-')} needs --classifier NAME=EXAMPLES")
        return []
    if args.fallback_below and not others:
        raise ConfigError("--fallback-below needs a MODEL for the unsure messages to go on to")
    from headrace.learning.files import Reading, read_examples  # late, as most servers have no classifier
    from headrace.learning.models import models_for

    reading = Reading(args.text_column or (), args.label_column or (), args.encoding)
    named = [(name, read_examples(file, reading, {})) for name, file in map(_name_and_file, args.classifier)]
    reading.check_named()
    fallback = others[0].names[0] if args.fallback_below else None
    config_for = partial(_encoder_config, args, bool(others))
    models = []
    for name, examples in named:
        recipe = Recipe(examples, args.min_confidence, args.fallback_below, fallback)
        models += models_for(name, recipe, args.encoder, config_for)
    return models


def keep_loaded(models: Sequence[Model]) -> None:
    """A classifier uses its encoders and its fall-back model together."""
    fallbacks = {model.attachment.fallback for model in models if isinstance(model.attachment, Recipe)}
    for model in models:
        if is_classifier(model) or not fallbacks.isdisjoint(model.names):
            model.slot.stays = True


async def check_fallbacks(registry: Registry) -> None:
    for labeller in _labellers(registry).values():
        await labeller.start()


def classifier_lines(registry: Registry) -> list[str]:
    lines = []
    for model, labeller in _labellers(registry).items():
        examples = labeller.recipe.examples
        learnt = f"{len(examples.labels):,} labels from {len(examples.entries):,} examples"
        caveat = "" if labeller.expert.is_calibrated else "; they are too few to calibrate its confidence"
        lines.append(f"The classifier {model.names[0]} has learnt {learnt} with {model.slot.config.model}{caveat}.")
    return lines


def _labellers(registry: Registry) -> dict[Model, "Labeller"]:
    """Once the registry has started, and before any request, they are loaded."""
    labellers = {model: labeller_of(registry, model) for model in registry.given if model.is_listed}
    return {model: labeller for model, labeller in labellers.items() if labeller}


def _name_and_file(value: str) -> tuple[str, str]:
    parts = _NAME_AND_FILE.fullmatch(value)
    if not parts:
        raise ConfigError(f"--classifier takes NAME=EXAMPLES, such as intents=examples.csv, not {value!r}")
    return parts[1], parts[2]


def _encoder_config(args: argparse.Namespace, is_beside_a_model: bool, encoder: str) -> EngineConfig:
    config = read_config(argparse.Namespace(**vars(args) | {"model": [encoder]}))
    if not is_beside_a_model:
        return config
    first_device = config.device.partition(",")[0]
    return EngineConfig(
        model=encoder, device=first_device, **{name: getattr(config, name) for name in _ABOUT_THE_MACHINE}
    )
