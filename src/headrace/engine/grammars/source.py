"""A constraint as the front hands it over: of a known size, but not yet read."""

import msgspec

from headrace.reply_syntax import CallSyntax


class CallRules(msgspec.Struct, frozen=True, array_like=True):
    syntax: CallSyntax
    tools: str = ""  # as JSON: for each name, its `parameters` and whether they are `strict`
    required: bool = False
    single: bool = False


class GrammarSource(msgspec.Struct, frozen=True, array_like=True):
    kind: str  # one of `StructuredOutputsParams`, or "tools" if only calls are constrained
    text: str  # a regular expression or a grammar as it is, and any other kind as JSON
    whitespace_pattern: str | None = None
    think_tags: tuple[str, str] | None = None  # set if the model may think before it answers
    thinking_has_begun: bool = False
    calls: CallRules | None = None
    strict: bool = True  # whether a keyword of its schema that cannot be enforced is an error

    @property
    def field(self) -> str:
        """The request's field that is to blame for an error."""
        return "tools" if self.kind == "tools" else "structured_outputs"


def cannot_constrain(kind: str, problem: str) -> str:
    subject = "these tools" if kind == "tools" else f"this {kind}"
    return f"the output cannot be constrained to {subject}: {problem}"
