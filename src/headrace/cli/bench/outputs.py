"""What `headrace bench` saves, and where."""

import json
import logging
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

from headrace.bench.figures import Figures, details
from headrace.bench.plot import plot
from headrace.bench.report import report
from headrace.bench.sweep import Level
from headrace.cli import result_files
from headrace.cli.bench import plan
from headrace.findings.evidence import Finding
from headrace.printable import printable
from headrace.text_files import at_home

logger = logging.getLogger(__name__)

_SETTINGS_THAT_METADATA_MAY_RENAME = ("date", "backend", "label", "model_id", "tokenizer_id")


def check(args: Namespace) -> None:
    """Raises ConfigError if the run could not save its results, or would destroy something by it."""
    named = {"--report": args.report, "--plot": args.plot}
    if args.result_filename:
        named["--result-filename"] = args.result_dir / args.result_filename
    outputs = {flag: path for flag, path in named.items() if path}
    kept = {"--result-filename"} if args.append_result else set()
    result_files.check_outputs(outputs, _inputs(args), may_exist=set(outputs) if args.overwrite else kept)
    for path in outputs.values():
        result_files.prepare_folder(path)
    if _saves_json(args) and not args.result_filename:
        result_files.prepare_folder(args.result_dir / "a name that the run will choose")


def save(args: Namespace, levels: Sequence[Level], findings: Mapping[str, Sequence[Finding]]) -> None:
    figures = [level.figures for level in levels]
    succeeded = any(each["completed"] for each in figures)

    def write(path: Path, text: str) -> None:
        if args.overwrite and path.is_file() and not succeeded:
            logger.warning("No request succeeded, so %s is left as it was.", path)
        else:
            result_files.write(path, text, args.overwrite)

    if _saves_json(args):
        results = [_result(args, level) for level in levels]
        path = args.result_dir / (args.result_filename or _result_name(figures[0]))
        is_sweep = len(plan.loads(args)) * len(plan.targets(args)) > 1
        if args.append_result:
            result_files.append(path, "\n".join(map(json.dumps, results)))
        else:
            write(path, json.dumps(results if is_sweep else results[0]))
    if args.plot:
        write(args.plot, plot(figures))
    if args.report:
        write(args.report, report(printable(_description(args, figures)), figures, findings))


def _inputs(args: Namespace) -> dict[str, Path]:
    named = {
        "--dataset-path": args.dataset_path,
        "--system-prompt": args.system_prompt,
        "--tokenizer": plan.tokenizer_name(args),
    }
    return {flag: at_home(name) for flag, name in named.items() if name}


def _saves_json(args: Namespace) -> bool:
    return bool(args.save_result or args.save_detailed or args.append_result or args.result_filename)


def _result(args: Namespace, level: Level) -> Figures:
    result = level.figures | {"tokenizer_id": args.tokenizer}
    if args.save_detailed:
        result |= details(level.outcomes)
    for key, value in args.metadata:
        if key in result and key not in _SETTINGS_THAT_METADATA_MAY_RENAME:  # it must not pass for a measurement
            key = f"metadata_{key}"
        result[key] = value
    return result


def _result_name(first: Figures) -> str:
    model = re.sub(r"[^\w.-]", "_", Path(first["model_id"]).name, flags=re.ASCII)[:100]  # the server may have named it
    return f"{first['backend']}-{first['request_rate']}qps-{model}-{first['date']}.json"


def _description(args: Namespace, figures: Sequence[Figures]) -> str:
    data = args.dataset_path.name if args.dataset_path else f"the {plan.dataset_name(args)} shape"
    models = ", ".join(dict.fromkeys(each["model_id"] for each in figures))
    return f"{figures[0]['num_prompts']} prompts a level from {data}, on {models}. {date.today()}."
