"""A real back end that writes down which features its chunks have had, so that a test knows that they did meet."""

import os
import time
from pathlib import Path

from msgspec.structs import replace

from headrace.backends.load import load_backend

NOTES = "HEADRACE_TEST_NOTES"  # the variable that names the file
DRAFT_FOLDER = "draft"
_STEP_SECONDS = 0.003  # as if it had weights to read; otherwise no draft would pay


class Witness:
    def __init__(self, backend, is_draft_model):
        self._backend = backend
        self._is_draft_model = is_draft_model
        self._seen = set()

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def step(self, copies, chunks):
        if self._is_draft_model:
            self._note("draft model")
        else:
            time.sleep(_STEP_SECONDS)
            for chunk in chunks:
                self._note(describe(bool(chunk.drafted), chunk.adapter is not None, _has_grammar(chunk)))
        return self._backend.step(copies, chunks)

    def _note(self, line):
        if line not in self._seen:
            self._seen.add(line)
            with Path(os.environ[NOTES]).open("a") as notes:
                print(line, file=notes)


def describe(has_draft, has_adapter, has_grammar):
    return f"draft {has_draft}, adapter {has_adapter}, grammar {has_grammar}"


def _has_grammar(chunk):
    return any(draw.allowed is not None for draw in chunk.draws)


def cpu(config, model_path, *others):
    return _load(replace(config, backend="cpu"), model_path, *others)


def torch(config, model_path, *others):
    return _load(replace(config, backend="torch", device="cpu"), model_path, *others)


def _load(config, model_path, *others):
    return Witness(load_backend(config, model_path, *others), Path(model_path).name == DRAFT_FOLDER)
