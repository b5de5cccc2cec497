"""Turns the PhysioNet/CinC Challenge 2012 files into plain tables and two label files.

    python examples/physionet2012.py physionet-2012 data/physionet

Each record is the first 48 hours of one ICU stay, and becomes one visit that ends at hour 48. The files have no dates,
so every stay starts on the same made-up one. The outcomes go only into the label files, which are cut at hour 48:
`labels/death.csv` is death in hospital, and `labels/long_stay.csv` is a hospital stay of over 14 days.

The data: Silva, Moody, Scott, Celi and Mark 2012, PhysioNet/CinC Challenge 2012, ODC-By 1.0.
"""

import argparse
import io
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from converting import leave_out, print_tally, write_tables

from mpvaa_jax import InputError

ADMISSION = pd.Timestamp("2000-01-01 08:00")
"""At midnight, the ICU type would be taken to have only a date, and be known when that day ends."""
HOUR_48 = ADMISSION + pd.Timedelta(hours=48)
UNKNOWN = -1
LONG_STAY_DAYS = 14
HEADER = "Time,Parameter,Value"
OUTCOME_COLUMNS = ["RecordID", "Length_of_stay", "In-hospital_death"]
DESCRIPTORS = ["RecordID", "Age", "Gender", "ICUType"]
"""Every other parameter, Height and Weight too, is a lab result with a time."""
GENDERS = {0: "F", 1: "M"}
ICU_TYPES = {1: "Coronary care unit", 2: "Cardiac surgery recovery unit", 3: "Medical ICU", 4: "Surgical ICU"}


def _record_files(source: Path) -> Iterator[tuple[Path, bytes]]:
    """Yields each record's name and contents. A set's archive is read if it is there, and else its folder."""
    for name in ["set-a", "set-b", "set-c"]:
        archive = source / f"{name}.tar.gz"
        if not archive.is_file():
            yield from ((path, path.read_bytes()) for path in (source / name).glob("[0-9]*.txt"))
            continue
        try:
            with tarfile.open(archive) as members:
                for member in members:
                    if member.isfile() and Path(member.name).match("[0-9]*.txt"):
                        yield Path(member.name), members.extractfile(member).read()
        except (tarfile.TarError, EOFError) as error:
            raise InputError(f"{archive} is not a whole archive. Download it again.") from error


def _read_records(source: Path) -> pd.DataFrame:
    """Gives the rows of all records, as visit_id, time, item and value. A record's id is its file's name."""
    lines_by_record = {}
    for path, content in _record_files(source):
        header, _, body = content.decode(errors="replace").partition("\n")
        if header.strip() != HEADER:
            raise InputError(f"{path} does not start with {HEADER}.")
        if path.stem in lines_by_record:
            raise InputError(f"Record {path.stem} is in {source} twice.")
        lines_by_record[path.stem] = "".join(f"{path.stem},{line}\n" for line in body.splitlines() if line)
    if not lines_by_record:
        raise InputError(f"{source} has no records in set-a, set-b or set-c, as a folder or as a .tar.gz file.")

    text = "visit_id,clock,item,value\n" + "".join(lines_by_record[record] for record in sorted(lines_by_record))
    types = {"visit_id": str, "clock": "category", "item": str, "value": float}
    try:
        rows = pd.read_csv(io.StringIO(text), dtype=types)
        time = rows.clock.map(lambda clock: ADMISSION + pd.Timedelta(f"{clock}:00")).astype("datetime64[s]")
    except ValueError as error:
        raise InputError(f"A record in {source} has a row that is not HH:MM, a name and a number: {error}") from error
    # Midnight might stand for a whole day, and these times are exact.
    time = time.mask(time == time.dt.normalize(), time + pd.Timedelta(seconds=1))
    return rows.assign(time=time)[["visit_id", "time", "item", "value"]]


