"""Says how early a patient's records can be. A time before that only stands for an unknown one."""

import numpy as np
import pandas as pd

from mpvaa_jax.records.tables import dates
from mpvaa_jax.records.units import PLAUSIBLE

_GUESSED_DAYS = (1, 15)
"""The days of the month that are given to a birth of which only the year or the month is known."""
_AGE_BAND_YEARS = 10
_CAPPED_AGE = 85
"""An age from here on may stand for any higher one."""
_AGES_DISAGREE_YEARS = 20


def earliest_by_birth(born: pd.Series) -> pd.Series:
    """Allows for a birth that is a guess, and for an admission on the day before it.

    Examples:
        >>> born = pd.Series(dates.seconds(np.array(["1971-07-01", "1970-01-05"], "datetime64[D]")))
        >>> (earliest_by_birth(born) / dates.DAY).tolist()
        [364.0, 3.0]
    """
    stamps = dates.timestamps(born.to_numpy(float))
    is_guess = pd.DatetimeIndex(stamps).day.isin(_GUESSED_DAYS)
    earliest = np.where(is_guess, stamps.astype("datetime64[Y]"), stamps.astype("datetime64[D]"))
    return pd.Series(dates.seconds(earliest) - dates.DAY, born.index)


def earliest_by_age(visits: pd.DataFrame) -> pd.Series:
    """Does the same for records without births, from ages, which may be in bands.

    `visits` has patient_id, start and age.
    """
    youngest, oldest = PLAUSIBLE["age"]
    age = visits.age.where(visits.age.between(youngest, oldest))
    born = visits.start - (age + _AGE_BAND_YEARS).mask(age >= _CAPPED_AGE, oldest) * dates.YEAR
    # A visit whose own start is a stand-in says nothing of the birth.
    latest = born.groupby(visits.patient_id).transform("max")
    is_believed = visits.start >= latest - _AGES_DISAGREE_YEARS * dates.YEAR
    return born[is_believed].groupby(visits.patient_id).min()
