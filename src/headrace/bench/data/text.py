"""A text file, however it was saved."""

import json
from pathlib import Path

from headrace.bench.job import BenchError


def read_text(path: Path) -> str:
    """Without any byte order mark, and with every line ending in a line feed alone."""
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise BenchError(f"{path} is an archive, a workbook or a Parquet file: save it as CSV or JSONL")
    encoding = json.detect_encoding(data)  # goes by the mark or the zero bytes, which serves for any text
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="ignore").count("\n") + 1
        cause = f"byte 0x{data[error.start]:02X} is not {encoding.removesuffix('-sig').upper()}"
        raise BenchError(f"{path}, line {line}: {cause}; save the file as UTF-8") from None
    # Files that were joined keep a mark at the start of each.
    return (
        text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")
    )
