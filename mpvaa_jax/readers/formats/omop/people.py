"""Reads OMOP's people, with their visits, deaths and follow-up, and the times that all of its tables share."""

import dataclasses

import numpy as np
import pandas as pd

from mpvaa_jax.readers.building.builder import Builder
from mpvaa_jax.readers.building.patients import People, distinct_patients, join_patients
from mpvaa_jax.readers.building.visits import LAST_SECOND_OF_DAY
from mpvaa_jax.readers.formats.omop import concepts
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.chunks import Chunk, When
from mpvaa_jax.readers.tables.folder import Folder
from mpvaa_jax.readers.tables.reading import Reading, count_dropped
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.tables.zones import ZONES
from mpvaa_jax.readers.visit_types import visit_types
from mpvaa_jax.records import categories

_DISCHARGED_TO = ("discharged_to", "discharge_to")
"""How the names of those columns start in versions 5.4 and 5.3."""
_SAYS_DIED = r"^(?:patient )?(?:died|dead|deceased|expired|dead/expired)$"
_SAYS_STILL_THERE = r"^still (?:a )?patient"


def nonzero_ids(chunk: Chunk, column: str) -> pd.Categorical:
    """Reads ids in which 0 stands for a missing one."""
    return categories.relabel(chunk.ids(column), lambda ids: ids.mask(ids == concepts.NO_CONCEPT))


def _datetimes(chunk: Chunk, stem: str, reading: Reading) -> When:
    """Reads `<stem>_datetime`, without the values that come before the row's own `<stem>_date`."""
    exact = chunk.when(f"{stem}_datetime")
    too_soon = ~np.isnan(exact.time)
    if too_soon.any():
        too_soon = chunk.days(f"{stem}_datetime") < chunk.days(f"{stem}_date")
    count_dropped(reading, chunk.table, f"{stem}_datetime before {stem}_date (the clock only)", too_soon)
    return exact.without(too_soon)


def read_when(chunk: Chunk, stem: str, reading: Reading) -> When:
    """Reads `<stem>_datetime`, and where that is of no use, `<stem>_date`. A day gets the clock in `<stem>_time`."""
    when = _datetimes(chunk, stem, reading)
    is_missing = np.isnan(when.time)
    if is_missing.any():
        for column, day_column in zip(when, chunk.where(is_missing).when(f"{stem}_date"), strict=True):
            column[is_missing] = day_column
    if f"{stem}_time" in chunk:
        written = chunk.text(f"{stem}_time", only=when.is_day | dates.is_midnight(when.time))
        clock = categories.per_row(written, dates.times_of_day(categories.labels(written)), np.nan)
        has_clock = clock > 0
        if has_clock.any():
            reading.findings.see(ZONES, ["local"])
        return When(when.time + np.nan_to_num(clock), when.is_day & ~has_clock, when.may_be_exact & ~has_clock)
    return when


def start_builder(folder: Folder) -> Builder:
    """Reads the visits, with each patient's gender, age and death."""
    patients = distinct_patients(_read_patients(folder.require("person")))
    table = folder.require("visit_occurrence")
    visits = join_patients(_read_visits(table), patients[["patient_id", "gender", "birth"]], table)
    age = (visits.start - visits.birth) / dates.YEAR
    # A guessed day of birth can fall after a newborn's first visits.
    visits["age"] = age.mask(age.between(-1, 0), 0)

    deaths = patients[["patient_id", "time", "is_day"]].dropna()
    death_table = folder.find("death")
    if death_table:
        listed = _read_deaths(death_table)
        is_known = categories.is_in(listed.patient_id, pd.concat([patients.patient_id, visits.patient_id]))
        count_dropped(folder.reading, death_table.name, "unknown patient", ~is_known)
        deaths = pd.concat([deaths, listed[is_known]])
    people = People("person", patients[["patient_id", "gender", "birth"]], deaths)
    periods = folder.find("observation_period")
    return Builder(folder.reading, table.name, visits, _with_follow_up(people, periods) if periods else people)


