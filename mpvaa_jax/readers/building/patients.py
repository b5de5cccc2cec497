"""What a reader knows of the patients: who they are, how early their records can be, and when they died."""

import dataclasses
import functools

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.dates import DAY, LAST_MOMENT_OF_DAY, is_midnight
from mpvaa_jax.readers.tables.reading import Reading, count_dropped
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.units import PLAUSIBLE
from mpvaa_jax.records import categories
from mpvaa_jax.records.schema import table_of

_VISITS_AFTER_DEATH = (
    "{count} patients have a visit that starts after their death. It is no case, next visit or "
    "readmission. If the deaths are what is wrong, set data.trust_deaths=false."
)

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


def settle_deaths(
    visits: pd.DataFrame, recorded: pd.DataFrame | None, reading: Reading, by_date_alone: Bool[np.ndarray, " visits"]
) -> tuple[pd.Series, pd.Series]:
    """Takes each patient's first death that no later visit contradicts, or else their last.

    `recorded` has patient_id, time and is_day of each recorded death, if the format has them. Returns whether the
    patient died in each visit, and each dead patient's time of death by id.
    """
    last_start = visits.groupby("patient_id").start.max()

    def contradicted(deaths: pd.Series) -> np.ndarray:
        return deaths.to_numpy() < last_start.reindex(deaths.index).to_numpy()

    by_date = pd.Series([], pd.Index([], dtype="string"), float)
    whole_days = by_date
    if recorded is not None:
        count_dropped(reading, "deaths", "no date", recorded.time.isna())
        recorded = recorded.dropna().astype({"patient_id": "string"}).set_index("patient_id")
        is_day = recorded.is_day.to_numpy(bool) | is_midnight(recorded.time.to_numpy())
        by_date = recorded.time + is_day * LAST_MOMENT_OF_DAY
        whole_days = by_date[is_day]
        standing = by_date[~contradicted(by_date)].groupby("patient_id").min()
        by_date = standing.combine_first(by_date.groupby("patient_id").max())
    by_flag = visits[visits.died].set_index("patient_id").end
    deaths = pd.concat([by_flag, by_date])

    if reading.options.trust_deaths:
        reading.findings.counted[_VISITS_AFTER_DEATH] += deaths.index[contradicted(deaths)].nunique()
    else:
        deaths = deaths[~contradicted(deaths)]
    death = deaths.groupby(level=0).min()
    death_at_visit = visits.patient_id.map(death).astype(float)
    is_day = (visits.patient_id.map(whole_days.groupby(level=0).min()).astype(float) == death_at_visit).to_numpy()
    day_of_death = (death_at_visit // DAY * DAY).mask(is_day, np.round(death_at_visit - LAST_MOMENT_OF_DAY))
    died = (visits.died & (visits.end >= death_at_visit)) | (by_date_alone & (day_of_death <= visits.end))
    return died, death


def distinct_patients(patients: pd.DataFrame) -> pd.DataFrame:
    """Drops the exact copies among the rows of a table of patients, and refuses two rows that disagree."""
    patients = patients.drop_duplicates(ignore_index=True)
    repeated = patients.patient_id[patients.patient_id.duplicated()]
    if len(repeated):
        raise InputError(f"Patient {repeated.iloc[0]!r} has two rows that disagree in the table of patients.")
    return patients


def join_patients(visits: pd.DataFrame, patients: pd.DataFrame, table: Table) -> pd.DataFrame:
    """Adds each patient's columns to their visits. A visit whose patient is not listed stays, and is counted."""
    unknown = ~categories.is_in(visits.patient_id, patients.patient_id)
    count_dropped(table.reading, table.name, "unknown patient (age and gender only)", unknown)
    return visits.merge(patients, on="patient_id", how="left")


@dataclasses.dataclass(frozen=True)
class People:
    """What a reader knows of the patients before it reads their events.

    Attributes:
        table: The name of the table that lists them.
        rows: patient_id and any other columns of `Cohort.patients` but death. `earliest_birth` may bound a guessed one.
        deaths: patient_id, time and is_day of each recorded death.
        gaps: The breaks in their follow-up, as in `Cohort.gaps`.
        needs_records: Whether a patient who has neither a visit nor an event is left out.
    """

    table: str = "patients"
    rows: pd.DataFrame = dataclasses.field(default_factory=functools.partial(table_of, "patients"))
    deaths: pd.DataFrame | None = None
    gaps: pd.DataFrame = dataclasses.field(default_factory=functools.partial(table_of, "gaps"))
    needs_records: bool = True
