"""Reads the TOML file of a config, and those that it extends."""

import tomllib
from pathlib import Path
from typing import Any

from mpvaa_jax.config.keys import flatten, laid_over
from mpvaa_jax.errors import InputError, unknown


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


def read_settings(source: str, *, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Reads a file's settings, over those of the files that it extends.

    Returns the values by dotted key, unchecked.
    """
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
    inherited = read_settings(str(base), extended_by=(*extended_by, path)) if base else {}
    return laid_over(inherited, values)
