"""Turns files of the Medical Expenditure Panel Survey into plain tables and three label files.

    python examples/meps.py meps data/meps

The source has five Parquet files a year, under AHRQ's column names: persons_2012.parquet, and likewise inpatient,
emergency, outpatient and office. A panel is followed for two years, and the visits of both go into the tables.
The labels are cut at the end of a person's first year, and tell of the second: `labels/admitted.csv` is a hospital
discharge, `labels/costly.csv` is spending of $12,000 or more, and `labels/poor_health.csv` is fair or poor health.

From 2013 a date has no day, so in every year a visit starts and ends on the 15th of a month.

The data: Agency for Healthcare Research and Quality, Medical Expenditure Panel Survey. Its terms allow statistical
analysis and reporting only, and forbid identifying anyone or linking to identifiable records.
"""

import argparse
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from converting import leave_out, print_tally, write_tables

from mpvaa_jax import InputError


@dataclass(frozen=True)
class Setting:
    """How one kind of event file is read."""

    visit_type: str
    start: str
    """The name of the start's columns, without YR or MM."""
    end: str
    """The same for the end."""


SETTINGS = {
    "inpatient": Setting("inpatient", "IPBEG", "IPEND"),
    "emergency": Setting("emergency", "ERDATE", "ERDATE"),
    "outpatient": Setting("outpatient", "OPDATE", "OPDATE"),
    "office": Setting("outpatient", "OBDATE", "OBDATE"),
}
CATEGORIES = ["DRSPLTY", "MEDPTYPE", "VSTCTGRY", "RSNINHOS"]
"""The doctor's specialty, the type of provider, the category of care and the reason for a stay."""
TESTS = ["LABTEST", "SONOGRAM", "XRAYS", "MAMMOG", "MRI", "EKG", "EEG"]
SERVICES = [*TESTS, "RCVVAC", "ANESTH", "SURGPROC", "MEDPRESC", "ANYOPER"]
"""Each is 1 if the visit had that service."""
GENDERS = {1: "M", 2: "F"}
DAY_OF_MONTH = 15
YEAR_BEFORE_PANEL_1 = 1995
LEAST_POSITIVE = {"admitted": 1, "costly": 12_000, "poor_health": 4}
"""A label is 1 if the second year's discharges, dollars or health rating (1 is best, 5 is worst) reach this."""


def _read_file(path: Path, required: list[str]) -> pd.DataFrame:
    """Reads one file, and adds patient_id. AHRQ uses a DUPERSID again in later panels, so the id has both."""
    if not path.is_file():
        raise InputError(f"There is no {path}. Each year needs its persons, {', '.join(SETTINGS)} files.")
    try:
        rows = pd.read_parquet(path)
    except ValueError as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error
    missing = [column for column in dict.fromkeys(["PANEL", "DUPERSID", *required]) if column not in rows]
    if missing:
        raise InputError(f"{path} has no column {', '.join(missing)}.")
    return rows.assign(patient_id=rows.PANEL.astype(str) + "-" + rows.DUPERSID.astype(str))


def _read_people(source: Path, year: int) -> pd.DataFrame:
    """Gives one year's facts and outcomes by patient_id. A negative answer becomes a missing one."""
    path = source / f"persons_{year}.parquet"
    yy = f"{year % 100:02d}"
    names = {f"AGE{yy}X": "age", f"IPDIS{yy}": "admitted", f"TOTEXP{yy}": "costly", "RTHLTH53": "poor_health"}
    rows = _read_file(path, ["SEX", *names]).set_index("patient_id")
    if rows.index.has_duplicates:
        raise InputError(f"{path} has two rows for one PANEL and DUPERSID.")
    answers = rows[list(names)].rename(columns=names)
    return answers.where(answers >= 0).assign(gender=rows.SEX.map(GENDERS), first_year=rows.PANEL + YEAR_BEFORE_PANEL_1)


def _month_dates(rows: pd.DataFrame, prefix: str) -> pd.Series:
    """Gives the fixed day of each row's month, or no date if the year or the month is missing."""
    parts = pd.DataFrame({"year": rows[f"{prefix}YR"], "month": rows[f"{prefix}MM"], "day": DAY_OF_MONTH})
    is_known = (parts.year > 0) & parts.month.between(1, 12)
    return pd.to_datetime(parts[is_known]).reindex(rows.index)


def _read_events(source: Path, name: str, year: int, people: pd.DataFrame, tally: Counter[str]) -> pd.DataFrame:
    """Gives one file's rows with the columns of a visit added. Every visit lies within its file's year."""
    setting = SETTINGS[name]
    dates = [prefix + part for prefix in (setting.start, setting.end) for part in ("YR", "MM")]
    rows = _read_file(source / f"{name}_{year}.parquet", ["EVNTIDX", *dates])
    rows = rows.assign(start=_month_dates(rows, setting.start), end=_month_dates(rows, setting.end))
    rows = leave_out(rows, rows.start.isna() | rows.end.isna(), f"{name} visits without a year or a month", tally)
    rows = leave_out(rows, rows.end < rows.start, "stays that end before they start", tally)
    rows = leave_out(rows, rows.end.dt.year != year, "visits that end outside their file's year", tally)
    rows = leave_out(rows, ~rows.patient_id.isin(people.index), "visits of people not in that year's file", tally)

    # A stay is filed under the year of its discharge. If it showed before the cut, it would give away `admitted`.
    january = pd.Timestamp(year, 1, DAY_OF_MONTH)
    tally["Stays whose start was moved up to January of the year of discharge"] += int((rows.start < january).sum())
    return rows.join(people[["age", "gender"]], on="patient_id").assign(
        visit_id=rows.PANEL.astype(str) + f"-{year}-" + rows.EVNTIDX.astype(str),
        start=rows.start.clip(lower=january),
        type=setting.visit_type,
    )


