"""Chat with a model in the terminal."""

import argparse
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from headrace.cli.flags.dialects import CHAT_DIALECT
from headrace.cli.flags.model import add_model_flags, load_model
from headrace.errors import GenerationError, InvalidRequestError
from headrace.sampling import RequestOutputKind, SamplingParams
from headrace.text.messages import Message

if TYPE_CHECKING:
    from headrace.llm.async_llm import AsyncLLM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add("--system-prompt", metavar="TEXT", help="the conversation's first message")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    add("--max-tokens", type=int, metavar="N", help="most tokens in a reply (default: the rest of the context)")
    add_model_flags(parser)
    parser.set_defaults(dialect=CHAT_DIALECT)


def run(args: argparse.Namespace) -> None:
    flags = {"temperature": args.temperature, "max_tokens": args.max_tokens}
    given = {name: value for name, value in flags.items() if value is not None}
    SamplingParams(**given)  # a wrong flag shows before the model loads
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    llm = load_model(args)
    try:
        llm.check_generates(llm.config.model)
        fields = {"max_tokens": None, **llm.sampling_defaults, **given}
        _converse(llm, opening, SamplingParams(**fields, output_kind=RequestOutputKind.DELTA))
    finally:
        llm.shutdown()


def _converse(llm: "AsyncLLM", opening: list[Message], params: SamplingParams) -> None:
    import asyncio

    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` its line editing)
        print(f"{llm.config.model}: {llm.info.description}\nCtrl-C stops a reply, /clear starts again, Ctrl-D leaves.")
    history = opening
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            pieces: list[str] = []
            try:
                with suppress(KeyboardInterrupt):
                    asyncio.run(_print_reply(llm, asked, params, pieces))
            except (InvalidRequestError, GenerationError) as error:
                print(f"error: {error}", file=sys.stderr)
                continue
            print(flush=True)
            history = [*asked, {"role": "assistant", "content": "".join(pieces)}]


async def _print_reply(llm: "AsyncLLM", messages: list[Message], params: SamplingParams, pieces: list[str]) -> None:
    """Also adds the text to `pieces`, so that an interrupted reply is kept as far as it was seen."""
    with await llm.add_request("chat", await llm.prompts.from_chat(messages), params) as mailbox:
        async for output in mailbox:
            pieces.append(output.outputs[0].text)
            print(pieces[-1], end="", flush=True)
