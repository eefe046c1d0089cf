"""Which models `serve` is told to serve, and with which flags each."""

import argparse
from collections.abc import Callable, Sequence
from typing import NoReturn

from headrace.cli.flags.model import add_model_flags, read_config, read_template
from headrace.cli.flags.names import FlagNames
from headrace.cli.flags.spelling import plain_words, words_by_model
from headrace.cli.serve.adapters import adapter_models
from headrace.cli.serve.classifiers import classifier_models, keep_loaded
from headrace.cli.serve.flags import add_model_names_flag, add_server_flags
from headrace.errors import ConfigError, blaming
from headrace.registry import Model, Slot
from headrace.registry.adapters import adapter_model
from headrace.registry.machine import Machine

_AddFlags = Callable[[argparse.ArgumentParser], None]


class _Parser(argparse.ArgumentParser):
    """The flags are also read on SIGHUP, when a wrong one must not end the server."""

    def __init__(self) -> None:
        super().__init__(allow_abbrev=False, add_help=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


class Wishes:
    """The command line and its `--config` file, as they are now."""

    def __init__(self, argv: Sequence[str], add_own_flags: _AddFlags = lambda parser: None) -> None:
        """`add_own_flags` is for a command that has some which `serve` lacks."""
        parser = _Parser()
        add_own_flags(parser)
        add_server_flags(parser)
        add_model_flags(parser, several=True)
        names = FlagNames(parser)
        self.args = parser.parse_args(plain_words(argv, names))
        self.own_args: dict[str, argparse.Namespace] = {}  # of each entry under `models:`
        for name, (own_words, all_words) in words_by_model(argv, names).items():
            own = _parse_entry(name, own_words)
            self.own_args[name] = parser.parse_args(all_words)
            self.own_args[name].model = own.model_flag[:1] if own.model_flag else [name]
            self.own_args[name].served_model_name = own.served_model_name
            self.own_args[name].lora_modules = own.lora_modules

    @property
    def named(self) -> list[str]:
        return list(dict.fromkeys(self.args.model or self.args.model_flag or ()))

    @property
    def serves_machine(self) -> bool:
        return not (self.named or self.args.model_repository or self.args.classifier)

    def args_of(self, name: str) -> argparse.Namespace:
        return self.own_args.get(name) or argparse.Namespace(
            **vars(self.args) | {"model": [name], "served_model_name": None}
        )

    def models(self) -> list[Model]:
        """None is loaded yet. Those with the same settings share an engine."""
        if self.args.models_dir and not self.serves_machine:
            raise ConfigError(
                "--models-dir cannot go with MODEL, --classifier or --model-repository, which name all models"
            )
        if self.args.model_repository:
            models = self._of_repository()
        elif self.named:
            models = self._named_models()
        else:
            models = [self._model(name, on_demand=True) for name in self.own_args]
        models += self._adapters(models)
        models += classifier_models(self.args, models)
        _refuse_doubled_names(models)
        _share_slots(models)
        keep_loaded(models)
        return models

    def machine(self) -> Machine | None:
        if not self.serves_machine:
            return None
        args = self.args
        for flag in ("served_model_name", "revision", "tokenizer"):
            if getattr(args, flag):
                raise ConfigError(f"--{flag.replace('_', '-')} needs a MODEL, or an entry under `models:` in --config")
        if args.models_dir and not args.models_dir.is_dir():
            raise ConfigError(f"--models-dir: {args.models_dir} is not a folder")
        return Machine(slot_for(args, {"model": "any"}, on_demand=True), args.models_dir)

    def _adapters(self, bases: list[Model]) -> list[Model]:
        models = adapter_models(self.args.lora_modules, bases)
        for name, args in self.own_args.items():
            own = [model for model in bases if model.slot.origin == _origin(name) or name in model.names]
            models += adapter_models(args.lora_modules, own) if own else []
        return models

    def _named_models(self) -> list[Model]:
        models = [self._model(name) for name in self.named]
        names = self.args.served_model_name
        if names and len(models) == 1:
            models[0].names = names
        elif names and len(names) == len(models):
            for model, name in zip(models, names, strict=True):
                model.names = [name]
        elif names:
            raise ConfigError(f"--served-model-name needs one name for each of the {len(models)} models")
        return models

    def _model(self, name: str, on_demand: bool = False) -> Model:
        args = self.args_of(name)
        origin = _origin(name) if name in self.own_args else ""
        return Model(slot_for(args, on_demand=on_demand, origin=origin), args.served_model_name or [name])

    def _of_repository(self) -> list[Model]:
        """`--served-model-name` gives the first more names."""
        from headrace.protocols.triton.repository import read_adapters, read_repository

        if self.named:
            raise ConfigError("give MODEL or --model-repository, not both")
        models = []
        entries = read_repository(self.args.model_repository)
        for found in entries:
            args = self.own_args.get(found.name, self.args)
            args = argparse.Namespace(**vars(args) | {"model": None})
            models.append(Model(slot_for(args, found.engine_args, origin=str(found.file)), [found.name], found.version))
        models[0].names = list(dict.fromkeys([*(self.args.served_model_name or ()), *models[0].names]))
        adapters = [
            adapter_model(base, [f"{found.name}/{name}"], source)
            for base, found in zip(models, entries, strict=True)
            for name, source in read_adapters(found.file, found.engine_args).items()
        ]
        return models + adapters


def slot_for(
    args: argparse.Namespace, defaults: dict[str, object] | None = None, on_demand: bool = False, origin: str = ""
) -> Slot:
    with blaming(origin):
        template = None if args.chat_template is None else read_template(args.chat_template)
        config = read_config(args, defaults)
    return Slot(config, template, on_demand=on_demand, origin=origin, pin_files=args.pin_prompt or ())


def _origin(entry: str) -> str:
    return f"--config: {entry}"


def _parse_entry(name: str, words: list[str]) -> argparse.Namespace:
    parser = _Parser()
    add_model_names_flag(parser)
    add_model_flags(parser, several=True)
    with blaming(_origin(name)):
        own, others = parser.parse_known_args(words)
    if others:
        raise ConfigError(f"--config: {name}: {others[0].partition('=')[0]} is not a flag that a model can have")
    if len(own.model_flag or ()) > 1:
        raise ConfigError(f"--config: {name}: model takes one value, not a list")
    return own


def _refuse_doubled_names(models: list[Model]) -> None:
    seen = set()
    for model in models:
        for name in dict.fromkeys(model.names):
            if (name, model.version) in seen:
                raise ConfigError(f"two models have the name {name!r}")
            seen.add((name, model.version))


def _share_slots(models: list[Model]) -> None:
    for model in models:
        alike = (other.slot for other in models if other.slot.has_settings_of(model.slot))
        model.slot = next(slot for slot in alike if slot.pin_files == model.slot.pin_files)
