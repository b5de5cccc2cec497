"""Reads settings from TOML files and from `--set` arguments."""

import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mpvaa_jax.config.settings import Config, flatten, laid_over, new_config, schema
from mpvaa_jax.errors import InputError, unknown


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
    return new_config(laid_over(_read_file(os.fspath(source)), flatten(changes)))


def _find_file(source: str, relative_to: Path) -> Path:
    package = Path(__file__).parent.parent
    # The built-in configs are inside the package in a wheel, and beside it in a checkout.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    built_in = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    path = built_in.get(source) or (relative_to / source).resolve()
    if path.is_file():
        return path
    if source.endswith(".toml"):
        raise InputError(f"The config file {source} does not exist.")
    raise unknown("config", source, built_in)


def _read_file(source: str, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Reads a file's settings by dotted key, over those of the files that it extends."""
    path = _find_file(source, extended_by[-1].parent if extended_by else Path())
    if path in extended_by:
        raise InputError(f"The config {source} extends itself.")
    try:
        settings = flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source} is not valid TOML: {error}") from None
    base = settings.pop("extends", "default")
    if not base and "recipe" not in settings:
        raise InputError(f'{source} extends no config and has no recipe. Write extends = "default" or "paper".')
    inherited = _read_file(str(base), (*extended_by, path)) if base else {}
    return laid_over(inherited, settings)


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses the arguments of `--set`, in which a value is TOML, but text needs no quotes and a list no brackets.

    Examples:
        >>> parse_settings(["model.width=64", "model.views=dem,lab"])
        {'model.width': 64, 'model.views': ['dem', 'lab']}
    """
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, sign, text = (part.strip() for part in assignment.partition("="))
        if not sign:
            raise InputError(f"--set takes section.key=value, not {assignment!r}.")
        settings[key] = _parse_value(key, text)
    return settings


def _parse_value(key: str, text: str) -> Any:
    if schema().is_list(key):
        items = [item.strip() for item in text.strip("[]").split(",")]
        return [_toml_or_text(item) for item in items if item]
    if schema().item_type(key) is str:
        return text.strip("\"'")
    return _toml_or_text(text)


def _toml_or_text(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
