"""Reads the TOML file of a config, and those that it extends."""

import tomllib
from pathlib import Path
from typing import Any

from mpvaa_jax.config.keys import flatten, with_exact_epochs
from mpvaa_jax.errors import InputError, unknown

_HISTORY_TWINS = {"default": "sketch", "demo": "sketch-demo", "tpu": "sketch-tpu"}
"""For each built-in config of the timeline network, the one that does the same job with the history network."""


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


def _history_twin(path: Path) -> Path:
    built_in = _built_in_files()
    twins = {built_in[name].resolve(): built_in[twin] for name, twin in _HISTORY_TWINS.items()}
    return twins.get(path.resolve(), path)


def read_settings(source: str, *, twins: bool = False, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Reads a file's settings, over those of the files that it extends.

    Args:
        source: The name of a built-in config, or a TOML file.
        twins: Whether to read `sketch`, `sketch-demo` and `sketch-tpu` in place of `default`, `demo` and `tpu`.
        extended_by: The files that led here, to which `source` is relative.

    Returns:
        The values by dotted key, unchecked.

    Raises:
        InputError: There is no such config, or its file is not TOML or extends itself.
    """
    folder = extended_by[-1].parent if extended_by else Path()
    path = _find_file(source, folder)
    if twins:
        path = _history_twin(path)
    if path in extended_by:
        raise InputError(f"The config {source} extends itself.")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source} is not valid TOML: {error}") from None
    values = flatten(tables)
    base = values.pop("extends", "default")
    inherited = read_settings(str(base), twins=twins, extended_by=(*extended_by, path)) if base else {}
    return inherited | with_exact_epochs(values)
