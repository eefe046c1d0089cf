"""Finds the model that the settings name. One that cannot run with them is refused before its weights are fetched."""

from functools import partial
from pathlib import Path

from headrace.checkpoints.locate import locate, locate_tokenizer
from headrace.config import EngineConfig
from headrace.settings.model_text import load_model_text


def locate_model(config: EngineConfig) -> Path:
    if config.load_format == "dummy":
        return locate_tokenizer(config.model, config.revision, config.download_dir, config.hf_token)
    return locate(config.model, config.revision, config.download_dir, partial(_check, config), config.hf_token)


def _check(config: EngineConfig, outline: Path) -> None:
    # Imported late: only a download needs them, and they load NumPy.
    from headrace.backends.fit import check_fit
    from headrace.models.load import outline_model
    from headrace.models.poolers.wishes import PoolingWishes

    check_fit(config, outline_model(outline, config.max_model_len, PoolingWishes.of(config)))
    load_model_text(outline, config, None)
