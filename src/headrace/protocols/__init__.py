"""Wire protocols over `AsyncLLM`, one folder each, and what they share."""

from typing import Any

Json = dict[str, Any]
