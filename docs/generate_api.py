"""Writes api.md from the public signatures and docstrings."""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import demo_optax
from demo_optax import domino, nn

PATH = Path(__file__).with_name("api.md")


def signature(name: str, item: Any) -> str | None:
    """As the source has it, without annotations. Plain records have none."""
    node = ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]
    if isinstance(node, ast.ClassDef):
        node = next((n for n in node.body if getattr(n, "name", "") == "__init__"), None)
    if node is None:
        return None
    node.args.args = [arg for arg in node.args.args if arg.arg != "self"]
    for arg in (*node.args.args, *node.args.kwonlyargs):
        arg.annotation = None
    return textwrap.fill(f"{name}({ast.unparse(node.args)})", 96, subsequent_indent="    ")


def section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Examples":
        return f"```pycon\n{body}\n```\n"
    if title in ("Args", "Attributes"):
        return re.sub(r"(?m)^(\w+):", r"- `\1`:", body).replace("\n    ", "\n  ") + "\n"
    return f"{title}: {body}\n"


def entry(name: str, item: Any) -> str:
    text = re.sub(r"(?m)^(\w+):\n((?:    .*\n)+)", section, inspect.getdoc(item) + "\n")
    header = signature(name, item)
    members = [
        f"- `.{signature(key, value) if inspect.isfunction(value) else key}`: {value.__doc__}\n"
        for key, value in (vars(item).items() if inspect.isclass(item) else ())
        if not key.startswith("_") and (inspect.isfunction(value) or isinstance(value, property))
    ]
    code = f"```text\n{header}\n```\n\n" if header else ""
    return f"### `{name}`\n\n{code}{text}{''.join(members)}"


def render() -> str:
    parts = ["# API\n\nGenerated from the docstrings by `python docs/generate_api.py`.\n"]
    for module in (demo_optax, domino, nn):
        parts.append(f"## `{module.__name__}`\n\n{inspect.getdoc(module)}\n")
        items = {name: getattr(module, name) for name in module.__all__}
        parts += [entry(name, item) for name, item in items.items() if not inspect.ismodule(item)]
    return "\n".join(parts)


if __name__ == "__main__":
    PATH.write_text(render(), encoding="utf-8")
