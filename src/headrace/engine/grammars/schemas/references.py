"""Resolves a schema's `$ref`s, within the schema alone."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from headrace.engine.grammars.schemas.vocabulary import Schema

_ROOT_URI = "https://schema.invalid/"  # only a base for relative ids; nothing is ever fetched


class References:
    """Where each `$ref` of one document leads."""

    def __init__(self, root: Schema) -> None:
        self._by_uri: dict[str, Any] = {_ROOT_URI: root}
        self._bases: dict[int, str] = {}
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self._index(root, _ROOT_URI)

    def target_of(self, schema: Schema) -> Any:
        reference = schema["$ref"]
        uri = _join(self._bases[id(schema)], reference)
        document, pointer = urldefrag(uri)
        try:
            if pointer and not pointer.startswith("/"):
                return self._by_uri[uri]
            target = self._by_uri[document]
            for step in unquote(pointer).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {reference!r} leads to nothing in the schema") from None
        return target

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(own_id := value.get(self._id_keyword), str):
                uri = _join(base, own_id).removesuffix("#")
                self._by_uri.setdefault(uri, value)
                base = urldefrag(uri).url
            if isinstance(anchor := value.get("$anchor"), str):
                self._by_uri.setdefault(f"{base}#{anchor}", value)
            self._bases[id(value)] = base
            value = list(value.values())
        if isinstance(value, list):
            for child in value:
                self._index(child, base)


def _join(base: str, reference: str) -> str:
    """`urljoin` drops a base such as a URN."""
    return base + reference if reference.startswith("#") else urljoin(base, reference)
