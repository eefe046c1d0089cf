"""Opens an adapter of either format."""

from pathlib import Path

from headrace.checkpoints.adapters.gguf import read_gguf
from headrace.checkpoints.adapters.peft import read_peft
from headrace.checkpoints.adapters.stored import StoredAdapter


def read_adapter(path: Path) -> StoredAdapter:
    """Reads only settings and headers. What uses a feature that we lack is refused."""
    return read_peft(path) if path.is_dir() else read_gguf(path)