def _read_outcomes(source: Path) -> pd.DataFrame:
    """Gives the rows of all outcome files, by record id."""
    tables = []
    for path in sorted(source.glob("Outcomes-*.txt")):
        try:
            tables.append(pd.read_csv(path, usecols=OUTCOME_COLUMNS, dtype=int))
        except ValueError as error:
            raise InputError(f"{path} needs whole numbers under {', '.join(OUTCOME_COLUMNS)}: {error}") from error
    if not tables:
        raise InputError(f"{source} has no outcome file, such as Outcomes-a.txt.")
    outcomes = pd.concat(tables).astype({"RecordID": str}).set_index("RecordID")
    if outcomes.index.has_duplicates:
        raise InputError(f"Record {outcomes.index[outcomes.index.duplicated()][0]} has two rows of outcomes.")
    return outcomes


def _label_tables(records: pd.Index, outcomes: pd.DataFrame, tally: Counter[str]) -> dict[str, pd.DataFrame]:
    """Gives the label files. A record whose outcome is unknown has no row in that outcome's file."""
    leave_out(outcomes, ~outcomes.index.to_series().isin(records), "outcomes without a record", tally)
    cases = pd.DataFrame({"patient_id": records, "time": HOUR_48}).join(outcomes, on="patient_id")
    cases = leave_out(cases, cases["In-hospital_death"].isna(), "labels of records without outcomes", tally)
    death = cases.assign(label=cases["In-hospital_death"].astype(int))
    cases = leave_out(cases, cases.Length_of_stay == UNKNOWN, "long_stay labels of stays of unknown length", tally)
    long_stay = cases.assign(label=(cases.Length_of_stay > LONG_STAY_DAYS).astype(int))
    columns = ["patient_id", "time", "label"]
    return {"labels/death": death[columns], "labels/long_stay": long_stay[columns]}


def convert(source: Path, out: Path) -> None:
    """Converts the sets and outcome files in `source`, and prints what it wrote and what it left out.

    Args:
        source: The folder with the sets, packed or not, and their outcome files.
        out: The folder to write to.

    Raises:
        InputError: A file is missing or cannot be read.
        FileExistsError: A file in `out` would be overwritten.
    """
    tally: Counter[str] = Counter()
    outcomes = _read_outcomes(source)
    rows = _read_records(source)
    records = pd.Index(rows.visit_id.unique())
    rows = leave_out(rows, rows.isna().any(axis=1), "rows without a time, a parameter or a value", tally)
    rows = leave_out(rows, rows.time > HOUR_48, "rows after hour 48", tally)
    is_unknown = rows.value == UNKNOWN
    for item, count in rows.item[is_unknown].value_counts().items():
        tally[f"Left out unknown values (-1) of {item}"] = count
    rows = rows[~is_unknown]

    is_descriptor = rows.item.isin(DESCRIPTORS)
    facts = rows[is_descriptor].pivot_table("value", "visit_id", "item", aggfunc="first")
    facts = facts.reindex(index=records, columns=DESCRIPTORS).convert_dtypes()
    visits = pd.DataFrame({"patient_id": records, "visit_id": records}, index=records).assign(
        start=ADMISSION, end=HOUR_48, age=facts.Age, gender=facts.Gender.map(GENDERS), type="inpatient"
    )
    # A code without a time would be known only at the visit's end.
    unit = facts.ICUType.dropna()
    codes = pd.DataFrame({"visit_id": unit.index}, index=unit.index).assign(
        time=ADMISSION, kind="procedure", system="ICUType", code=unit, name=unit.map(ICU_TYPES)
    )
    labs = rows[~is_descriptor]
    # Millions of results share a few thousand times, so each time is spelled once.
    labs = labs.assign(time=labs.time.astype("category").cat.rename_categories(str))
    tables = {"visits": visits, "codes": codes, "labs": labs}
    write_tables(tables | _label_tables(records, outcomes, tally), out)
    print_tally(tally)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="the folder with the sets, packed or not, and Outcomes-*.txt")
    parser.add_argument("out", type=Path, help="the folder to write the tables to")
    args = parser.parse_args()
    try:
        convert(args.source, args.out)
    except (InputError, OSError) as error:
        parser.error(str(error))
