"""What is wanted of a repository, and which of its files that takes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from headrace.checkpoints.layout import TOKENIZER, TOKENIZER_FILES, choose_gguf, gguf_models, has_safetensors
from headrace.errors import CheckpointError

# Given a model's folder without its weights, or its GGUF header, it raises if the weights would be of no use.
Check = Callable[[Path], None]

# Is told a file's digest, the bytes of it that are here, and its size. It may raise, which stops the download.
Report = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Request:
    repo: str
    tag: str  # a GGUF file's type, if one was named
    revision: str
    with_weights: bool
    token: str | None = field(default=None, repr=False)  # None leaves it to the hub's library
    report: Report | None = None  # in place of a progress bar

    @property
    def purpose(self) -> str:
        """Names the record of its download."""
        return f"{'model' if self.with_weights else 'text'}-{self.tag.lower()}"

    def missing_file(self, names: Collection[str]) -> str | None:
        """One that a folder cannot do without, if it is not among `names`."""
        if self.with_weights and "config.json" not in names:
            return "config.json"
        return None if any(name in names for name in TOKENIZER_FILES) else TOKENIZER

    def gguf_model(self, names: Collection[str]) -> Path | None:
        """The GGUF model that is meant, among a repository's files. None means its folder."""
        models = gguf_models(names)
        is_folder = has_safetensors(names) if self.with_weights else TOKENIZER in names
        if not self.tag and (is_folder or not models):
            return None
        if not models:
            raise CheckpointError(f"{self.repo} has no GGUF files; leave out `:{self.tag}`")
        model = choose_gguf(models, self.tag)
        if model is None:
            listing = ", ".join(model.name for model in models)
            raise CheckpointError(f"{self.repo} has {listing}; name one by its type, as in `{self.repo}:Q4_K_M`")
        return model
