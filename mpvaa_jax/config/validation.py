"""Has pydantic check settings against their declared types, and words its errors for users."""

import dataclasses
import datetime
import os
from collections.abc import Mapping
from typing import Any, get_args, get_origin, get_type_hints

import pydantic
from typing_extensions import TypedDict

from mpvaa_jax.errors import InputError, unknown

_TYPES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BOUNDS = {"greater_than": "above {gt:g}", "greater_than_equal": "{ge:g} or more", "less_than": "below {lt:,.0f}"}


def _annotations(section: Any, *, with_bounds: bool, prefix: str = "") -> dict[str, Any]:
    """Lists the annotations of a dataclass, and of those inside it, by dotted key."""
    found: dict[str, Any] = {}
    for name, annotation in get_type_hints(section, include_extras=with_bounds).items():
        if dataclasses.is_dataclass(annotation):
            found |= _annotations(annotation, with_bounds=with_bounds, prefix=f"{prefix}{name}.")
        else:
            found[prefix + name] = annotation
    return found


class Schema:
    """The settings that a dataclass of sections declares, by dotted key."""

    def __init__(self, config_class: type) -> None:
        self._types = _annotations(config_class, with_bounds=False)
        bounded = _annotations(config_class, with_bounds=True)
        self._adapter = pydantic.TypeAdapter[Any](TypedDict("Settings", bounded, total=False))  # type: ignore[operator]

    def is_list(self, key: str) -> bool:
        """Says whether a setting holds several values."""
        return get_origin(self._types.get(key)) is tuple

    def item_type(self, key: str) -> Any:
        """Gives the type of a setting's value, or of each of its values."""
        return get_args(self._types[key])[0] if self.is_list(key) else self._types.get(key)

    def validated(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Gives some settings their declared types, or refuses the first that is wrong."""
        plain = {key: self._plain(key, value) for key, value in settings.items()}
        try:
            return self._adapter.validate_python(plain, strict=True)
        except pydantic.ValidationError as error:
            raise self._refusal(error.errors()[0]) from None

    def _plain(self, key: str, value: Any) -> Any:
        if key not in self._types:
            raise unknown("config key", key, self._types)
        if not self.is_list(key):
            return self._plain_item(key, value)
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(self._plain_item(key, item) for item in items)

    def _plain_item(self, key: str, item: Any) -> Any:
        """Lets a NumPy scalar stand for Python's, and a path, a date or a whole number for text."""
        wanted = self.item_type(key)
        if hasattr(item, "item"):
            item = item.item()
        if wanted is str and (isinstance(item, os.PathLike) or type(item) in (int, datetime.date)):
            return str(item)
        # Even in its strict mode, pydantic takes a Decimal or an enum's member for a number.
        if wanted in _TYPES and type(item) not in _TYPES:
            raise InputError(f"{key} must be {_TYPES[wanted]}, not {item!r}.")
        return item

    def _refusal(self, problem: Mapping[str, Any]) -> InputError:
        key = problem["loc"][0]
        given = problem["input"]
        if problem["type"] == "literal_error":
            return unknown(f"value for {key}:", str(given), get_args(self.item_type(key)))
        if problem["type"] == "value_error":
            cause = problem["ctx"]["error"]
            return cause if isinstance(cause, InputError) else InputError(f"{key} {cause}.")
        if problem["type"] in _BOUNDS:
            return InputError(f"{key} must be {_BOUNDS[problem['type']].format(**problem['ctx'])}, not {given!r}.")
        return InputError(f"{key} must be {_TYPES[self.item_type(key)]}, not {given!r}.")
