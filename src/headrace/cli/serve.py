"""Serve a model over HTTP."""

import argparse
import gc
import logging
import signal
import sys
from contextlib import ExitStack, suppress

from headrace.cli.model_flags import add_model_flags, load_model
from headrace.server.listener import is_loopback, listen, url_of

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (default: %(default)s)")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--served-model-name", nargs="+", action="extend", metavar="NAME", help="names to answer to (default: MODEL)")
    add("--api-key", nargs="+", action="extend", type=_key, metavar="KEY", help="require one of these as a bearer key")
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # uvicorn drains first, and then hands the signal on
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(args.host, args.port))
        llm = load_model(args)
        cleanup.callback(llm.shutdown)

        from headrace.protocols.served_model import ServedModel
        from headrace.server.app import create_app
        from headrace.server.http_server import create_server

        model = ServedModel(llm, args.served_model_name or [args.model])
        server = create_server(create_app(model, args.api_key or ()))
        gc.freeze()  # what exists now stays for good, so the collector need not walk it between tokens
        logger.info(
            "Serving %s at %s: %s; KV cache for %s tokens, context of %s",
            model.names[0],
            url_of(listener),
            llm.info.description,
            f"{llm.info.kv_capacity_tokens:,}",
            f"{llm.info.max_model_len:,}",
        )
        if is_loopback(listener):
            logger.info("Only this machine can connect; --host 0.0.0.0 lets other machines in.")
        with suppress(KeyboardInterrupt):
            server.run([listener])


def _key(text: str) -> str:
    if not text.strip():  # as from an unset shell variable
        raise argparse.ArgumentTypeError("a key cannot be empty")
    return text
