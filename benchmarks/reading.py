"""From gzipped MIMIC-III lab rows to views, against a bare pyarrow scan. Each is timed in a process of its own."""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from common import peak_gb, report, seconds

import mpvaa_jax as mpvaa
from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.readers.synthetic import synthetic_tables
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary

ROWS_A_VISIT, ITEMS, BLOCK = 475, 753, 1_000_000
"""As in full MIMIC-III: 28 million rows, 59,000 admissions, 753 items."""


def generate(folder: Path, rows: int) -> None:
    """Rows in MIMIC-III's columns and order. A fifth have no admission id, and a tenth a value in words."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, visits = np.random.default_rng(0), rows // ROWS_A_VISIT + 1
    patient, start = (
        np.arange(visits) * 4 // 5,
        4_200_000_000 + np.arange(visits) % 5 * 10**7 + rng.integers(10**6, size=visits),
    )
    ids = {"SUBJECT_ID": patient, "HADM_ID": 100_000 + np.arange(visits)}
    tables = {
        "PATIENTS": {"SUBJECT_ID": np.unique(patient), "GENDER": "F", "DOB": "2040-01-01 00:00:00"},
        "ADMISSIONS": ids | {"ADMITTIME": start.astype("M8[s]"), "DISCHTIME": (start + 10**6).astype("M8[s]")},
        "DIAGNOSES_ICD": {k: v.repeat(11) for k, v in ids.items()}
        | {"ICD9_CODE": rng.integers(1000, 6000, 11 * visits)},
        "D_LABITEMS": {
            "ITEMID": 50_800 + np.arange(ITEMS),
            "LABEL": "Made up",
            "FLUID": "Blood",
            "CATEGORY": "Chemistry",
        },
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).rename_axis("ROW_ID").to_csv(folder / f"{name}.csv.gz")
    common = 1 / np.arange(5, ITEMS + 5) ** 1.5
    with gzip.open(folder / "LABEVENTS.csv.gz", "wb", compresslevel=1) as file:
        for first in range(0, rows, BLOCK):
            row = np.arange(first, min(first + BLOCK, rows))
            visit, item = row // ROWS_A_VISIT, rng.choice(ITEMS, len(row), p=common / common.sum())
            number = pa.array(np.round(rng.lognormal(item % 5, 0.3), 1), mask=item % 10 == 9)
            block = {
                "ROW_ID": row,
                "SUBJECT_ID": patient[visit],
                "HADM_ID": pa.array(ids["HADM_ID"][visit], mask=row // 19 % 5 == 0),
                "ITEMID": 50_800 + item,
                "CHARTTIME": (start[visit] + row % ROWS_A_VISIT // 19 * 36_060).astype("M8[s]"),
                "VALUE": number.cast(pa.string()).fill_null(pa.array(["NEG", "TRACE", "POS"]).take(row % 3)),
                "VALUENUM": number,
                "VALUEUOM": pa.array(["mg/dL", "mEq/L", "%"]).take(item % 3),
                "FLAG": pa.array([None, None, "abnormal"]).take(rng.integers(3, size=len(row))),
            }
            pyarrow.csv.write_csv(pa.table(block), file, pyarrow.csv.WriteOptions(include_header=not first))


def to_views(cohort: mpvaa.Cohort) -> None:
    training = np.arange(len(cohort.patient_ids)) % 10 < 7
    encode(cohort, fit_vocabulary(cohort, training, ViewsConfig()), ViewsConfig())


def scan(folder: Path) -> None:
    options = pyarrow.csv.ConvertOptions(column_types={"VALUE": pa.string()})
    for path in folder.glob("*.csv.gz"):
        for _ in pyarrow.csv.open_csv(path, convert_options=options):
            pass


def apart(*command: object) -> dict[str, float]:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def note_megabytes_a_second() -> float:
    """Matching, terms and contexts of long notes, with a dictionary of the cohort's own names."""
    tables = synthetic_tables(1000, 0)
    notes = tables["NOTEEVENTS"]
    tables["NOTEEVENTS"] = notes.assign(TEXT=(notes.TEXT + "\n") * 12)
    with tempfile.TemporaryDirectory() as folder:
        for name, table in tables.items():
            table.to_csv(f"{folder}/{name}.csv", index=False)
        cohort = mpvaa.read(folder, cache=False)
    vocabulary = fit_vocabulary(cohort, np.ones(len(cohort), bool), ViewsConfig())
    megabytes = float(cohort.notes.text.str.len().sum()) / 1e6
    return megabytes / seconds(lambda: encode(cohort, vocabulary, ViewsConfig()).contexts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=28_000_000)
    parser.add_argument("--folder", type=Path, help="keep the generated files here, and use them if they are there")
    parser.add_argument("--pyhealth", metavar="PYTHON", help="the Python of an environment that has PyHealth")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", choices=["scan", "views"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        start = time.perf_counter()
        scan(args.folder) if args.only == "scan" else to_views(mpvaa.read(args.folder, cache=False))
        print(json.dumps({"seconds": time.perf_counter() - start, "peak_gb": peak_gb()}))
        return
    with tempfile.TemporaryDirectory() as scratch:
        full, tenth = ((args.folder or Path(scratch)) / str(rows) for rows in (args.rows, args.rows // 10))
        for folder in (full, tenth):
            if not folder.exists():
                generate(folder, int(folder.name))
        bare, ours, less = (
            apart(sys.executable, __file__, "--only", what, "--folder", folder)
            for what, folder in (("scan", full), ("views", full), ("views", tenth))
        )
        results = {
            "rows": args.rows,
            "seconds": ours["seconds"],
            "peak_gb": ours["peak_gb"],
            "vs_scan": ours["seconds"] / bare["seconds"],
            "ten_times_the_rows": ours["seconds"] / less["seconds"],
            "note_megabytes_a_second": note_megabytes_a_second(),
        }
        if args.pyhealth:
            theirs = apart(args.pyhealth, Path(__file__).with_name("pyhealth_reading.py"), full)
            results |= {f"pyhealth_{name}": value for name, value in theirs.items()}
    report(results, as_json=args.json)


if __name__ == "__main__":
    main()
