"""The long soak: `python -m tests.soak`. It prints its figures, and fails as a test would."""

import argparse
import tempfile
from pathlib import Path

from tests.soak.plan import Plan
from tests.soak.soak import soak


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    explanation = "of 1,000 requests each, before a crowd of 2,000 (default: %(default)s)"
    parser.add_argument("--rounds", type=int, default=98, help=explanation)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = soak(Path(folder), Plan(args.rounds, seed=args.seed))
    report.show()
    report.check()
    print("\nPassed: each request had one ending, answers matched, nothing was held, and memory was flat.")


if __name__ == "__main__":
    main()
