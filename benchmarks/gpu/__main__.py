"""Checks and times the GPU back end, offline and with random weights, in stages that each have a deadline."""

import argparse
import json
import os
import platform
import signal
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.gpu.offline import WHEELS, prepare_imports
from benchmarks.gpu.setting import Setting
from benchmarks.gpu.stage_process import Log, Outcome, StageRunner
from benchmarks.gpu.stages import STAGES

FORMAT_VERSION = 1  # of figures.json
SECONDS = sum(stage.seconds for stage in STAGES.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        epilog="stages:\n" + "\n".join(f"  {name:11}{stage.summary}" for name, stage in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", action="extend", choices=STAGES, metavar="STAGE", help="run just these")
    add("--rehearse", action="store_true", help="run on the CPU with tiny shapes; the figures mean nothing")
    add("--seconds", type=float, default=SECONDS, help="the time that the stages share (%(default)s)")
    add("--wheels", type=Path, default=WHEELS, help="what `make gpu-wheels` fetched (wheels/)")
    add("--out", type=Path, default=Path("gpu-results"), help="the folder for log.txt and figures.json (%(default)s/)")
    args = parser.parse_args()
    if not 0 < args.seconds <= 86400:
        parser.error("--seconds must be above 0, and at most a day")
    return args


def run_stages(args: argparse.Namespace, log: Log, scratch: Path) -> dict[str, Outcome]:
    """A stage may use its own share and what earlier ones left, but never a later one's."""
    deadline = time.monotonic()
    for wheel in prepare_imports(args.wheels, scratch):
        log.write(f"Using {wheel.name}\n")
    runner = StageRunner(Setting(args.rehearse, scratch), log)
    outcomes = {name: Outcome() for name in STAGES if name in (args.only or STAGES)}
    shares = sum(STAGES[name].seconds for name in outcomes)
    try:
        for name, outcome in outcomes.items():
            deadline += args.seconds * STAGES[name].seconds / shares
            log.write(f"\n== {name}: {STAGES[name].summary} (at most {deadline - time.monotonic():.0f} s)\n")
            runner.run(STAGES[name], deadline, outcome)
            log.write(f"== {name}: {outcome}\n")
            save(args, runner, outcomes)
    except KeyboardInterrupt:
        save(args, runner, outcomes)
    return outcomes


def save(args: argparse.Namespace, runner: StageRunner, outcomes: dict[str, Outcome]) -> None:
    figures = {
        "version": FORMAT_VERSION,
        "rehearsal": args.rehearse,
        "machine": {"python": platform.python_version(), **runner.machine},
        "stages": {name: asdict(outcome) for name, outcome in outcomes.items()},
    }
    (args.out / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stage ends too, and its figures are kept
    os.environ["TRITON_INTERPRET"] = "1" if args.rehearse else "0"
    if args.rehearse:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        file = (args.out / "log.txt").open("w", encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"cannot write to {args.out}: {error.strerror}") from None
    with file, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        log = Log(file)
        outcomes = run_stages(args, log, Path(scratch))
        log.write("\n" + "".join(f"{name:11}{outcome}\n" for name, outcome in outcomes.items()))
        if args.rehearse:
            log.write("This was a rehearsal on the CPU: its figures mean nothing.\n")
        log.write(f"Wrote log.txt and figures.json in {args.out}\n")
    return 0 if all(outcome.status == "passed" for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
