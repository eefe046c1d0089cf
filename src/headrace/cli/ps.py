"""List the models that a server has loaded."""

import argparse
import asyncio
from datetime import datetime, timezone

import aiohttp
import msgspec

from headrace.backends.cpu.memory_plan import size_text
from headrace.bench.clients.address import base_url, request_headers
from headrace.bench.clients.session import open_session
from headrace.cli.columns import print_columns
from headrace.errors import HeadraceError
from headrace.printable import printable

_TIMEOUT = aiohttp.ClientTimeout(total=30)
_YEAR_SECONDS = 365 * 86400


class _Loaded(msgspec.Struct):
    name: str
    size: int
    expires_at: datetime
    size_vram: int = 0
    context_length: int = 0


class _Listing(msgspec.Struct):
    models: list[_Loaded]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", metavar="URL", help="default: %(default)s")
    parser.add_argument("--api-key", metavar="KEY", help="default: $OPENAI_API_KEY, if URL is $OPENAI_BASE_URL")


def run(args: argparse.Namespace) -> None:
    url = base_url(args.url)
    listing = asyncio.run(_ask(url, request_headers(url, args.api_key)))
    rows = [
        (
            model.name.removesuffix(":latest"),
            size_text(model.size),
            "GPU" if model.size_vram else "CPU",
            str(model.context_length),
            _until(model.expires_at),
        )
        for model in listing.models
    ]
    print_columns(("NAME", "MEMORY", "PROCESSOR", "CONTEXT", "UNTIL"), rows)


async def _ask(url: str, headers: dict[str, str]) -> _Listing:
    try:
        async with open_session(headers, timeout=_TIMEOUT) as http, http.get(f"{url}/api/ps") as reply:
            if reply.status == 401:
                raise HeadraceError(f"{url} needs a valid --api-key")
            reply.raise_for_status()
            return msgspec.json.decode(await reply.read(), type=_Listing)
    except (aiohttp.ClientError, asyncio.TimeoutError, msgspec.DecodeError) as error:
        raise HeadraceError(f"{url} does not list its models: {printable(str(error)) or 'no answer'}") from None


def _until(expiry: datetime) -> str:
    seconds = (expiry.astimezone(timezone.utc) - datetime.now(timezone.utc)).total_seconds()
    if seconds > _YEAR_SECONDS:
        return "its room is needed"
    if seconds >= 120:
        return f"{seconds / 60:.0f} minutes from now"
    return f"{max(seconds, 0):.0f} seconds from now"
