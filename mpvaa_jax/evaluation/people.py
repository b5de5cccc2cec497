"""Who some cases are: their age and sex, the groups that those make, and a summary for a report."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.readers.tables import dates
from mpvaa_jax.records import Cohort
from mpvaa_jax.views.cuts import Cuts, patients_of

_SEX_GROUPS = ("female", "male", "sex unknown")
_AGE_EDGES = (40, 65, 80)
_AGE_GROUPS = ("age under 40", "age 40 to 64", "age 65 to 79", "age 80 and over", "age unknown")


def people_at(cohort: Cohort, cuts: Cuts) -> pd.DataFrame:
    """Gives each case's `patient_id`, `age`, `sex` and `time`. A birth comes before the age at the latest visit."""
    visits = cohort.visits.reindex(cuts.visit).reset_index(drop=True)
    patients = cohort.patients.iloc[patients_of(cohort, cuts)].reset_index(drop=True)
    time = np.where(np.isfinite(cuts.time) & cohort.dated, cuts.time, np.nan)
    of_visit, of_patient = (
        table.gender.astype(object).map({"F": "female", "M": "male"}).astype("string") for table in (visits, patients)
    )
    columns = {"age": ((time - patients.birth) / dates.YEAR).fillna(visits.age), "time": time}
    return patients[["patient_id"]].assign(sex=of_visit.fillna(of_patient).fillna("sex unknown"), **columns)


def sex_and_age_groups(people: pd.DataFrame) -> dict[str, Bool[np.ndarray, " cases"]]:
    """Says which cases are in each group."""
    band = np.where(people.age.isna(), len(_AGE_GROUPS) - 1, np.searchsorted(_AGE_EDGES, people.age, side="right"))
    groups = {name: (people.sex == name).to_numpy(bool) for name in _SEX_GROUPS}
    return groups | {name: band == number for number, name in enumerate(_AGE_GROUPS)}


def describe_people(people: pd.DataFrame) -> dict[str, Any]:
    """Gives the number of `patients`, and whichever are known of their ages' quartiles, their sex, and the years."""
    described: dict[str, Any] = {"patients": people.patient_id.nunique()}
    if people.age.notna().any():
        described["ages"] = np.nanpercentile(people.age, [25, 50, 75]).astype(int).tolist()
    if (people.sex != "sex unknown").any():
        described["sex"] = {name: round(float((people.sex == name).mean()), 4) for name in _SEX_GROUPS}
    if people.time.notna().any():
        years = dates.timestamps(people.time.agg(["min", "max"]).to_numpy()).astype("datetime64[Y]")
        described["years"] = years.astype(str).tolist()
    return described
