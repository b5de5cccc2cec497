"""Reads settings from TOML files and from `--set` arguments."""

import os
import tomllib
from collections.abc import Iterable
from typing import Any

from mpvaa_jax.config.settings import SETTINGS, Config
from mpvaa_jax.errors import InputError


def load_config(source: "str | os.PathLike[str] | Config" = "default", **changes: Any) -> Config:
    """Loads a config, and changes some of its settings.

    Args:
        source: The name of a built-in config (such as `default`, `sketch` or `paper`), a `Config`, or a TOML file. A
            file is laid over the config that it names in `extends`, or else over `default`.
        **changes: `seed`, `recipe`, and a table of new values for any section.

    Returns:
        The config.

    Raises:
        InputError: There is no such config, its file is not TOML or extends itself, or a setting is refused.

    Examples:
        >>> mpvaa.load_config("demo", model={"width": 64}).model.width
        64
    """
    if isinstance(source, Config):
        return source.replace(changes)
    return Config.from_file(os.fspath(source), changes)


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses the arguments of `--set`. The keys and values are checked later, by `Config.replace`.

    `assignments` is `section.key=value` strings. A value is TOML, but text needs no quotes and a list no brackets.
    Returns the values by dotted key.

    Examples:
        >>> parse_settings(["model.width=64", "model.views=dem,lab"])
        {'model.width': 64, 'model.views': ['dem', 'lab']}
    """
    settings: dict[str, Any] = {}
    for assignment in assignments:
        if "=" not in assignment:
            raise InputError(f"--set takes section.key=value, not {assignment!r}.")
        key, _, text = assignment.partition("=")
        key = key.strip()
        settings[key] = _parse_value(key, text.strip())
    return settings


def _parse_value(key: str, text: str) -> Any:
    setting = SETTINGS.get(key)
    if setting and setting.is_list:
        items = [item.strip() for item in text.strip("[]").split(",")]
        return [_toml_or_text(item) for item in items if item]
    if setting and setting.holds_text:
        return text.strip("\"'")
    return _toml_or_text(text)


def _toml_or_text(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
