"""What a million patients cost in memory and time, and what evaluation costs on the cohorts that strain it most.

`store` generates plain tables, and then prepares a store, starts training on it and embeds it, at two sizes.
`codes` evaluates 400 patients who have 50,000 distinct codes, and `visits` 200 patients of 1,000 visits.
`vectors` takes a million vectors of width 768 through a store, to training and to embedding.
`feed` plans the `tpu` config for 8 chips on a synthetic cohort that is shaped like MIMIC-III.
`wide` plans it for 4 chips on records with 50,000 codes, 1,000 labs and notes.
Each command runs in a process of its own, whose peak is its largest resident memory, mapped files included.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from common import report
from timeline_cost import outpatient_tables, zipf

from mpvaa_jax.readers.synthetic import write_synthetic

PARTS = ("store", "codes", "visits", "vectors", "feed", "wide")
CODES = 10_000
LAB_ITEMS = 100
MEAN_VISITS = 5
CODES_A_VISIT = 6
LABS_A_VISIT = 10
PATIENTS_AT_ONCE = 20_000
VECTOR_WIDTH = 768
VECTORS_A_PATIENT = 10
BRIEFLY = ["train.epochs=1", "train.min_steps=0", "graph.steps=1"]


def code_names(count: int) -> np.ndarray:
    return np.array([f"{'ABCDEFGHIJ'[number % 10]}{number // 10 % 100:02}.{number // 1000}" for number in range(count)])


def hospital_tables(first: int, patients: int) -> dict[str, pa.Table]:
    """Patients of five stays and 80 events each, on average. No two lab values need be the same."""
    rng = np.random.default_rng(first)
    patient = np.repeat(first + np.arange(patients), rng.geometric(1 / MEAN_VISITS, patients))
    visit = first * 100 + np.arange(len(patient))
    minutes = pd.Series(rng.integers(5 * 1440, 200 * 1440, len(visit))).groupby(patient).cumsum().to_numpy()
    start = np.datetime64("2000-01-01T00:00:00") + minutes * 60
    visits = {"patient_id": patient, "visit_id": visit, "start": start, "end": start + 2 * 86400 + 60}
    visits |= {
        "age": 20 + patient % 60,
        "gender": np.array(["F", "M"])[patient % 2],
        "type": ["inpatient"] * len(visit),
    }

    of_code = np.repeat(np.arange(len(visit)), rng.poisson(CODES_A_VISIT, len(visit)))
    codes = {"visit_id": visit[of_code], "code": code_names(CODES)[zipf(rng, CODES, len(of_code))]}
    codes |= {"kind": pa.repeat("diagnosis", len(of_code)), "system": pa.repeat("ICD10", len(of_code))}

    of_lab = np.repeat(np.arange(len(visit)), rng.poisson(LABS_A_VISIT, len(visit)))
    labs = {"visit_id": visit[of_lab], "item": zipf(rng, LAB_ITEMS, len(of_lab))}
    labs["time"] = start[of_lab] + 86400 * rng.integers(2, size=len(of_lab)) + 3600
    labs["value"] = rng.lognormal(size=len(of_lab)).astype(np.float32)
    return {"visits": pa.table(visits), "codes": pa.table(codes), "labs": pa.table(labs)}


def write_hospital(folder: Path, patients: int) -> int:
    """Writes one CSV file for each table, and gives the number of codes and labs."""
    folder.mkdir()
    writers = {}
    events = 0
    for first in range(0, patients, PATIENTS_AT_ONCE):
        for name, table in hospital_tables(first, min(PATIENTS_AT_ONCE, patients - first)).items():
            if name not in writers:
                writers[name] = pyarrow.csv.CSVWriter(folder / f"{name}.csv", table.schema)
            writers[name].write(table)
            events += 0 if name == "visits" else len(table)
    for writer in writers.values():
        writer.close()
    return events


def measured(name: str, *arguments: object, until: str = "") -> dict[str, float]:
    """Runs a command, or stops it once it has printed `until`."""
    print(f"Running {name}", file=sys.stderr)
    start = time.perf_counter()
    # A process that starts another passes on its own peak, unless a small one stands between them.
    watcher = "import resource, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr); "
    watcher += (
        "print(child.pid, flush=True); print(child.wait(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", watcher, sys.executable, "-m", "mpvaa_jax", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        child = int(process.stdout.readline())
        seconds = 0.0
        for line in process.stderr:
            print(line, end="", file=sys.stderr)
            if until and until in line and not seconds:
                seconds = time.perf_counter() - start
                os.kill(child, signal.SIGTERM)
        status, kilobytes = map(int, process.stdout.read().split())
    if status not in (0, 128 + signal.SIGTERM):
        raise SystemExit(f"{name} ended with status {status}.")
    return {f"{name}_seconds": seconds or time.perf_counter() - start, f"{name}_peak_gb": kilobytes * 1024 / 1e9}


def store_costs(folder: Path, patients: int) -> dict[str, float]:
    records, store, run = (folder / f"{name}-{patients}" for name in ("records", "store", "run"))
    results = {"events": write_hospital(records, patients)}
    results |= measured("prepare", "prepare", records, "--out", store)
    results |= measured("start", "train", "--data", store, "--config", "demo", "--out", run, until="Training: ")
    results |= measured("embed", "embed", run, "--out", folder / f"vectors-{patients}.parquet")
    return results


def growth(folder: Path, patients: int) -> dict[str, float]:
    small, large = (store_costs(folder, size) for size in (patients // 10, patients))
    ratios = {
        f"{name}_ratio": large[f"{name}_seconds"] / small[f"{name}_seconds"] for name in ("prepare", "start", "embed")
    }
    return {f"tenth_{name}": value for name, value in small.items()} | large | ratios


def vector_costs(folder: Path, vectors: int) -> dict[str, float]:
    records, store, run = (folder / f"vectors-{name}" for name in ("records", "store", "run"))
    patients = vectors // VECTORS_A_PATIENT
    write_hospital(records, patients)
    rng = np.random.default_rng(0)
    columns = {"patient_id": pa.int64(), "time": pa.timestamp("s"), "view": pa.string()}
    schema = pa.schema(columns | {"vector": pa.list_(pa.float32())})
    with pyarrow.parquet.ParquetWriter(records / "vectors.parquet", schema) as writer:
        for rows in np.array_split(np.arange(vectors), max(1, vectors // PATIENTS_AT_ONCE)):
            times = np.datetime64("2000-01-01T00:00:00") + 60 * rng.integers(400 * 1440, size=len(rows))
            numbers = rng.standard_normal(len(rows) * VECTOR_WIDTH, np.float32)
            lists = pa.FixedSizeListArray.from_arrays(numbers, VECTOR_WIDTH)
            writer.write(pa.table([rows % patients, times, pa.repeat("scan", len(rows)), lists], schema=schema))
    results = measured("prepare_vectors", "prepare", records, "--out", store)
    training = ("train", "--data", store, "--config", "demo", "--out", run)
    results |= measured("start_vectors", *training, until="Training: ")
    return results | measured("embed_vectors", "embed", run, "--out", folder / "of-vectors.parquet")


def many_codes() -> dict[str, pd.DataFrame]:
    tables = outpatient_tables(np.full(400, 10))
    rng = np.random.default_rng(0)
    code = rng.permutation(np.append(np.arange(50_000), zipf(rng, 50_000, 150_000)))
    visit = rng.integers(len(tables["visits"]), size=len(code))
    codes = {"visit_id": visit, "kind": "diagnosis", "system": "ICD10", "code": code_names(50_000)[code]}
    return tables | {"codes": pd.DataFrame(codes)}


def evaluation_costs(folder: Path, name: str, tables: dict[str, pd.DataFrame]) -> dict[str, float]:
    """Every task that the cohort supports, with every floor. The outcome is a code that 1 visit in 10 or 20 has."""
    (folder / name).mkdir()
    for table, frame in tables.items():
        frame.to_csv(folder / name / f"{table}.csv", index=False)
    run = folder / f"{name}-run"
    measured("train", "train", "--data", folder / name, "--config", "demo", "--out", run, "--set", *BRIEFLY)
    shares = tables["codes"].code.value_counts() / len(tables["visits"])
    return measured(f"eval_{name}", "eval", run, "--outcome", shares[shares < 0.1].index[0])


def planned(records: Path, devices: int) -> dict[str, float]:
    command = [sys.executable, "-m", "mpvaa_jax", "plan", "--data", records, "--config", "tpu", "--json"]
    command += ["--devices", str(devices), "--set", "runtime.workers=1"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def wide(folder: Path) -> dict[str, float]:
    tables = {name: table.to_pandas() for name, table in hospital_tables(0, 8000).items()}
    rng = np.random.default_rng(0)
    rows = len(tables["codes"])
    is_rare = rng.random(rows) < 0.5
    tables["codes"]["code"] = code_names(72_000)[
        np.where(is_rare, rng.integers(72_000, size=rows), zipf(rng, 72_000, rows))
    ]
    tables["labs"]["item"] = zipf(rng, 1000, len(tables["labs"]))
    words = ["".join(letters) for letters in rng.choice(list("abcdefghiklmnop"), (300, 7))]
    texts = [" ".join(own) for own in rng.choice(words, (len(tables["visits"]), 6))]
    tables["notes"] = tables["visits"][["visit_id"]].assign(text=texts)
    (folder / "wide").mkdir()
    for name, table in tables.items():
        table.to_csv(folder / "wide" / f"{name}.csv", index=False)
    return {f"wide_{name}": value for name, value in planned(folder / "wide", devices=4).items()}


def feed(folder: Path) -> dict[str, float]:
    write_synthetic(folder / "mimic", 7499, seed=0)
    plan = planned(folder / "mimic", devices=8)
    most_taken = plan["events_a_step"] / plan["fastest_step_seconds"]
    return {
        "fill": plan["fill"],
        "useful_share": plan["useful_share"],
        "rounds_a_step": plan["rounds_a_step"],
        "feed_events_a_core_second": plan["feed_events_per_second"],
        "events_a_second_at_peak": most_taken,
        "feed_of_16_cores_over_peak": 16 * plan["feed_events_per_second"] / most_taken,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--patients", type=int, default=1_000_000, help="of `store`, which also tries a tenth")
    parser.add_argument("--vectors", type=int, default=1_000_000)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["MPVAA_CACHE"] = str(folder / "cache")
        if "store" in args.parts:
            results |= growth(folder, args.patients)
        if "codes" in args.parts:
            results |= evaluation_costs(folder, "codes", many_codes())
        if "visits" in args.parts:
            results |= evaluation_costs(folder, "visits", outpatient_tables(np.full(200, 1000)))
        if "vectors" in args.parts:
            results |= vector_costs(folder, args.vectors)
        if "feed" in args.parts:
            results |= feed(folder)
        if "wide" in args.parts:
            results |= wide(folder)
    report(results, as_json=args.json)


if __name__ == "__main__":
    main()
