"""Turns a year of the Vaccine Adverse Event Reporting System into plain tables, with two views of their own.

    python examples/vaers.py vaers data/vaers --year 2006

Each report is a patient with one visit, on the day that it was received. Its text is a note, and its coded terms and
its vaccines are the views `terms` and `vaccines`. The labels say whether there was a stay in hospital, and a visit to
a doctor or an emergency room. The texts often state both, so this tests reading and not forecasting. `split.csv` keeps
the reports that have one text in one part.

The data: CDC and FDA, VAERS. The terms are MedDRA's. Reports are unverified, and do not show a cause.
"""

import argparse
from collections import Counter
from pathlib import Path

import pandas as pd
from converting import leave_out, print_tally, write_tables

OUTCOMES = {"hospital": "HOSPITAL", "doctor": "ER_VISIT"}
PARTS = ["train"] * 7 + ["validation"] + ["test"] * 2


def read_file(source: Path, year: int, name: str) -> pd.DataFrame:
    """Reads one of a year's three files, with each report's id as its patient's."""
    path = next(source.glob(f"{year}VAERS{name}.csv*"), source / f"{year}VAERS{name}.csv")
    return pd.read_csv(path, dtype=str, encoding="latin-1").rename(columns={"VAERS_ID": "patient_id"})


def convert(source: Path, year: int, tally: Counter[str]) -> dict[str, pd.DataFrame]:
    """Makes the plain tables, by name, and counts in `tally` the reports that it leaves out."""
    reports = read_file(source, year, "DATA")
    reports = leave_out(reports, reports.SYMPTOM_TEXT.isna(), "reports without a text", tally)
    day = pd.to_datetime(reports.RECVDATE, format="%m/%d/%Y")
    ids = reports[["patient_id"]].assign(visit_id=reports.patient_id)

    symptoms = read_file(source, year, "SYMPTOMS").set_index("patient_id").filter(regex=r"SYMPTOM\d")
    vaccines = read_file(source, year, "VAX").set_index("patient_id").VAX_TYPE
    coded = pd.concat({"terms": symptoms.stack().droplevel(1), "vaccines": vaccines}, names=["view"]).dropna()
    wording = reports.SYMPTOM_TEXT.str.lower().str.replace(r"[^a-z]+", "", regex=True)
    part = [PARTS[digest % len(PARTS)] for digest in pd.util.hash_array(wording.to_numpy(object)).tolist()]
    return {
        "visits": ids.assign(start=day, end=day, age=reports.AGE_YRS, gender=reports.SEX),
        "notes": ids.assign(text=reports.SYMPTOM_TEXT),
        "events": ids.assign(time=day).merge(coded.rename("code").reset_index()).drop_duplicates(),
        "split": ids[["patient_id"]].assign(split=part),
        **{f"labels/{name}": ids.assign(label=(reports[column] == "Y") * 1) for name, column in OUTCOMES.items()},
    }


def main() -> None:
    """Converts the folder that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="the folder that holds YEARVAERSDATA.csv and the other two files")
    parser.add_argument("out", type=Path, help="the folder to write the tables to")
    parser.add_argument("--year", type=int, default=2006)
    args = parser.parse_args()
    tally = Counter[str]()
    try:
        write_tables(convert(args.source, args.year, tally), args.out)
    except (FileExistsError, FileNotFoundError) as error:
        parser.error(str(error))
    print_tally(tally)


if __name__ == "__main__":
    main()
