"""The results so far, in a file beside the output, so that a run that is killed can go on.

Its first line is a `_Header`. Each other line is the index of a request, a tab, and that request's result.
"""

import fcntl
import os
from pathlib import Path

import msgspec

from headrace.errors import ConfigError

_VERSION = 1


class _Header(msgspec.Struct):
    headrace_batch: int  # the version of this format
    job: str  # a digest of the requests and of the models


class Journal:
    def __init__(self, output: Path, job: str, may_discard: bool) -> None:
        """A journal of another job is an error, unless it may be discarded."""
        self.path = output.with_name(f"{output.name}.progress")
        self._output = output
        self._offsets: dict[int, int] = {}  # of each result, by index
        self._file = self.path.open("a+b")
        try:
            self._lock()
            self._resume(msgspec.json.encode(_Header(_VERSION, job)) + b"\n", may_discard)
        except BaseException:
            self._file.close()
            raise

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def add(self, index: int, result: bytes) -> None:
        self._offsets[index] = self._file.seek(0, os.SEEK_END)
        self._file.write(b"%d\t%s\n" % (index, result))
        self._file.flush()

    def finish(self) -> int:
        """Write the output in the order of the requests. It appears whole or not at all. Returns the failures."""
        failures = 0
        draft = self.path.with_suffix(".finishing")
        with draft.open("wb") as file:
            for index in range(len(self._offsets)):
                self._file.seek(self._offsets[index])
                result = self._file.readline().partition(b"\t")[2]
                failures += msgspec.json.decode(result, type=_Result).error is not None
                file.write(result)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._output)
        self.path.unlink()
        return failures

    def close(self) -> None:
        if not self._offsets:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is writing {self._output}") from None

    def _resume(self, header: bytes, may_discard: bool) -> None:
        self._file.seek(0)
        found = self._file.readline()
        if found == header:
            self._file.truncate(self._read_results())
            return
        if not (header.startswith(found) or may_discard):
            raise ConfigError(
                f"{self.path} is from a run with other requests or models: delete it, or add --overwrite to begin anew"
            )
        self._file.truncate(0)
        self._file.write(header)
        self._file.flush()

    def _read_results(self) -> int:
        """Returns where the whole ones end. A kill can tear the last, and a power cut can garble more."""
        end = self._file.tell()
        for line in self._file:
            index, _, result = line.partition(b"\t")
            if not (index.isdigit() and line.endswith(b"\n") and _is_whole(result)):
                break
            self._offsets[int(index)] = end
            end += len(line)
        return end


class _Result(msgspec.Struct):
    error: object


def _is_whole(result: bytes) -> bool:
    try:
        msgspec.json.decode(result, type=_Result)
    except (msgspec.DecodeError, UnicodeError):
        return False
    return True
