"""The bounds that a setting can declare in its annotation, and the limits on new settings."""

import datetime
import math
import re
import zoneinfo
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field

from mpvaa_jax.errors import InputError, unknown

VIEW_NAME = re.compile(r"(?!(?:graph|values|time|forecast|summaries)$)\w[\w-]{0,39}")
"""The five words that it excludes name other parts of the network, as in the ablation `no-time`."""
VIEW_NAME_RULE = (
    "A name has up to 40 small letters, digits, _ or -. It is not graph, values, time, forecast or summaries."
)


def _finite(number: float) -> float:
    if number == math.inf:
        raise ValueError(f"must be finite, not {number}")
    return number


def _rising(edges: tuple[float, ...]) -> tuple[float, ...]:
    if list(edges) != sorted(set(edges)):
        raise ValueError(f"must be in rising order, not {list(edges)}")
    return edges


def _three_shares(shares: tuple[float, ...]) -> tuple[float, ...]:
    adds_up = math.isclose(sum(shares), 1, abs_tol=1e-6)
    if len(shares) != 3 or not adds_up or shares[0] == 0:
        raise ValueError(
            "must be three shares (train, validation, test) that add up to 1, "
            f"with the first above 0, not {list(shares)}"
        )
    return shares


def _distinct_views(views: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(views)) < len(views) or not all(map(VIEW_NAME.fullmatch, views)):
        raise ValueError(f"must name each view once, not {list(views)}")
    return views


def _prefix_rules(rules: tuple[str, ...]) -> tuple[str, ...]:
    for rule in rules:
        prefix, _, view = rule.rpartition("=")
        if not prefix or not VIEW_NAME.fullmatch(view) or view != view.lower():
            raise ValueError(f"must list rules such as medication/=drugs, not {rule!r}. {VIEW_NAME_RULE}")
    if len({rule.rpartition("=")[0].lower() for rule in rules}) < len(rules):
        raise ValueError(f"must name each prefix once, not {list(rules)}")
    return rules


def _known_timezone(name: str) -> str:
    if name:
        try:
            zoneinfo.ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise unknown("data.timezone", name, sorted(zoneinfo.available_timezones())) from None
    return name


def _iso_days(days: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(datetime.date.fromisoformat(day).isoformat() for day in days)
    except ValueError:
        raise ValueError(f"must list dates such as 1900-01-01, not {list(days)}") from None


T = TypeVar("T")
NonNegative = Annotated[T, Field(ge=0), AfterValidator(_finite)]
Positive = Annotated[T, Field(gt=0), AfterValidator(_finite)]
BelowOne = Annotated[NonNegative[float], Field(lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
BinEdges = Annotated[tuple[NonNegative[float], ...], AfterValidator(_rising)]
ThreeShares = Annotated[tuple[NonNegative[float], ...], AfterValidator(_three_shares)]
DistinctViews = Annotated[tuple[str, ...], AfterValidator(_distinct_views)]
PrefixRules = Annotated[tuple[str, ...], AfterValidator(_prefix_rules)]
Days = Annotated[tuple[str, ...], AfterValidator(_iso_days)]
Timezone = Annotated[str, AfterValidator(_known_timezone)]

LIMITS = {
    "data.max_field_bytes": 2_000_000_000,
    "views.lab_bins": 1_000,
    "views.note_window": 1_000,
    "views.max_tokens": 1_048_576,
    "views.vector_components": 1_024,
    "graph.steps": 1_000_000_000,
    "model.width": 65_536,
    "model.layers": 256,
    "model.feedforward": 256,
    "model.window": 1_000_000_000,
    "model.recency": 1_048_576,
    "timeline.window": 4_096,
    "train.epochs": 1_000_000,
    "runtime.workers": 1_000,
    "runtime.rows_per_device": 4_096,
    "runtime.prefetch": 10_000,
    "runtime.hosts": 100_000,
    "eval.bootstraps": 1_000_000,
    "eval.draws": 100_000,
    "eval.seeds": 1_000,
    "eval.baseline_steps": 1_000_000_000,
}
"""The largest value of each setting that sizes an array or a loop. A larger one is a slip of the hand."""


def check_limits(settings: Mapping[str, Any]) -> None:
    """Refuses settings that could only fail once the work had started. A stored run is exempt, so that it opens."""
    for key, limit in LIMITS.items():
        if settings.get(key, 0) > limit:
            raise InputError(f"{key} must be at most {limit:,}, not {settings[key]:,}.")
    if settings.get("data.date_format"):
        _check_date_format(settings["data.date_format"])


def _check_date_format(pattern: str) -> None:
    import pandas as pd  # It is slow to import, and few configs need it.

    try:
        pd.to_datetime(["no date"], format=pattern, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(
            f"data.date_format={pattern} is not a strptime pattern such as %d/%m/%y, nor excel or unix: {error}."
        ) from None
