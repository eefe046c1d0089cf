"""Text as editors and shells save it."""

import codecs


def decode_text(data: bytes) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Every line then ends in a line feed. Raises UnicodeDecodeError."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
