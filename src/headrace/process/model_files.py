"""The files that an engine has loaded, so that its successor loads the same model or none."""

from pathlib import Path

from headrace.checkpoints.layout import gguf_parts
from headrace.errors import CheckpointError

_READ_BY_THE_ENGINE = ("config.json", "quant*_config.json", "*.safetensors", "*.safetensors.index.json")


class ModelFiles:
    def __init__(self, path: Path) -> None:
        # A file keeps its own name, which says which part of a model it is. In the hub's cache it is a link to a hash.
        self.path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        self.stamps = self._read_stamps()

    def check_unchanged(self) -> None:
        """The front keeps the tokenizer and the template that it read at the start, and they suit no other weights."""
        stamps = self._read_stamps()
        changed = sorted({name for name, _ in stamps.items() ^ self.stamps.items()})
        if changed:
            raise CheckpointError(
                f"{changed[0]} has changed since the model was loaded: put it back, or start headrace again"
            )

    def _read_stamps(self) -> dict[Path, tuple[int, int]]:
        """The size of each file, and when it was last written."""
        if self.path.is_file():
            files = gguf_parts(self.path)
        else:
            files = [file for pattern in _READ_BY_THE_ENGINE for file in self.path.glob(pattern)]
        stats = {file: file.stat() for file in files if file.exists()}
        return {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
