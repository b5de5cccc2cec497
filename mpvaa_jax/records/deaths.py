"""Settles when each patient died, and which visit they died in."""

import numpy as np
import pandas as pd

from mpvaa_jax.records.dropped import count_dropped
from mpvaa_jax.records.tables.dates import DAY, LAST_MOMENT_OF_DAY, is_midnight
from mpvaa_jax.records.tables.reading import Reading

_VISITS_AFTER_DEATH = (
    "{count} patients have a visit that starts after their death. It is no case, next visit or "
    "readmission. If the deaths are what is wrong, set data.trust_deaths=false."
)


def settle_deaths(
    visits: pd.DataFrame, recorded: pd.DataFrame | None, reading: Reading, by_date_alone: pd.Series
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
