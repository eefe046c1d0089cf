"""Text as editors and shells save it."""

import json
import os
from pathlib import Path


class UnreadableFileError(ValueError):
    """Its message names the file and the cause."""


class NotTextError(UnreadableFileError):
    """The file is there, but in none of Unicode's encodings."""


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. Every line then ends in a line feed. Raises UnicodeDecodeError.

    A legacy code page is never guessed: on a short text the guess is mostly wrong, and nothing would show it.
    """
    text = data.decode(json.detect_encoding(data))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def at_home(path: str | Path) -> Path:
    """With `~` expanded. A name such as `~draft.csv` stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text_file(path: Path) -> str:
    try:
        return decode_text(at_home(path).read_bytes())
    except OSError as error:
        raise UnreadableFileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"byte 0x{error.object[error.start]:02X} is not {error.encoding.upper()} text"
        raise NotTextError(f"{path}, line {line}: {cause}; save the file as UTF-8") from None
