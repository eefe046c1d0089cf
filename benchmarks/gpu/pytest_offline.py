"""`make test-gpu`: runs `pytest -m gpu` from a plain checkout and its wheels. Arguments go to pytest."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.offline import ROOT, WHEELS, prepare_imports


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        prepare_imports(WHEELS, Path(scratch))
        return subprocess.call([sys.executable, "-m", "pytest", "-m", "gpu", *sys.argv[1:]], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
