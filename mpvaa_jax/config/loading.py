"""Reads settings from TOML files and from `--set` arguments."""

import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mpvaa_jax.config.settings import SETTINGS, Config, flatten, with_exact_epochs
from mpvaa_jax.errors import InputError, unknown


def load_config(source: "str | os.PathLike[str] | Config" = "default", **changes: Any) -> Config:
    """Loads a config, and changes some of its settings.

    Args:
        source: The name of a built-in config (`default`, `paper`, `demo` or `tpu`), a `Config`, or a TOML file. A
            file is laid over the config that it names in `extends`, or else over `default`.
        **changes: `seed`, and a table of new values for any section.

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
    from_files = _read_with_bases(os.fspath(source), extended_by=())
    return Config().replace(from_files).replace(changes)


def _built_in_files() -> dict[str, Path]:
    """Finds the built-in configs, which are inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parent.parent
    folder = package / "configs"
    if not folder.is_dir():
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _find_file(source: str, relative_to: Path) -> Path:
    built_in = _built_in_files()
    path = built_in.get(source) or (relative_to / source).resolve()
    if path.is_file():
        return path
    if source.endswith(".toml"):
        raise InputError(f"The config file {source} does not exist.")
    raise unknown("config", source, built_in)


def _read_with_bases(source: str, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    """Reads a file's settings by dotted key, over those of the files that it extends."""
    folder = extended_by[-1].parent if extended_by else Path()
    path = _find_file(source, folder)
    if path in extended_by:
        raise InputError(f"The config {source} extends itself.")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source} is not valid TOML: {error}") from None
    values = flatten(tables)
    base = values.pop("extends", "default")
    inherited = _read_with_bases(str(base), (*extended_by, path)) if base else {}
    return inherited | with_exact_epochs(values)


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses the arguments of `--set`. The keys and values are checked later, by `Config.replace`.

    Args:
        assignments: `section.key=value` strings. A value is TOML, but text needs no quotes and a list no brackets.

    Returns:
        The values by dotted key.

    Raises:
        InputError: An assignment has no `=`.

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
