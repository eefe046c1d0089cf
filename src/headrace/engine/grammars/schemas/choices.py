"""`oneOf`, which is `anyOf` where no value can fit two branches."""

from itertools import combinations, product
from typing import Any

from headrace.engine.grammars.schemas.document import Document, kinds, listed_values
from headrace.engine.grammars.schemas.vocabulary import LeaveOut, Schema

_DEEPEST_TAG = 3  # levels of objects in which a difference is looked for


def require_tags(schema: Schema, document: Document) -> None:
    """A key that has fixed values in every branch tells them apart only if it is written, default or not.

    This changes the branches in place, since llguidance takes no keyword beside a recursive `$ref`.
    """
    objects = [leaf for leaf in _leaves(schema.get("oneOf", []), document) if "properties" in leaf]
    for key in objects[0]["properties"] if len(objects) > 1 else []:
        values = [document.alternatives(leaf["properties"].get(key, True)) for leaf in objects]
        if all(value and None not in map(listed_values, value) for value in values):
            for leaf in objects:
                leaf["required"] = list(dict.fromkeys([*leaf.get("required", []), key]))


def rewrite_one_of(schema: Schema, document: Document, leave_out: LeaveOut) -> Schema:
    rest = dict(schema)
    branches = rest.pop("oneOf")
    shared = {keyword: rest[keyword] for keyword in ("type", "required") if keyword in rest}
    spread = [document.alternatives(shared | {"anyOf": [branch]}) for branch in branches]
    if not all(_exclude(first, second, document, _DEEPEST_TAG) for first, second in combinations(spread, 2)):
        leave_out("oneOf")
    if "anyOf" in rest:
        return rest | {"allOf": [*rest.get("allOf", []), {"anyOf": branches}]}
    return rest | {"anyOf": branches}


def _leaves(branches: list[Any], document: Document) -> list[Schema]:
    """The branches, what they refer to, and the branches of those."""
    found: dict[int, Schema] = {}
    waiting = list(branches)
    while waiting:
        branch = waiting.pop()
        if isinstance(branch, dict) and id(branch) not in found:
            found[id(branch)] = branch
            waiting += branch.get("oneOf", []) + branch.get("anyOf", [])
            if "$ref" in branch:
                waiting.append(document.target_of(branch))
    return list(found.values())


def _exclude(firsts: list[Schema], seconds: list[Schema], document: Document, depth: int) -> bool:
    return all(_differ(first, second, document, depth) for first, second in product(firsts, seconds))


def _differ(first: Schema, second: Schema, document: Document, depth: int) -> bool:
    """Whether it is plain that no value fits both."""
    common = kinds(first) & kinds(second)
    if not common:
        return True
    first_values = listed_values(first)
    second_values = listed_values(second)
    if first_values is not None and second_values is not None:
        return not any(value in second_values for value in first_values)
    if common != {"object"} or not depth:
        return False
    for key in dict.fromkeys([*first.get("required", []), *second.get("required", [])]):
        first_value = document.alternatives(_value_schema(first, key))
        second_value = document.alternatives(_value_schema(second, key))
        if _exclude(first_value, second_value, document, depth - 1):
            return True
    return False


def _value_schema(schema: Schema, key: str) -> Any:
    other = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(key, other)
