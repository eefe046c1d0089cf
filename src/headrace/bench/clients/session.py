"""An HTTP session whose headers reach no server but the one that was named."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urljoin

import aiohttp

from headrace.bench.clients.address import origin

NO_KEY_SENT = "no key was sent: give --api-key, since OPENAI_API_KEY goes only to OpenAI or to OPENAI_BASE_URL"


def open_session(headers: Mapping[str, str], **options: Any) -> aiohttp.ClientSession:
    """aiohttp takes `authorization` off a request that is redirected elsewhere, but a key may be in any header."""
    if not headers:
        return aiohttp.ClientSession(**options)
    guard = aiohttp.TraceConfig()
    guard.on_request_redirect.append(_stay_with_the_server)
    return aiohttp.ClientSession(headers=headers, trace_configs=[guard], **options)


async def _stay_with_the_server(_session: object, _context: object, step: aiohttp.TraceRequestRedirectParams) -> None:
    location = step.response.headers.get("location") or step.response.headers.get("uri", "")
    try:
        stays = origin(urljoin(str(step.url), location)) == origin(str(step.url))
    except ValueError:
        stays = False
    if not stays:
        step.response.close()
        raise aiohttp.ClientError(f"the server redirects to {location[:100]}, where no key or header is sent on")
