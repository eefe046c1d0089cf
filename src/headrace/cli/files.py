"""Text files that flags name."""

import codecs
from pathlib import Path

from headrace.errors import ConfigError


def read_text(path: str, flag: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with any line ends."""
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{flag}: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{flag}: {path} is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