def _with_follow_up(people: People, table: Table) -> People:
    """Follows each person from their first period of observation to their last, but for the days between two."""
    start_column = "observation_period_start_date"
    end_column = "observation_period_end_date"

    def convert(chunk: Chunk) -> dict[str, object]:
        start = chunk.when(start_column).time
        end = chunk.when(end_column).time // dates.DAY * dates.DAY + dates.LAST_MOMENT_OF_DAY
        return {"patient_id": chunk.ids("person_id"), "start": start // dates.DAY * dates.DAY, "end": end}

    periods = table.frame(convert, ["person_id", start_column, end_column])
    periods["end"] = periods.end.fillna(np.inf)  # Such a period is still under way.
    is_listed = categories.is_in(periods.patient_id, people.rows.patient_id)
    is_usable = is_listed & (periods.start <= periods.end)
    count_dropped(table.reading, table.name, "unknown patient", ~is_listed)
    count_dropped(table.reading, table.name, "no start, or an end before it", is_listed & ~is_usable)
    periods = periods[is_usable].sort_values(["patient_id", "start"])
    by_patient = periods.groupby("patient_id")
    covered_until = by_patient.end.cummax().groupby(periods.patient_id).shift()
    gaps = periods.assign(start=covered_until, end=periods.start)
    observed = by_patient.agg(observed_from=("start", "min"), observed_until=("end", "max")).replace(np.inf, np.nan)
    rows = people.rows.join(observed, on="patient_id")
    return dataclasses.replace(people, rows=rows, gaps=gaps[gaps.end - gaps.start >= dates.DAY])


def _read_patients(table: Table) -> pd.DataFrame:
    def convert(chunk: Chunk) -> dict[str, object]:
        birth = pd.DataFrame({unit: chunk.numbers(f"{unit}_of_birth") for unit in ("year", "month", "day")})
        # A birth known only by its year is put in the middle of it.
        birthday = dates.seconds(pd.to_datetime(birth.fillna({"month": 7, "day": 1}), errors="coerce"))
        exact = chunk.times("birth_datetime")
        is_wrong = np.isnan(exact) | (np.abs(exact - birthday) > dates.YEAR)
        gender = chunk.ids("gender_concept_id")
        message = "These gender concepts are read as unknown: {values}. Map them to 8507 or 8532 in the person table."
        table.reading.note_odd(message, gender[~gender.isin(list(concepts.GENDERS)) & ~gender.isna()])
        death = read_when(chunk, "death", table.reading)
        return {
            "patient_id": chunk.required_ids("person_id"),
            "gender": categories.relabel(gender, lambda ids: ids.map(concepts.GENDERS)),
            "birth": np.where(is_wrong, birthday, exact),
            "time": death.time,
            "is_day": death.is_day,
        }

    optional = ["gender_concept_id", "month_of_birth", "day_of_birth", "birth_datetime", "death_datetime", "death_date"]
    return table.frame(convert, ["person_id", "year_of_birth"], optional)


def _read_visits(table: Table) -> pd.DataFrame:
    def convert(chunk: Chunk) -> dict[str, object]:
        start = read_when(chunk, "visit_start", table.reading)
        end, end_is_day, _ = _datetimes(chunk, "visit_end", table.reading)
        if "visit_end_date" not in chunk and "visit_end_datetime" not in chunk:
            end, end_is_day, _ = start
        elif np.isnan(end).any():
            end[np.isnan(end)] = chunk.where(np.isnan(end)).when("visit_end_date").time + LAST_SECOND_OF_DAY

        died = np.zeros(len(chunk), bool)
        is_under_way = chunk.ids("visit_type_concept_id").isin([concepts.STILL_PATIENT])
        for stem in _DISCHARGED_TO:
            place = chunk.ids(f"{stem}_concept_id")
            written = chunk.text(f"{stem}_source_value")
            died |= place.isin([concepts.DIED]) | categories.matches(written, _SAYS_DIED)
            is_under_way |= place.isin([concepts.STILL_PATIENT]) | categories.matches(written, _SAYS_STILL_THERE)
        concept = nonzero_ids(chunk, "visit_concept_id")
        return {
            "patient_id": chunk.required_ids("person_id"),
            "visit_id": chunk.required_ids("visit_occurrence_id"),
            "start": start.time,
            "start_is_day": start.is_day,
            "end": np.where(is_under_way, np.nan, end),
            "end_is_day": end_is_day & ~is_under_way,
            "died": np.where(died, 1, np.where(is_under_way, 0, np.nan)),
            "type": visit_types(concept, table.reading),
            "written_type": concept,
        }

    (start_column,) = table.pick(["visit_start_date", "visit_start_datetime"])
    optional = ["visit_start_datetime", "visit_end_date", "visit_end_datetime", "visit_concept_id"]
    optional += ["visit_type_concept_id"]
    optional += [f"{stem}_{ending}" for stem in _DISCHARGED_TO for ending in ("concept_id", "source_value")]
    return table.frame(convert, ["person_id", "visit_occurrence_id", start_column], optional)


def _read_deaths(table: Table) -> pd.DataFrame:
    def convert(chunk: Chunk) -> dict[str, object]:
        death = read_when(chunk, "death", table.reading)
        return {"patient_id": chunk.ids("person_id"), "time": death.time, "is_day": death.is_day}

    return table.frame(convert, ["person_id"], ["death_date", "death_datetime"])
