"""Risks as users ask for them and get them: durations in words, and a table."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.embedding.coverage import Coverage
from mpvaa_jax.embedding.pieces import Piece, join_in_memory
from mpvaa_jax.embedding.requests import Request, Requests
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.tables.dates import HOUR, YEAR
from mpvaa_jax.views.cuts import is_after_death
from mpvaa_jax.views.vocabulary import Vocabulary

_DURATION = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([hdy])\s*")
HOURS_IN = {"hours": 1.0, "days": 24.0, "weeks": 168.0, "months": YEAR / HOUR / 12, "years": YEAR / HOUR}
_UNITS = {"h": "hours", "d": "days", "y": "years"}


def listed(names: str | Sequence[str], what: str) -> list[str]:
    """Makes a list of one name or several, and refuses none or a repeat."""
    names = list(names) if pd.api.types.is_list_like(names) else [names]  # type: ignore[list-item]
    if not names:
        raise InputError(f"Give at least one {what}.")
    repeated = [name for place, name in enumerate(names) if name in names[:place]]
    if repeated:
        raise InputError(f"The {what} {repeated[0]!r} is given twice.")
    return names


def amount_and_unit(duration: str) -> tuple[float, str]:
    """Reads a duration as a number and one of `HOURS_IN`."""
    parts = _DURATION.fullmatch(duration.lower()) if isinstance(duration, str) else None
    if not parts or not float(parts[1]):
        raise InputError(f"A duration is a number above 0 with h, d or y, such as '24h' or '5y', not {duration!r}.")
    return float(parts[1]), _UNITS[parts[2]]


def duration_in_words(amount: float, unit: str) -> str:
    """Writes a duration in its own unit, or in years if it is within a day of some.

    Examples:
        >>> duration_in_words(1826, "days"), duration_in_words(1, "hours"), duration_in_words(1200, "")
        ('5 years', '1 hour', '1,200 units of time')
    """
    years = amount * HOURS_IN.get(unit, 0) / HOURS_IN["years"]
    if round(years) and abs(years - round(years)) * HOURS_IN["years"] <= HOURS_IN["days"]:
        amount = round(years)
        unit = "years"
    return f"{amount:,g} {(unit.removesuffix('s') if amount == 1 else unit) or 'units of time'}"


def hours_of(duration: str) -> float:
    """Reads a duration.

    Examples:
        >>> hours_of("36h"), hours_of("1.5d"), hours_of("1y")
        (36.0, 36.0, 8766.0)
    """
    amount, unit = amount_and_unit(duration)
    return amount * HOURS_IN[unit]


def risk_table(
    risks_of: Callable[[Request], Float[np.ndarray, "histories events durations"]],
    vocabulary: Vocabulary,
    requests: Requests,
    events: list[str],
    durations: list[str],
    *,
    allow_unknown: bool,
) -> pd.DataFrame:
    """Does the work of `Model.risk`, a shard at a time."""
    coverage = Coverage(vocabulary)
    too_late = 0

    def piece(request: Request) -> Piece:
        nonlocal too_late
        encoded, cuts, ids, places = request
        if not encoded.cohort.dated:
            raise InputError("Risks need dates, and these visits have only an order.")
        too_late += int(is_after_death(encoded.cohort, cuts).sum())
        return Piece(places, ids, risks_of(request).reshape(len(cuts), -1))

    pieces: Iterator[Piece] = map(piece, coverage.counting(requests.of_host()))
    risks, ids = join_in_memory(pieces, len(requests))
    coverage.check(allow_unknown=allow_unknown)
    empty = np.isnan(risks[:, 0]).sum()
    if empty:
        warn(f"{empty:,} of {len(risks):,} risks are NaN, because the model can read nothing of the patient by then.")
    if too_late:
        warn(f"{too_late:,} of {len(risks):,} rows are after the patient's death. Their risks suppose that they lived.")
    columns = pd.MultiIndex.from_product([events, durations], names=["event", "duration"])
    return pd.DataFrame(risks, ids, columns if len(durations) > 1 else columns.droplevel("duration"))
