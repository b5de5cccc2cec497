"""Converts the NAFLD population study to plain tables. It has patients and dated events, and no visits.

    python examples/nafld.py NAFLD_FOLDER OUT
    python train.py --data OUT --out runs/nafld
    python eval.py runs/nafld --labels OUT/labels/death.csv

NAFLD_FOLDER holds `nafld1`, `nafld2` and `nafld3` of R's `survival` package (Allen et al. 2018), as CSV files, which
may be gzipped. The study counts days from each person's entry, so everyone is made to enter at noon on one made-up day.
The label is the time from entry to death.
"""

import argparse
from collections import Counter
from pathlib import Path

import pandas as pd
from converting import leave_out, print_tally, write_tables

ENTRY = pd.Timestamp("2000-01-01 12:00")
DAYS_A_YEAR = 365.25
COPIED_TESTS = ("chol", "dbp")
"""At the source, `chol` repeats `hdl` and `dbp` repeats `sbp`."""
POSSIBLE_PRESSURES = (30, 300)


def read_table(folder: Path, name: str) -> pd.DataFrame:
    """Reads one of the study's three tables."""
    zipped = folder / f"{name}.csv.gz"
    return pd.read_csv(zipped if zipped.exists() else folder / f"{name}.csv")


def after_entry(days: pd.Series) -> pd.Series:
    """Turns days since entry into times."""
    return ENTRY + pd.to_timedelta(days.round(), unit="D")


def patients_of(people: pd.DataFrame) -> pd.DataFrame:
    """Follows each person from entry. An age is in whole years, so a birth is put half a year before it began."""
    end = after_entry(people.futime)
    columns = {
        "patient_id": people.id,
        "birth": after_entry(-(people.age + 0.5) * DAYS_A_YEAR).dt.date,
        "gender": people.male.map({0: "F", 1: "M"}),
        "death": end.where(people.status == 1),
        "observed_from": ENTRY,
        "observed_until": end,
    }
    return pd.DataFrame(columns)


def labs_of(people: pd.DataFrame, tests: pd.DataFrame, tally: Counter[str]) -> pd.DataFrame:
    """Lists the measurements, and the weight, the height and the body mass index at entry."""
    tests = leave_out(tests, tests.test.isin(COPIED_TESTS), "results that repeat another test's", tally)
    is_impossible = (tests.test == "sbp") & ~tests.value.between(*POSSIBLE_PRESSURES)
    tests = leave_out(tests, is_impossible, "impossible blood pressures", tally)
    at_entry = people.melt("id", ["weight", "height", "bmi"], var_name="test").dropna().assign(days=0)
    rows = pd.concat([tests, at_entry])
    return pd.DataFrame({"patient_id": rows.id, "time": after_entry(rows.days), "item": rows.test, "value": rows.value})


def convert(folder: Path, tally: Counter[str]) -> dict[str, pd.DataFrame]:
    """Makes the plain tables and the labels, by name, and counts in `tally` the rows that it leaves out."""
    people, tests, outcomes = (read_table(folder, f"nafld{number}") for number in (1, 2, 3))
    outcomes = leave_out(outcomes, outcomes.days.isna(), "diagnoses without a day", tally)
    codes = {"patient_id": outcomes.id, "time": after_entry(outcomes.days), "kind": "diagnosis", "code": outcomes.event}
    survival = {"patient_id": people.id, "time": ENTRY, "duration": people.futime, "event": people.status}
    return {
        "patients": patients_of(people),
        "codes": pd.DataFrame(codes).assign(name=outcomes.event),
        "labs": labs_of(people, tests, tally),
        "labels/death": pd.DataFrame(survival).assign(duration_unit="days"),
    }


def main() -> None:
    """Converts the folder that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="the folder that holds nafld1, nafld2 and nafld3")
    parser.add_argument("out", type=Path, help="the folder to write the tables to")
    args = parser.parse_args()
    tally = Counter[str]()
    try:
        write_tables(convert(args.source, tally), args.out)
    except (FileExistsError, FileNotFoundError) as error:
        parser.error(str(error))
    print_tally(tally)


if __name__ == "__main__":
    main()
