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
from mpvaa_jax.readers.tables.dates import DAY, HOUR, YEAR
from mpvaa_jax.views.cuts import is_after_death
from mpvaa_jax.views.vocabulary import Vocabulary

_DURATION = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([hdy])\s*")
_SECONDS = {"h": HOUR, "d": DAY, "y": YEAR}


def listed(names: str | Sequence[str], what: str) -> list[str]:
    """Makes a list of one name or several, and refuses none or a repeat."""
    names = list(names) if pd.api.types.is_list_like(names) else [names]  # type: ignore[list-item]
    if not names:
        raise InputError(f"Give at least one {what}.")
    repeated = [name for place, name in enumerate(names) if name in names[:place]]
    if repeated:
        raise InputError(f"The {what} {repeated[0]!r} is given twice.")
    return names


def hours_of(duration: str) -> float:
    """Reads a duration.

    Examples:
        >>> hours_of("36h"), hours_of("1.5d"), hours_of("1y")
        (36.0, 36.0, 8766.0)
    """
    parts = _DURATION.fullmatch(duration.lower()) if isinstance(duration, str) else None
    if not parts or not float(parts[1]):
        raise InputError(f"A duration is a number above 0 with h, d or y, such as '24h' or '5y', not {duration!r}.")
    return float(parts[1]) * _SECONDS[parts[2]] / HOUR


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
