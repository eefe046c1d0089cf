"""What a template's source says, without running it."""

from collections.abc import Iterator
from typing import NamedTuple

from jinja2 import nodes


class TemplateWords(NamedTuple):
    constants: list[str]  # its strings, and the text between its tags
    attributes: set[str]  # as in `message.name`
    roles: set[str]  # the strings that it compares a role with


def read_words(template: nodes.Template) -> TemplateWords:
    constants = [*_strings(template), *(node.data for node in template.find_all(nodes.TemplateData))]
    attributes = {node.attr for node in template.find_all(nodes.Getattr)}
    roles = set()
    for comparison in template.find_all(nodes.Compare):
        if _names_role(comparison):
            roles |= {word for operand in comparison.ops for word in _strings(operand) if word.isidentifier()}
    return TemplateWords(constants, attributes, roles - {"role"})


def _strings(parent: nodes.Node) -> Iterator[str]:
    return (node.value for node in parent.find_all(nodes.Const) if isinstance(node.value, str))


def _names_role(comparison: nodes.Compare) -> bool:
    """As in `role == ...`, `message.role == ...` and `message['role'] | lower in ...`."""
    subject = nodes.Output([comparison.expr])  # `find_all` looks only below a node
    names = [node.name for node in subject.find_all(nodes.Name)]
    attributes = [node.attr for node in subject.find_all(nodes.Getattr)]
    return "role" in (*names, *attributes, *_strings(subject))
