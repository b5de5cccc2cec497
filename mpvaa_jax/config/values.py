"""The bounds that a setting can declare, and the conversion of a value to its declared type.

pydantic does the checking. This module widens what it accepts, and words its errors for users.
"""

import datetime
import functools
import math
import os
import typing
import zoneinfo
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import AfterValidator, Field

from mpvaa_jax.errors import InputError, unknown

T = TypeVar("T")
_SEED_LIMIT = 2**31
_TYPE_WORDS = {"integer": "a whole number", "number": "a number", "boolean": "true or false", "string": "text"}
"""What an error calls each type of JSON Schema."""
_BELOW_RANGE = ("greater_than", "greater_than_equal", "finite_number")
"""pydantic's names for a number that is too low, or is not finite."""


def _check_rising(edges: tuple[float, ...]) -> tuple[float, ...]:
    if list(edges) != sorted(set(edges)):
        raise ValueError(f"must be in rising order, not {list(edges)}")
    return edges


def _check_three_shares(shares: tuple[float, ...]) -> tuple[float, ...]:
    adds_up = math.isclose(sum(shares), 1, abs_tol=1e-6)
    if len(shares) != 3 or not adds_up or shares[0] == 0:
        raise ValueError(
            "must be three shares (train, validation, test) that add up to 1, "
            f"with the first above 0, not {list(shares)}"
        )
    return shares


def _check_distinct_views(views: tuple[str, ...]) -> tuple[str, ...]:
    if not views or len(set(views)) < len(views):
        raise ValueError(f"must name at least one view, each once, not {list(views)}")
    return views


def _check_timezone(name: str) -> str:
    if name:
        try:
            zoneinfo.ZoneInfo(name)
        except (KeyError, ValueError):
            raise unknown("data.timezone", name, zoneinfo.available_timezones()) from None
    return name


def _check_days(days: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(datetime.date.fromisoformat(day).isoformat() for day in days)
    except ValueError:
        raise ValueError(f"must list dates such as 1900-01-01, not {list(days)}") from None


NonNegative = Annotated[T, Field(ge=0)]
Positive = Annotated[T, Field(gt=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=_SEED_LIMIT)]
BinEdges = Annotated[tuple[NonNegative[float], ...], AfterValidator(_check_rising)]
ThreeShares = Annotated[tuple[NonNegative[float], ...], AfterValidator(_check_three_shares)]
DistinctViews = Annotated[tuple[T, ...], AfterValidator(_check_distinct_views)]
Days = Annotated[tuple[str, ...], AfterValidator(_check_days)]
Timezone = Annotated[str, AfterValidator(_check_timezone)]


@dataclass(frozen=True)
class Setting:
    """The declaration of one setting.

    Attributes:
        key: Its dotted key, which errors name.
        annotation: Its field's annotation, with the bounds.

    Examples:
        >>> shots = Setting("eval.shots", tuple[Positive[int], ...])
        >>> shots.convert(np.int64(8))
        (8,)
        >>> shots.convert([8, 0])
        Traceback (most recent call last):
        mpvaa_jax.errors.InputError: eval.shots must be above 0, not 0.
    """

    key: str
    annotation: Any

    @functools.cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        return pydantic.TypeAdapter(self.annotation, config=pydantic.ConfigDict(allow_inf_nan=False))

    @functools.cached_property
    def _schema(self) -> dict[str, Any]:
        """The declared type, bounds and choices, as JSON Schema."""
        return self._adapter.json_schema()

    @property
    def _item_schema(self) -> dict[str, Any]:
        """The schema of each item of a list, or of the setting itself if it is not one."""
        return self._schema.get("items", self._schema)

    @property
    def is_list(self) -> bool:
        """Whether it holds several values."""
        return self._schema["type"] == "array"

    @property
    def holds_text(self) -> bool:
        """Whether it, or each of its items, is free text and not one of a few choices."""
        return self._item_schema["type"] == "string" and "enum" not in self._item_schema

    @property
    def _has_bounds(self) -> bool:
        """Whether the annotation says more than a type, about the setting or about its items."""
        parts = (self.annotation, *typing.get_args(self.annotation))
        return any(typing.get_origin(part) is Annotated for part in parts)

    def convert(self, value: Any) -> Any:
        """Gives a value the declared type.

        `value` is a value of that type. A NumPy scalar may stand for Python's, a whole number for a float, a path, a
        date or a whole number for text, and a lone value for a list.
        """
        if self.is_list:
            items = value if isinstance(value, list | tuple) else [value]
            value = tuple(self._plain_item(item) for item in items)
        else:
            value = self._plain_item(value)
        return self._validate(value, strict=True)

    def check_bounds(self, value: Any) -> None:
        """Checks a value that was put straight into a section, where it is kept with whatever type it has."""
        if self._has_bounds:
            # Any kind of number or sequence will do, but text must not be read as a number.
            self._validate(value, strict=isinstance(value, str))

    def _validate(self, value: Any, *, strict: bool) -> Any:
        try:
            return self._adapter.validate_python(value, strict=strict)
        except pydantic.ValidationError as error:
            raise self._refusal(error.errors()[0]) from None

    def _plain_item(self, item: Any) -> Any:
        """Turns one item into a type that JSON has, or refuses it."""
        if hasattr(item, "item"):  # A NumPy or JAX scalar.
            item = item.item()
        if self.holds_text and (isinstance(item, os.PathLike) or type(item) in (int, datetime.date)):
            return str(item)
        # Even in its strict mode, pydantic takes a Decimal or an enum's member for a number.
        if type(item) not in (int, float, bool, str) and "enum" not in self._item_schema:
            raise self._refusal({"type": "wrong_type", "input": item})
        return item

    def _refusal(self, problem: Mapping[str, Any]) -> InputError:
        """Words one of pydantic's errors."""
        given = problem["input"]
        if problem["type"] == "literal_error":
            return unknown(f"value for {self.key}:", str(given), self._item_schema["enum"])
        if problem["type"] == "value_error":
            cause = problem["ctx"]["error"]
            return cause if isinstance(cause, InputError) else InputError(f"{self.key} {cause}.")
        return InputError(f"{self.key} must be {self._requirement(problem['type'])}, not {given!r}.")

    def _requirement(self, problem_type: str) -> str:
        """Completes "It must be ..." for a value that had this problem."""
        if problem_type in _BELOW_RANGE:
            return "above 0" if "exclusiveMinimum" in self._item_schema else "0 or more"
        if problem_type == "less_than":
            limit = self._item_schema["exclusiveMaximum"]
            return "below 2**31" if limit == _SEED_LIMIT else f"below {limit:g}"
        return _TYPE_WORDS[self._item_schema["type"]]


def settings_of(section: type, prefix: str) -> dict[str, Setting]:
    """Lists the settings that a dataclass declares.

    Returns each field's declaration, by dotted key.
    """
    annotations = typing.get_type_hints(section, include_extras=True)
    return {prefix + name: Setting(prefix + name, annotation) for name, annotation in annotations.items()}
