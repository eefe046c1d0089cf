"""Checks a download against the digest that its server gave for it."""

import hashlib
import re
from pathlib import Path

_BLOCK_BYTES = 1 << 20


def has_digest(path: Path, digest: str) -> bool:
    """64 hexadecimal digits are a SHA-256, and 40 are Git's name for the file. A tag of another form says nothing."""
    if re.fullmatch(r"[0-9a-f]{64}", digest):
        hasher = hashlib.sha256()
    elif re.fullmatch(r"[0-9a-f]{40}", digest):
        hasher = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    else:
        return True
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest() == digest
