"""The grammar of arguments that are written key by key. llguidance compiles a schema only to JSON."""

import re
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from headrace.engine.grammars.lark import ANY_TEXT, Lark, either, quoted
from headrace.reply_syntax import Pairs
from headrace.schema_branches import Branch, Schema, branches, listed_values, patterns_of, properties_of, type_of

_FREE_KEY = r"/[\w.-]+/"
_END_ANCHOR = re.compile(r"(?<!\\)(\\\\)*\$\Z")  # a last `$` that no backslash escapes
_PYTHON_STRING = r"""/'([^'\\]|\\['"\\nrt])*'/"""
_PYTHON_WORDS = {True: "True", False: "False", None: "None"}

# Dates, times, addresses and ids come as patterns already.
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[a-z][a-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&()*+,;=%-]+",
}
_NOT_ENFORCED = {"object": ("maxProperties", "minProperties"), "array": ("prefixItems",)}


class PairGrammar:
    """For one tool. `leave_out` is told each keyword that the grammar does not enforce."""

    def __init__(self, lark: Lark, pairs: Pairs, root: Schema, name: str, leave_out: Callable[[str], None]) -> None:
        self._lark = lark
        self._pairs = pairs
        self._root = root
        self._name = name
        self._leave_out = leave_out
        self._values: dict[str, str] = {}  # the rule for each schema, which ends recursion

    def arguments(self) -> str:
        objects = [branch for branch in branches(self._root, self._root) if branch.type == "object"]
        return either(self._members(branch.schema) for branch in objects)

    def _members(self, schema: Schema) -> str:
        """Built from the last key backwards, since only the first one that is written has no separator."""
        self._note(Branch("object", schema))
        lark = self._lark
        separator = lark.part(self._pairs.separator)
        required = schema.get("required", [])
        declared: Schema = {key: {} for key in required} | properties_of(schema)
        keys = list(dict.fromkeys([*properties_of(schema), *required]))
        if self._pairs.values == "quoted":
            keys.sort(key=str.lower)  # as the template shows them

        as_first = after_another = '""'
        if other := self._other_pair(schema, keys):
            after_another = lark.rule(f"({separator} {other})*")
            as_first = lark.rule(f"({other} {after_another})?")
        for key in reversed(keys):
            if declared[key] is False:
                continue
            pair = self._pair(quoted(key), declared[key])
            if key in required:
                as_first = lark.rule(f"{pair} {after_another}")
                after_another = lark.rule(f"{separator} {pair} {after_another}")
            else:
                as_first = lark.rule(f"{pair} {after_another} | {as_first}")
                after_another = lark.rule(f"({separator} {pair})? {after_another}")
        return as_first

    def _other_pair(self, schema: Schema, declared: list[str]) -> str | None:
        """A pair whose key the schema does not name, if there may be one."""
        undeclared = f"{_FREE_KEY} & ~{either(map(quoted, declared))}" if declared else _FREE_KEY
        patterns = schema.get("patternProperties", {})
        values = schema.get("additionalProperties", True)
        pairs = []
        for pattern, value in patterns.items():
            if value is not False and (key := self._regex(pattern, "patternProperties")):
                pairs.append(self._pair(self._lark.terminal(f"{undeclared} & {key}"), value))
        if values is not False and not pairs:
            pairs.append(self._pair(self._lark.terminal(undeclared), values))
        return either(pairs) if pairs else None

    def _pair(self, key: str, schema: object) -> str:
        lark = self._lark
        return lark.rule(
            f"{lark.part(self._pairs.before_key)} {key} {lark.part(self._pairs.after_key)} {self._value(schema)}"
        )

    def _value(self, schema: object) -> str:
        """With what ends it."""
        identity = quoted(schema)
        if identity not in self._values:
            name = self._values[identity] = f"{self._name}_{len(self._values)}"
            self._lark.define(name, either(map(self._branch, branches(schema, self._root))))
        return self._values[identity]

    def _branch(self, branch: Branch) -> str:
        if branch.type == "string":
            return self._string(branch.schema)
        if self._pairs.values == "quoted" and branch.type in ("object", "array"):
            return self._nested(branch)
        forms = [self._json(branch)]
        if branch.type in ("boolean", "null"):
            values = listed_values(branch.schema) or list(_PYTHON_WORDS)
            forms += [quoted(_PYTHON_WORDS[value]) for value in values if type_of(value) == branch.type]
        return f"{either(forms)} {self._lark.part(self._pairs.after_value)}"

    def _json(self, branch: Branch) -> str:
        """The value's schema stands alone, so its references have to lead into a copy of the tool's."""
        schema = branch.schema | {"type": branch.type}
        if patterns := patterns_of(schema):
            schema["allOf"] = [{"pattern": pattern} for pattern in patterns]
        text = quoted(schema | {"x-guidance": self._root.get("x-guidance", {})})
        if '"$ref": "#' in text:
            text = quoted({"allOf": [schema], "$defs": {"root": self._root}, "x-guidance": self._root["x-guidance"]})
            text = text.replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self._lark.rule(f"%json {text}")

    def _nested(self, branch: Branch) -> str:
        schema = branch.schema
        if listed_values(schema) is not None:
            self._leave_out("enum")
        if branch.type == "object":
            return f'"{{" {self._members(schema)} "}}"'
        self._note(branch)
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value({} if "prefixItems" in schema else schema.get("items"))
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({self._lark.part(self._pairs.separator)} {item}){count}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, schema: Schema) -> str:
        lark = self._lark
        values = listed_values(schema)
        if self._pairs.values == "python":
            conditions = self._conditions(schema, values)
            unescaped = " & ".join([r"/[^'\\]*/", *conditions])
            single_quoted = lark.terminal(f'"\'" ({unescaped}) "\'"') if conditions else _PYTHON_STRING
            return either([self._json(Branch("string", schema)), single_quoted])

        opening = lark.part(self._pairs.quote)
        ending = self._pairs.quote or self._pairs.after_value
        marker = ending.strip()
        conditions = self._conditions(schema, values)
        if not conditions and not lark.tokens_in(marker):
            space_after = ending.rpartition(marker)[2]
            return f"{opening} {lark.up_to(marker)} {lark.part(space_after)}"
        text = " & ".join([ANY_TEXT, *conditions, f"~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})"])
        if lark.tokens_in(marker):
            return f"{opening} {lark.terminal(text)} {lark.part(ending)}"
        # The lexer never goes back, so the text and what ends it have to be one word.
        whole = lark.terminal(f"({text}) {quoted(ending.rstrip())}")
        return f"{opening} {whole} {lark.part(ending.rpartition(marker)[2])}"

    def _conditions(self, schema: Schema, values: list[Any] | None) -> list[str]:
        if values is not None:
            return [either(quoted(value) for value in values if isinstance(value, str))]
        conditions = []
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        conditions += filter(None, (self._regex(pattern, "pattern") for pattern in patterns_of(schema)))
        if schema.get("format") in _FORMATS:
            conditions.append(f"/{regex_to_lark(_FORMATS[schema['format']])}/")
        elif "format" in schema:
            self._leave_out("format")
        return conditions

    def _regex(self, pattern: str, keyword: str) -> str | None:
        """A schema's pattern may match anywhere, unless it is anchored."""
        end = "$" if _END_ANCHOR.search(pattern) else ""
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if end else "(?s:.*)"
        inner = regex_to_lark(pattern.removeprefix("^").removesuffix(end))
        regex = f"/{before}({inner}){after}/"
        if LLMatcher.validate_grammar(f"start: {regex}"):
            self._leave_out(keyword)
            return None
        return regex

    def _note(self, branch: Branch) -> None:
        for keyword in _NOT_ENFORCED[branch.type]:
            if keyword in branch.schema:
                self._leave_out(keyword)
