"""Text files that flags name."""

from pathlib import Path

from headrace.errors import ConfigError
from headrace.text_files import decode_text


def read_text(path: str, flag: str) -> str:
    try:
        return decode_text(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ConfigError(f"{flag}: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{flag}: {path} is not UTF-8 text") from None
