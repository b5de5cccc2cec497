"""Settles when each patient died, and which visit they died in."""

import numpy as np
import pandas as pd

from mpvaa_jax.records.tables.dates import DAY, is_midnight
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.timing import LAST_MOMENT_OF_DAY

_VISITS_AFTER_DEATH = (
    "{count} patients have a visit that starts after their death. It is no case, next visit or "
    "readmission. If the deaths are what is wrong, set data.trust_deaths=false."
)


def settle_deaths(
    visits: pd.DataFrame, recorded: pd.DataFrame | None, reading: Reading, *, flagged: bool
) -> tuple[pd.Series, dict[str, float]]:
    """Takes each patient's first death that no later visit contradicts, or else their last.

    Args:
        visits: The usable visits, with patient_id, start, end and died.
        recorded: patient_id and time of each recorded death, if the format has them. Midnight stands for a whole day.
        reading: The reading that is under way.
        flagged: Whether the format marks the visit that a patient died in. Otherwise the date decides.

    Returns:
        Whether the patient died in each visit, and each dead patient's time of death by id.
    """
    last_start = visits.groupby("patient_id").start.max()

    def contradicted(deaths: pd.Series) -> np.ndarray:
        return deaths.to_numpy() < last_start.reindex(deaths.index).to_numpy()

    by_date = pd.Series([], pd.Index([], dtype="string"), float)
    if recorded is not None:
        by_date = recorded.dropna().astype({"patient_id": "string"}).set_index("patient_id").time
        by_date = by_date.mask(is_midnight(by_date.to_numpy()), by_date + LAST_MOMENT_OF_DAY)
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
    if flagged:
        return visits.died & (visits.end >= death_at_visit), death.to_dict()
    return death_at_visit // DAY <= visits.end // DAY, death.to_dict()
