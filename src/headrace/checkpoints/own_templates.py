"""Chat templates for the checkpoints whose makers write prompts with code, and so publish none."""

from pathlib import Path


def own_template(name: str, **flags: bool) -> str:
    """One of those in `templates`. The `flags` that are true are set for it."""
    source = (Path(__file__).parent / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return "".join(f"{{%- set {flag} = true -%}}" for flag, is_set in flags.items() if is_set) + source
