"""Model names as Ollama's clients spell them: in any case, and with or without the default host and tag."""

import re

from headrace.checkpoints.ollama import DEFAULT_HOST

_DEFAULT_PREFIX = re.compile(rf"(https?://)?(hf\.co/|huggingface\.co/|{re.escape(DEFAULT_HOST)}/)?(library/)?")


def tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def comparable(name: str) -> str:
    """The same for all spellings of a name."""
    return _DEFAULT_PREFIX.sub("", tagged(name).lower(), count=1)
