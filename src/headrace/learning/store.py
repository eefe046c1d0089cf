"""Fitted heads on disk, so that the same examples are not embedded twice."""

import hashlib
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import msgspec
import numpy as np

from headrace.learning.calibration import Calibration
from headrace.learning.head import Evidence, Floats, Head

logger = logging.getLogger(__name__)

VERSION = 1  # of the format, and of the way of fitting
_MOST_FILES = 32


class Fit(NamedTuple):
    head: Head
    calibration: Calibration
    held_out: Evidence  # for each example


def path_for(lessons: object, fingerprint: Floats) -> Path:
    """`fingerprint` is the encoder's vectors of some fixed texts, which change with its weights and its arithmetic."""
    digest = hashlib.sha256(msgspec.msgpack.encode([VERSION, lessons, fingerprint.tobytes()])).hexdigest()
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return root / "headrace" / "classifiers" / f"{digest}.npz"


def load(path: Path) -> Fit | None:
    """None if it is missing or damaged."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            if stored["version"] != VERSION:
                return None
            head = Head(stored["vectors"], stored["weights"], float(stored["decay"]))
            sharpness, slope, offset, is_fitted = stored["calibration"].tolist()
            held_out = Evidence(stored["scores"], stored["nearness"])
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return None
    with suppress(OSError):
        path.touch()
    return Fit(head, Calibration(sharpness, slope, offset, bool(is_fitted)), held_out)


def save(path: Path, fit: Fit) -> None:
    """The files that have gone unused for longest make room."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # vectors give away much of their texts
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            np.savez(
                draft,
                version=VERSION,
                vectors=fit.head.vectors,
                weights=fit.head.weights,
                decay=fit.head.decay,
                calibration=np.array(fit.calibration, np.float64),
                scores=fit.held_out.scores,
                nearness=fit.held_out.nearness,
            )
            draft.replace(path)
        for old in sorted(path.parent.glob("*.npz"), key=os.path.getmtime)[:-_MOST_FILES]:
            old.unlink(missing_ok=True)
    except OSError as error:
        logger.warning("The classifier cannot be cached in %s (%s).", path.parent, error.strerror)
