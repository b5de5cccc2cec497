"""Makes visits and patients from eICU's table of unit stays, which has offsets in minutes and no dates."""

import numpy as np
import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.building.patients import People
from mpvaa_jax.readers.spellings import genders, one_of
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.dates import DAY
from mpvaa_jax.readers.tables.reading import Reading, count_dropped
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.records import categories

MINUTE = 60.0
UNIT_STAY = "patientunitstayid"
_FIRST_DAY = dates.seconds(np.array(["2014-01-01"], "datetime64[D]"))[0]
_DAYS_BETWEEN_STAYS = 365
_REQUIRED = [UNIT_STAY, "patienthealthsystemstayid", "uniquepid", "hospitaladmitoffset", "hospitaldischargeoffset"]
_OPTIONAL = [
    "gender", "age", "hospitalid", "hospitaladmittime24", "hospitaldischargeyear", "hospitaldischargestatus",
    "unitdischargestatus",
]  # fmt: skip
_DIED = {"alive": 0.0, "expired": 1.0}
_ORDER_BY_ID = (
    "eICU does not give the order of {count} hospital stays among their patient's others, so their ids order them. "
    "A history may then hold a later stay. To keep only one of such stays, set data.unordered_stays=drop."
)


def _died(chunk: Chunk, column: str) -> np.ndarray:
    status = one_of(chunk, column, {name: name for name in _DIED}, "Alive or Expired")
    return categories.per_row(status, categories.labels(status).map(_DIED).astype(float), np.nan)


def _time_of_day(chunk: Chunk, column: str) -> np.ndarray:
    """Reads a clock such as 23:36:00 as seconds. A missing one is noon."""
    clock = categories.relabel(chunk.text(column), categories.without_missing)
    parts = categories.labels(clock).str.extract(r"^(\d\d?):(\d\d)(?::\d\d)?$").astype(float)
    seconds = categories.per_row(clock, (60 * parts[0] + parts[1]) * MINUTE, DAY / 2)
    if np.isnan(seconds).any():
        chunk.fail(column, np.isnan(seconds), "is not a time of day, such as 23:36:00.")
    return seconds


def _unit_stays(chunk: Chunk) -> dict[str, object]:
    """Times are seconds from the admission to hospital."""
    admitted = chunk.numbers("hospitaladmitoffset")
    if np.isnan(admitted).any():
        chunk.fail("hospitaladmitoffset", np.isnan(admitted), "is missing, and the stay's times depend on it.")
    return {
        "unit_stay": chunk.required_ids(UNIT_STAY),
        "visit_id": chunk.required_ids("patienthealthsystemstayid"),
        "patient_id": chunk.required_ids("uniquepid"),
        "hospital": chunk.ids("hospitalid"),
        "gender": genders(chunk, "gender"),
        "age": chunk.bounds("age") + categories.matches(chunk.text("age"), "^>"),
        "year": chunk.numbers("hospitaldischargeyear"),
        "clock": _time_of_day(chunk, "hospitaladmittime24"),
        "died": np.fmax(_died(chunk, "hospitaldischargestatus"), _died(chunk, "unitdischargestatus")),
        "entered_unit": -admitted * MINUTE,
        "discharged": (chunk.numbers("hospitaldischargeoffset") - admitted) * MINUTE,
    }


def _in_order(stays: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """Orders each person's stays by death, year and age, and then by id or not at all."""
    known = ["patient_id", "is_fatal", "year", "age"]
    stays = stays.assign(is_fatal=stays.died == 1, digits=stays.visit_id.str.len())
    stays = stays.sort_values([*known, "digits", "visit_id"], ignore_index=True)
    is_unordered = stays.duplicated(known) | (stays.duplicated(known[:3]) & stays.age.isna())
    is_unordered |= stays.duplicated(known[:2]) & stays.year.isna()
    if reading.options.unordered_stays == "drop":
        count_dropped(reading, "patient", "hospital stay of unknown order", is_unordered)
        return stays[~is_unordered].reset_index(drop=True)
    reading.findings.counted[_ORDER_BY_ID] += int(is_unordered.sum())
    return stays


def read_stays(table: Table) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Puts each person's hospital stays on made-up dates, a year apart.

    Returns the visits, and by unit stay its patient_id, its visit_id and the time that its offsets count from.
    """
    units = table.frame(_unit_stays, _REQUIRED, _OPTIONAL).drop_duplicates()
    repeated = units.unit_stay[units.unit_stay.duplicated()]
    if len(repeated):
        raise InputError(f"Unit stay {repeated.iloc[0]!r} has two rows that disagree in the patient table.")
    facts = dict.fromkeys(["hospital", "gender", "age", "year", "clock"], "first")
    facts |= {"died": "max", "entered_unit": "min", "discharged": "max"}
    stays = _in_order(units.groupby(["patient_id", "visit_id"], as_index=False).agg(facts), table.reading)

    days = np.ceil(stays.discharged.fillna(0).clip(0) / DAY) + _DAYS_BETWEEN_STAYS
    admitted = _FIRST_DAY + (days.groupby(stays.patient_id).cumsum() - days) * DAY + stays.clock
    # A few units admit a patient before the hospital does.
    visits = stays.assign(start=admitted + stays.entered_unit.clip(upper=0), end=admitted + stays.discharged)
    visits = visits.assign(start_is_day=False, end_is_day=False, type="inpatient")
    units = units.merge(stays[["patient_id", "visit_id"]].assign(admitted=admitted)).set_index("unit_stay")
    return visits, units[["patient_id", "visit_id"]].assign(time=units.admitted + units.entered_unit)


def people_of(visits: pd.DataFrame) -> People:
    """Follows each person in hospital only, since the time between stays is not known."""
    by_patient = visits.groupby("patient_id")
    hospitals = visits[["patient_id", "hospital"]].dropna().drop_duplicates().groupby("patient_id").hospital
    rows = pd.DataFrame({"observed_from": by_patient.start.min(), "observed_until": by_patient.end.last(skipna=False)})
    rows = rows.assign(birth=np.nan, hospital=hospitals.agg("|".join)).reset_index()
    gaps = visits[["patient_id"]].assign(start=visits.end, end=by_patient.start.shift(-1)).dropna()
    return People("patient", rows, gaps=gaps)
