"""What every protocol's client has in common."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from headrace.bench.clients.session import NO_KEY_SENT, open_session
from headrace.bench.job import Job, Outcome
from headrace.printable import printable

_LONGEST_LINE_BYTES = 1 << 22
_NOT_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)


class ReplyError(Exception):
    """A request has failed. Failures with equal messages are counted together."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))  # it may quote the server


@dataclass(frozen=True)
class Target:
    """A server, and how to ask it."""

    url: str
    backend: str = "openai"
    model: str = ""
    label: str = ""
    endpoint: str = ""  # or else the back end's own
    headers: Mapping[str, str] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # under vLLM's names
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 600.0  # seconds of silence
    insecure: bool = False  # whether any TLS certificate will do


class Client(ABC):
    """Made and closed on the loop that uses it. Its methods raise ReplyError, whatever went wrong on the wire."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    async def models(self) -> list[str]: ...

    @abstractmethod
    async def send(self, job: Job, outcome: Outcome) -> None:
        """Return when the reply is complete, with its text and counts in `outcome`."""

    @abstractmethod
    async def aclose(self) -> None: ...


class HttpClient(Client):
    default_endpoint: ClassVar[str]

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        # No limit, or the pool would cap the concurrency. No reuse, since a server may close a connection as we send.
        self._session = open_session(
            target.headers,
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=not target.insecure),
            timeout=aiohttp.ClientTimeout(sock_connect=target.timeout, sock_read=target.timeout),
            read_bufsize=_LONGEST_LINE_BYTES,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def _ask(self, method: str, path: str) -> Any:
        return decode(b"".join([line async for line in self._lines(method, path)]))

    def _post(self, body: dict[str, Any]) -> AsyncIterator[bytes]:
        path = self.target.endpoint or self.default_endpoint.format(model=quote(self.target.model))
        return self._lines("POST", path, body)

    async def _lines(self, method: str, path: str, body: object = None) -> AsyncIterator[bytes]:
        try:
            async with self._session.request(method, self.target.url + path, json=body) as reply:
                if reply.status != 200:
                    raise self._refusal(reply, await reply.read())
                async for line in reply.content:
                    yield line
        except aiohttp.ServerTimeoutError:
            raise ReplyError(f"the server was silent for {self.target.timeout:g} s (see --timeout)") from None
        except aiohttp.ClientPayloadError:
            raise ReplyError("the connection broke before the reply was complete") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise ReplyError(_brief(str(error).encode()) or type(error).__name__) from None

    def _refusal(self, reply: aiohttp.ClientResponse, body: bytes) -> ReplyError:
        key = self.target.headers.get("authorization", "").rpartition(" ")[2]
        if key and reply.status in (401, 403):  # some servers quote the key that they refuse, and errors are saved
            body = body.replace(key.encode(), b"[key]")
        message = f"HTTP {reply.status}: {_brief(body) or reply.reason}"
        return ReplyError(f"{message} ({NO_KEY_SENT})" if reply.status == 401 and not key else message)


def decode(data: bytes) -> Any:
    """A reply or one event of it. Every protocol here reports a failure under the key "error"."""
    try:
        value = msgspec.json.decode(data)
    except _NOT_JSON:
        raise ReplyError(f"the reply is not JSON: {_brief(data)}") from None
    if isinstance(value, dict) and value.get("error"):
        raise ReplyError(f"the server reported an error: {_brief(data)}")
    return value


def _brief(data: bytes) -> str:
    text = data.decode(errors="replace")
    try:
        error = msgspec.json.decode(data)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except (*_NOT_JSON, LookupError, TypeError):
        pass
    return " ".join(text.split())[:200]
