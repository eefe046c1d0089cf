"""Races headrace against OpenVINO GenAI and llama.cpp, in turns and all in 8 bits, and prints the README's table.

python -m benchmarks.race
python -m benchmarks.race intent single --peers openvino --rounds 5 --all-settings

It runs in the environment that `make test` sets up. The first run installs OpenVINO, builds llama.cpp for this CPU and
converts the model. A rate is the median of the rounds, and a lead is the median of the rounds' ratios.
"""

import argparse
import platform
import re
import sys
from pathlib import Path

from benchmarks.race.races import RACES, Race
from benchmarks.race.sides import Headrace, LlamaCpp, OpenVino, Side, as_gguf, as_openvino
from benchmarks.race.table import Entry, figure, table
from headrace.backends.cpu import kernels
from headrace.backends.cpu.resources import usable_cores
from tests.support.servers import peers
from tests.support.servers.server import REAL_MODEL


def openvino(args) -> Side:
    python = args.openvino_python or peers.openvino_environment() / "bin/python"
    return OpenVino(python, args.openvino_model or as_openvino(args.model, python))


def llama_cpp(args) -> Side:
    return LlamaCpp(args.llama_server or peers.llama_server_program(), args.gguf or as_gguf(args.model))


PEERS = {"openvino": openvino, "llama.cpp": llama_cpp}


def hold(race: Race, sides: list[Side], rounds: int, tries_all_settings: bool) -> list[Entry]:
    """Each round gives every entry one lap, so that a machine's drift meets them all."""
    tried = slice(None if tries_all_settings else 1)
    entries = [(side, Entry(side.name, settings, [])) for side in sides for settings in side.settings(race)[tried]]
    ours = None
    for _ in range(rounds):
        for side, entry in entries:
            lap = side.lap(race, entry.settings)
            ours = ours or lap
            if fault := race.fault(lap, ours):
                raise SystemExit(f"{side.name} did not do the whole job of {race.name}: {fault}")
            entry.rates.append(race.rate(lap))
            print(f"{race.name}: {figure(entry.rates[-1])} {race.unit}, {side.name} {entry.settings}", file=sys.stderr)
    return [entry for _, entry in entries]


def machine() -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{usable_cores()} cores of {named[1] if named else platform.machine()} ({kernels.select()})"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return Path(text).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.race", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("races", nargs="*", metavar="RACE", help=f"of {', '.join(RACES)}; default: all")
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--rounds", type=positive, default=3)
    add("--all-settings", action="store_true", help="also race the peers' other settings; the fastest counts")
    add("--requests", type=positive, help="at most this many in a race, to try the benchmark out")
    add("--model", default=REAL_MODEL)
    add("--cache", type=Path, default=peers.PEERS, metavar="FOLDER", help="where peers are set up, once")
    add = parser.add_argument_group("in place of what it would set up").add_argument
    add("--openvino-python", type=existing, metavar="PROGRAM")
    add("--openvino-model", type=existing, metavar="FOLDER")
    add("--llama-server", type=existing, metavar="PROGRAM")
    add("--gguf", type=existing, metavar="FILE")
    args = parser.parse_args()
    if unknown := set(args.races) - RACES.keys():
        parser.error(f"there is no race named {', '.join(sorted(unknown))}")
    return args


def main() -> None:
    args = parse_arguments()
    peers.PEERS = args.cache.absolute()
    sides = [Headrace(args.model), *(PEERS[name](args) for name in args.peers)]
    races = [RACES[name] for name in args.races or RACES]
    if args.requests:
        races = [race.cut_to(args.requests) for race in races]
    results = {race: hold(race, sides, args.rounds, args.all_settings) for race in races}
    cut = f", with each race cut to {args.requests} requests" if args.requests else ""
    print(f"{Path(args.model).name} on {machine()}{cut}:\n\n{table(results)}")


if __name__ == "__main__":
    main()
