"""The grammar of a whole reply: any thought, then free text or the answer, and tool calls in the model's syntax."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from headrace.engine.grammars.lark import ANY_TEXT, Lark, either, quoted
from headrace.engine.grammars.pairs import PairGrammar
from headrace.engine.grammars.source import CallRules, GrammarSource
from headrace.reply_syntax import CHANNEL, CONSTRAIN, END, MESSAGE, START, CallSyntax, spellings
from headrace.schema_branches import Schema

ANSWER = "answer"  # the name of the grammar that holds the request's own constraint

Prepare = Callable[[Schema, bool], Schema]  # from a schema, and whether it is strict, to what llguidance takes
LeaveOut = Callable[[str, bool], None]  # likewise, for a keyword that is not enforced

_NEWLINE = r"/\n?/"
_GAP = r"/\n{0,2}/"
_MENTION = r"/[ ,.:;?!)`'\x22]/"  # after an opening in a thought, this shows that no call is meant
_JSON_WORD = re.compile(r'"[^"]*"|[:,] |\S')


class ReplyGrammar:
    def __init__(
        self, source: GrammarSource, token_ids: Mapping[str, int], prepare: Prepare, leave_out: LeaveOut
    ) -> None:
        self._source = source
        self._lark = Lark(token_ids)
        self._prepare = prepare
        self._leave_out = leave_out
        self._arguments: dict[str, str] = {}  # the rule for each tool's

    def text(self) -> str:
        rules = self._source.calls
        if rules and rules.tools:
            for name, tool in json.loads(rules.tools).items():
                self._arguments[name] = self._arguments_of(tool, rules.syntax)
        if rules and rules.syntax.channels:
            return self._lark.text(self._messages(rules))
        body = self._body(rules) if rules else f"@{ANSWER}"
        return self._lark.text(self._with_thought(body, rules))

    def _arguments_of(self, tool: dict[str, Any], syntax: CallSyntax) -> str:
        schema = self._prepare({"type": "object", **tool["parameters"]}, tool["strict"])
        if syntax.pairs is None:
            return self._lark.rule(f"%json {quoted(schema)}")  # alone, so that its `$ref`s keep their meaning

        def leave_out(keyword: str) -> None:
            self._leave_out(keyword, tool["strict"])

        return PairGrammar(self._lark, syntax.pairs, schema, f"value_{len(self._arguments)}", leave_out).arguments()

    def _with_thought(self, body: str, rules: CallRules | None) -> str:
        if self._source.think_tags is None:
            return body
        lark = self._lark
        opening, closing = self._source.think_tags
        ends = [f"{lark.up_to(closing)} {_GAP} {body}"]
        pieces = [self._token(closing, rules.syntax.opening if rules else "")]
        if rules:
            call_opening = lark.up_to(rules.syntax.opening)
            calls = f"{call_opening} {self._calls(rules)}"
            mention = either([_MENTION, lark.literal(rules.syntax.closing)]) if rules.syntax.closing else _MENTION
            pieces += [f"{call_opening} {mention}", calls]
            ends.append(f"{calls} {_GAP}")  # the thought is never closed
            if self._source.kind == "tools" and not rules.required:
                ends.append(ANY_TEXT)
        thought = lark.rule(f"{_any_number(pieces)} {either(ends)}")
        if self._source.thinking_has_begun:
            return thought
        return f"{lark.up_to(opening, before=_NEWLINE)} {thought} | {body}"

    def _body(self, rules: CallRules) -> str:
        lark = self._lark
        syntax = rules.syntax
        if self._source.kind == "tools" and not rules.required:
            return lark.rule(self._free_text_with_calls(rules))
        block = lark.rule(f"{lark.literal(syntax.opening)} {self._calls(rules)}")
        first = either([block, self._calls(rules, self._heads_as_json(syntax))]) if syntax.unmarked else block
        calls = first if rules.single else f"{first} ({lark.part(syntax.gap)} {block})*"
        return lark.rule(calls if rules.required else f"@{ANSWER} | {calls}")

    def _free_text_with_calls(self, rules: CallRules) -> str:
        lark = self._lark
        syntax = rules.syntax
        tags = self._source.think_tags
        token = self._token(syntax.opening, tags[0] if tags else "")
        block = lark.rule(f"{lark.up_to(syntax.opening)} {self._calls(rules)}")
        if rules.single:
            text = f"{_any_number([token])} ({ANY_TEXT} | {block})"
        else:
            text = f"{_any_number([token, block])} {ANY_TEXT}"
        if not syntax.unmarked:
            return text
        heads = {}
        for name in self._arguments:
            spelled = either(map(quoted, spellings(syntax.before_name + name + syntax.after_name)))
            heads[name] = lark.rule(rf"/\s*/ {spelled}", "[lazy]")
        return f"{text} | {self._calls(rules, heads)}"

    def _calls(self, rules: CallRules, first_heads: Mapping[str, str] | None = None) -> str:
        """What follows one opening. `first_heads` replace the first call's text up to its arguments."""
        lark = self._lark
        syntax = rules.syntax
        after_name = lark.part(syntax.after_name)
        if syntax.id_marker:
            after_name = f"({lark.literal(syntax.id_marker)} /[A-Za-z0-9]{{9}}/)? {after_name}"
        named = either(f"{quoted(name)} {after_name} {arguments}" for name, arguments in self._arguments.items())
        ending = lark.part(syntax.after_arguments)
        first = call = lark.rule(f"{lark.part(syntax.before_name)} {named} {ending}")
        if first_heads:
            first = f"{either(f'{first_heads[name]} {rule}' for name, rule in self._arguments.items())} {ending}"
        more = f"({lark.part(syntax.separator)} {call})*" if syntax.separator and not rules.single else ""
        return lark.rule(f"{lark.part(syntax.lead)} {first} {more} {lark.part(syntax.closing)}")

    def _heads_as_json(self, syntax: CallSyntax) -> dict[str, str]:
        """In the words that JSON has: the lexer never goes back, and the answer may begin as a call does."""
        heads = {}
        for name in self._arguments:
            texts = spellings(syntax.before_name + name + syntax.after_name)
            heads[name] = either(" ".join(map(quoted, _JSON_WORD.findall(text))) for text in texts)
        return heads

    def _messages(self, rules: CallRules) -> str:
        """Harmony: thoughts and remarks, and then the answer or one call."""
        lark = self._lark
        channel = lark.literal(CHANNEL)
        message = lark.literal(MESSAGE)
        json_type = f'(" "? {lark.literal(CONSTRAIN)} "json" | " " "json")?'
        aside = '"analysis"' if self._source.kind != "tools" else '("analysis" | "commentary")'
        earlier = f"{channel} {aside} {message} {lark.up_to(END)} {lark.literal(START + 'assistant')}"
        last = []
        if not rules.required:
            answer = ANY_TEXT if self._source.kind == "tools" else f"@{ANSWER}"
            last.append(f'{channel} "final" {json_type} {message} {answer}')
        if self._arguments:
            recipient = quoted(rules.syntax.opening)
            calls_channel = f'{channel} ("commentary" | "analysis")'
            for before, after in ((recipient, calls_channel), (f"{calls_channel} {recipient}", "")):
                rest = f"{after} {json_type} {message}"
                named = either(f"{quoted(name)} {rest} {rule}" for name, rule in self._arguments.items())
                last.append(f"{before} {named}")
        return f"({earlier})* {either(last)}"

    def _token(self, *but: str) -> str:
        """Free text up to a token that no text matches, other than those of some markers."""
        barred = {token for marker in but for token in self._lark.tokens_in(marker)}
        ids = sorted(number for token, number in self._lark.token_ids.items() if token not in barred)
        return f"{ANY_TEXT} <[{_ranges(ids)}]>" if ids else ""


def _any_number(alternatives: list[str]) -> str:
    given = [each for each in alternatives if each]
    return f"{either(given)}*" if given else ""


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
