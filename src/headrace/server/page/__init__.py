"""The page for browsers, as one reply: its policy lets it run its own script and style, and load nothing."""

import hashlib
from base64 import b64encode
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse

_SCRIPTS = ("common.js", "plots.js", "figures.js", "trial.js", "main.js")


@cache
def page() -> HTMLResponse:
    style = _read("page.css")
    script = "".join(map(_read, _SCRIPTS))
    html = _read("index.html")
    html = html.replace("<!-- style -->", f"<style>{style}</style>")
    html = html.replace("<!-- script -->", f'<script type="module">{script}</script>')
    policy = [
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "connect-src 'self'",
        "img-src data:",  # the icon
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # no text can be parsed as HTML
    ]
    headers = {
        "content-security-policy": "; ".join(policy),
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",
        "vary": "Accept",
    }
    return HTMLResponse(html, headers=headers)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{b64encode(digest).decode()}'"