def _event_codes(events: pd.DataFrame, name: str, tally: Counter[str]) -> pd.DataFrame:
    """Gives the codes of one file's visits. They have no time, so they are known when their visit ends."""

    def answers(columns: list[str]) -> pd.DataFrame:
        rows = events.melt("visit_id", [column for column in columns if column in events]).dropna()
        try:
            rows = rows.astype({"variable": str, "value": int})
        except ValueError as error:
            raise InputError(f"An {name} file has a code that is not a whole number: {error}") from error
        # The answer -1 says that the question does not apply, and lower ones that the answer is not known.
        rows = leave_out(rows, rows.value < -1, "codes that were refused or not known", tally)
        return rows[rows.value > 0]

    conditions = answers([column for column in events if "CCC" in column])
    categories = answers(CATEGORIES)
    services = answers(SERVICES).query("value == 1")
    procedures = [
        events[["visit_id"]].assign(code=f"SETTING_{name}"),
        categories.assign(code=categories.variable + "_" + categories.value.astype(str)),
        services.assign(code=services.variable),
    ]
    codes = [
        conditions.assign(kind="diagnosis", system="CCS", code=conditions.value.astype(str).str.zfill(3)),
        pd.concat(procedures).assign(kind="procedure", system="MEPS"),
    ]
    # Two conditions of one visit can be in the same CCS category.
    return pd.concat(codes)[["visit_id", "kind", "system", "code"]].drop_duplicates()


def _patients(people: dict[int, pd.DataFrame], visits: pd.DataFrame) -> pd.DataFrame:
    """Follows everyone who has a visit through the years whose files list them."""
    years = pd.concat(people, names=["year"]).reset_index().groupby("patient_id").year
    observed = {
        "observed_from": years.min().astype(str) + "-01-01",
        "observed_until": years.max().astype(str) + "-12-31",
    }
    return pd.DataFrame(observed).loc[sorted(set(visits.patient_id))].reset_index()


def _label_tables(
    people: dict[int, pd.DataFrame], visits: pd.DataFrame, tally: Counter[str]
) -> dict[str, pd.DataFrame]:
    """Gives the label files, for those with a visit in their first year and a row in their second."""
    everyone = pd.concat(people, names=["year"]).reset_index()
    second_years = everyone[everyone.year == everyone.first_year + 1].set_index("patient_id")
    cases = everyone.drop_duplicates("patient_id")[["patient_id", "first_year"]]
    first_visit = cases.patient_id.map(visits.end.dt.year.groupby(visits.patient_id).min())
    cases = leave_out(cases, first_visit != cases.first_year, "labels of people with no first-year visit", tally)
    cases = leave_out(cases, ~cases.patient_id.isin(second_years.index), "labels of people with no second year", tally)
    cases = cases.assign(time=cases.first_year.astype(str) + "-12-31")

    tables = {}
    for name, least in LEAST_POSITIVE.items():
        known = cases.join(second_years[name], on="patient_id")
        known = leave_out(known, known[name].isna(), f"{name} labels whose answer is missing", tally)
        tables[f"labels/{name}"] = known[["patient_id", "time"]].assign(label=(known[name] >= least).astype(int))
    return tables


def convert(source: Path, out: Path) -> None:
    """Converts every year in `source`, and prints what it wrote and what it left out.

    Args:
        source: The folder with five Parquet files a year.
        out: The folder to write to.

    Raises:
        InputError: A file is missing or cannot be read.
        FileExistsError: A file in `out` would be overwritten.
    """
    years = sorted({int(path.stem[-4:]) for path in source.glob("*_[12][0-9][0-9][0-9].parquet")})
    if not years:
        raise InputError(f"{source} has no MEPS files, such as persons_2012.parquet.")
    tally: Counter[str] = Counter()
    people = {year: _read_people(source, year) for year in years}
    visits_by_file = []
    codes_by_file = []
    for year in years:
        for name in SETTINGS:
            events = _read_events(source, name, year, people[year], tally)
            visits_by_file.append(events[["patient_id", "visit_id", "start", "end", "age", "gender", "type"]])
            codes_by_file.append(_event_codes(events, name, tally))
    visits = pd.concat(visits_by_file, ignore_index=True).astype({"age": "Int64"})
    tables = {"patients": _patients(people, visits), "visits": visits, "codes": pd.concat(codes_by_file)}
    write_tables(tables | _label_tables(people, visits, tally), out)
    print_tally(tally)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="the folder with persons_YEAR.parquet and the event files")
    parser.add_argument("out", type=Path, help="the folder to write the tables to")
    args = parser.parse_args()
    try:
        convert(args.source, args.out)
    except (InputError, OSError) as error:
        parser.error(str(error))
