"""Writes docs/api.md from the docstrings of the names in docs/api.toml. `make reference` runs it."""

import functools
import importlib
import inspect
import logging
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).with_name("api.md")
PUBLIC = tomllib.loads(PAGE.with_suffix(".toml").read_text())
INTRODUCTION = """# API reference

This page lists every public name, and `make reference` makes it from the docstrings.
[Python API](python.md) shows the names at work. The examples assume `import mpvaa_jax as mpvaa`,
the imports of their own module, and small records and a small run in the README's folders.
"""
Kind = griffe.DocstringSectionKind


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _section_lines(section: griffe.DocstringSection) -> Iterator[str]:
    if section.kind is Kind.text:
        yield section.value
    elif section.kind in (Kind.parameters, Kind.attributes):
        yield "Arguments:\n" if section.kind is Kind.parameters else "Attributes:\n"
        yield from (f"- `{entry.name}`: {_one_line(entry.description)}" for entry in section.value)
    elif section.kind is Kind.raises:
        yield "Raises:\n"
        yield from (f"- `{entry.annotation}`: {_one_line(entry.description)}" for entry in section.value)
    elif section.kind in (Kind.returns, Kind.yields):
        yield f"{section.kind.value.capitalize()}: {_one_line(section.value[0].description)}"
    elif section.kind is Kind.examples:
        for kind, text in section.value:
            yield f"```pycon\n{text}\n```" if kind is Kind.examples else text
    else:
        raise ValueError(f"The reference cannot show a section of the kind {section.kind.value}.")


def _description(docstring: str) -> str:
    sections = griffe.parse_google(griffe.Docstring(docstring), returns_multiple_items=False, returns_named_value=False)
    return "\n\n".join("\n".join(_section_lines(section)) for section in sections)


def _signature(function: Any) -> str:
    """The parameters without their types. Only plain defaults are shown, since others print differently by version."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        is_plain = parameter.default is parameter.empty or isinstance(
            parameter.default, int | float | str | tuple | None
        )
        parameters.append(parameter.replace(annotation=parameter.empty, default=parameter.default if is_plain else ...))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _members(name: str, source: griffe.Class, kind: type, members: list[str]) -> Iterator[str]:
    """Describes some fields, properties and methods of a class."""
    for member in (source.all_members[member] for member in members):
        signature = _signature(getattr(kind, member.name)) if member.is_function else ""
        yield f"#### `{name}.{member.name}{signature}`\n\n{_description(member.docstring.value)}"


@functools.cache
def _sources() -> Any:
    return griffe.load("mpvaa_jax", search_paths=[PAGE.parent.parent], allow_inspection=False)


def _entry(name: str, value: Any, members: list[str]) -> Iterator[str]:
    if not callable(value):
        yield f"### `{name}`\n\nIt is `{value!r}`."
        return
    source = _sources()[f"{value.__module__}.{value.__name__}".removeprefix("mpvaa_jax.")]
    signature = "" if inspect.isclass(value) else _signature(value)
    yield f"### `{name}{signature}`\n\n{_description(source.docstring.value)}"
    if inspect.isclass(value):
        yield from _members(name, source, value, members)


def reference() -> str:
    """Makes the page's Markdown."""
    # The types are in the signatures, and griffe would warn that the docstrings lack them.
    logging.getLogger("griffe").setLevel(logging.ERROR)
    blocks = [INTRODUCTION.strip()]
    for package, names in PUBLIC.items():
        module = importlib.import_module(package)
        blocks.append(f"## `{package}`")
        for name, members in names.items():
            blocks.extend(_entry(name, getattr(module, name), members))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
