"""Where chat templates run: Jinja's sandbox, which keeps them from Python, with a bound on their time and text."""

import time
from collections.abc import Iterable, Sized
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

T = TypeVar("T")

_MAX_INTEGER_BITS = 4096


class OutOfTimeError(jinja2.TemplateRuntimeError):
    """The template was still running when its time was up."""


class Budget(NamedTuple):
    seconds: float  # of this thread's CPU time, so that a busy machine fails no template
    characters: int  # in any one value


_running: ContextVar[tuple[Budget, float]] = ContextVar("running")  # with its deadline


class Sandbox(ImmutableSandboxedEnvironment):
    """Stops endless loops and recursion, and values that keep growing. It cannot interrupt a single filter."""

    intercepted_binops = frozenset({"*", "**"})

    def load(self, source: str, helpers: dict[str, Any]) -> jinja2.Template:
        self.filters |= {"_within_time": _within_time, "_within_size": _within_size}
        return self.from_string(_AddChecks().visit(self.parse(source)).set_environment(self), helpers)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """One of these can outgrow the memory, so its result is judged before it is made."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise jinja2.TemplateRuntimeError(f"it makes a number of more than {_MAX_INTEGER_BITS} bits")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_size(len(repeated) * times)
        return super().call_binop(context, operator, left, right)

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja joins what a template, a macro or a block writes with this."""
        kept = []
        size = 0
        limit = _running.get()[0].characters
        for piece in pieces:
            kept.append(piece)
            size += len(piece)
            if size > limit:
                _check_size(size)
        return "".join(kept)


def run(template: jinja2.Template, variables: dict[str, Any], budget: Budget) -> str:
    """Render a template that a `Sandbox` has loaded."""
    token = _running.set((budget, time.thread_time() + budget.seconds))
    try:
        return template.render(variables)
    finally:
        _running.reset(token)


class _AddChecks(NodeTransformer):
    """Looks at the clock in every body that can run again, and at the size of every value that can feed back."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.Block):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_within_time"), lineno=node.lineno))
        elif isinstance(node, nodes.Assign) and isinstance(node.node, nodes.Expr):
            node.node = _filtered(node.node, "_within_size")
        elif isinstance(node, nodes.Call):
            node.args = [_filtered(argument, "_within_size") for argument in node.args]
        elif isinstance(node, nodes.Keyword):
            node.value = _filtered(node.value, "_within_size")
        return node


def _filtered(value: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


@jinja2.pass_context  # which keeps Jinja from working a filter out while it compiles
def _within_time(context: Context, _: None) -> None:
    budget, deadline = _running.get()
    if time.thread_time() > deadline:
        raise OutOfTimeError(f"it runs for longer than the limit of {budget.seconds} seconds")


@jinja2.pass_context
def _within_size(context: Context, value: T) -> T:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_size(size: int) -> None:
    limit = _running.get()[0].characters
    if size > limit:
        raise jinja2.TemplateRuntimeError(f"it writes more than the limit of {limit:,} characters")
