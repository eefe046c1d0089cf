"""List the models on this machine."""

import argparse
import time

from headrace.backends.cpu.memory_plan import size_text
from headrace.cli.columns import print_columns
from headrace.errors import ConfigError
from headrace.settings.stored_models import stored_models
from headrace.text_files import at_home


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models-dir", metavar="DIR", help="also list the models in this folder")
    parser.add_argument("--download-dir", metavar="DIR", help="in place of the Hugging Face cache")


def run(args: argparse.Namespace) -> None:
    folder = at_home(args.models_dir) if args.models_dir else None
    if folder and not folder.is_dir():
        raise ConfigError(f"--models-dir: {folder} is not a folder")
    rows = [
        (model.name, size_text(model.size), time.strftime("%Y-%m-%d", time.localtime(model.modified)), model.store)
        for model in stored_models(folder, args.download_dir)
    ]
    print_columns(("NAME", "SIZE", "MODIFIED", "STORE"), rows)
