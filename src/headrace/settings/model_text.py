"""A model's tokenizer, templates and generation defaults, with the settings that replace them."""

from dataclasses import replace
from pathlib import Path

from headrace.checkpoints.files import read_json
from headrace.checkpoints.locate import locate_tokenizer
from headrace.checkpoints.text_assets import TextAssets, load_text_assets, read_eos_ids
from headrace.config import EngineConfig
from headrace.settings.generation_config import check_override
from headrace.text_files import at_home


def load_model_text(path: Path, config: EngineConfig, chat_template: str | None) -> TextAssets:
    check_override(config.override_generation_config or {})
    own = load_text_assets(path)
    assets = own
    if config.tokenizer not in (None, config.model):
        assets = load_text_assets(locate_tokenizer(str(config.tokenizer), None, config.download_dir, config.hf_token))
    ends = own.eos_token_ids | assets.eos_token_ids
    if config.generation_config == "auto":
        defaults = own.generation_defaults
    elif config.generation_config == "vllm":
        defaults = {}
    else:
        source = at_home(config.generation_config) / "generation_config.json"
        defaults = read_json(source)
        ends |= frozenset(read_eos_ids(defaults, source))
    return replace(
        assets,
        chat_templates={"default": chat_template} if chat_template else assets.chat_templates,
        eos_token_ids=ends,
        generation_defaults=defaults | (config.override_generation_config or {}),
    )
