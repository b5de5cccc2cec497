"""Turns the conditions behind the visits of the Medical Expenditure Panel Survey into plain tables.

    python examples/meps_conditions.py meps-conditions data/conditions --panels 15 16 17 18

The source has six Parquet files a year, under AHRQ's column names: conditions_2012.parquet, and likewise links,
inpatient, emergency, outpatient and office. Conditions are in CCS up to 2015, and in three-character ICD-10 from 2016.
A date has no day, so a visit is on the 15th of its month. There is no file of persons, so nobody has an age, a sex or
a death, and everyone is taken to be followed for their panel's two years. `questions/year_ends.csv` has the end of
the first year of those who had a visit by then, to ask about the second.

The data: Agency for Healthcare Research and Quality, Medical Expenditure Panel Survey. Its terms allow statistical
analysis and reporting only, and forbid identifying anyone or linking to identifiable records.
"""

import argparse
from collections import Counter
from pathlib import Path

import pandas as pd
from converting import leave_out, print_tally, write_tables

SETTINGS = {
    "inpatient": ("inpatient", "IPENDMM"),
    "emergency": ("emergency", "ERDATEMM"),
    "outpatient": ("outpatient", "OPDATEMM"),
    "office": ("outpatient", "OBDATEMM"),
}
"""The type of each file's visits, and the column of their month."""
SYSTEMS = {"CCCODEX": "CCS", "ICD10CDX": "ICD10"}
DAY_OF_MONTH = 15
YEAR_BEFORE_PANEL_1 = 1995


def read_file(source: Path, name: str, year: int, panels: list[int]) -> pd.DataFrame:
    """Reads some panels' rows of one file."""
    rows = pd.read_parquet(source / f"{name}_{year}.parquet")
    return rows[rows.PANEL.isin(panels)]


def visit_ids(rows: pd.DataFrame, year: int) -> pd.Series:
    """AHRQ uses its ids again in later panels, so these have the panel and the year too."""
    return rows.PANEL.astype(str) + f"-{year}-" + rows.EVNTIDX.astype(str)


def visits_of(source: Path, name: str, year: int, panels: list[int], tally: Counter[str]) -> pd.DataFrame:
    """Lists one file's visits."""
    visit_type, month = SETTINGS[name]
    rows = read_file(source, name, year, panels)
    rows = leave_out(rows, ~rows[month].between(1, 12), "visits without a month", tally)
    day = pd.to_datetime(pd.DataFrame({"year": year, "month": rows[month], "day": DAY_OF_MONTH}))
    patient_id = rows.PANEL.astype(str) + "-" + rows.DUPERSID.astype(str)
    columns = {"patient_id": patient_id, "visit_id": visit_ids(rows, year), "start": day, "end": day}
    return pd.DataFrame(columns).assign(type=visit_type, first_year=rows.PANEL + YEAR_BEFORE_PANEL_1)


def codes_of(source: Path, year: int, panels: list[int], tally: Counter[str]) -> pd.DataFrame:
    """Lists the conditions that are linked to one year's events."""
    rows = read_file(source, "links", year, panels).merge(read_file(source, "conditions", year, panels))
    (column,) = SYSTEMS.keys() & set(rows)
    rows = leave_out(rows, rows[column].str.startswith("-"), "conditions that were refused or not known", tally)
    codes = {"visit_id": visit_ids(rows, year), "kind": "diagnosis", "system": SYSTEMS[column], "code": rows[column]}
    return pd.DataFrame(codes).drop_duplicates()


def convert(source: Path, panels: list[int], tally: Counter[str]) -> dict[str, pd.DataFrame]:
    """Makes the plain tables, by name, and counts in `tally` the rows that it leaves out."""
    years = sorted({panel + YEAR_BEFORE_PANEL_1 + later for panel in panels for later in (0, 1)})
    by_file = [visits_of(source, name, year, panels, tally) for year in years for name in SETTINGS]
    visits = pd.concat(by_file, ignore_index=True)
    codes = pd.concat([codes_of(source, year, panels, tally) for year in years], ignore_index=True)
    codes = leave_out(codes, ~codes.visit_id.isin(visits.visit_id), "conditions of events that are no visit", tally)

    people = visits.groupby("patient_id", as_index=False).agg(year=("first_year", "first"), seen=("start", "min"))
    patients = people[["patient_id"]].assign(
        observed_from=people.year.astype(str) + "-01-01", observed_until=(people.year + 1).astype(str) + "-12-31"
    )
    year_ends = people[["patient_id"]].assign(time=people.year.astype(str) + "-12-31 12:00")
    return {
        "patients": patients,
        "visits": visits.drop(columns="first_year"),
        "codes": codes,
        "questions/year_ends": year_ends[people.seen.dt.year == people.year],
    }


def main() -> None:
    """Converts the folder that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="the folder that holds conditions_YEAR.parquet and the others")
    parser.add_argument("out", type=Path, help="the folder to write the tables to")
    parser.add_argument("--panels", type=int, nargs="+", required=True, help="such as 15 16 17 18")
    args = parser.parse_args()
    tally = Counter[str]()
    try:
        write_tables(convert(args.source, args.panels, tally), args.out)
    except (FileExistsError, FileNotFoundError) as error:
        parser.error(str(error))
    print_tally(tally)


if __name__ == "__main__":
    main()
