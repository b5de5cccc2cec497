"""Scores `default` beside MEDS-Tab and GRU-D on twenty tasks, with each one's CPU time and peak memory.

    python benchmarks/peers physionet data/physionet --out runs/peers
    python benchmarks/peers meps data/meps --out runs/peers

The data is what the converter in examples/ wrote. Each peer is installed into an environment of its own under --out.
The methods run one after another, on one thread, and get the same events, patients, split and draws of few labels.
A method whose results are there is not run again.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import mpvaa_jax as mpvaa
from mpvaa_jax.readers.queries import read_queries
from mpvaa_jax.splits import split_patients
from mpvaa_jax.tasks.study import Study

HERE = Path(__file__).parent
PACKAGES = {
    "mpvaa_default": [],
    "mpvaa_risks": [],
    "meds_tab": ["meds-tab==0.2.*", "pandas"],
    "gru_d": ["torch==2.13.0", "pypots", "pyarrow"],
}
TASKS = 20
HOUR = 3600
ICU_THRESHOLDS = (
    "creatinine > 2", "bun > 40", "lactate > 2", "platelets < 100", "hct < 25", "wbc > 15", "hr > 120", "map < 55",
    "temp > 38.5", "gcs < 9", "ph < 7.3", "na > 145", "glucose > 180", "k > 5", "sysabp > 160", "hco3 < 20",
    "pao2 < 70", "mg > 2.5",
)  # fmt: skip
DIVISIONS = {
    "physionet": {"windows": ["2h", "6h", "12h", "full"], "step_hours": 1, "within": "24h"},
    "meps": {"windows": ["31d", "92d", "183d", "full"], "step_hours": 730.5, "within": "1y"},
}


def events_of(study: Study) -> pd.DataFrame:
    """Lists what the network reads, each event at the time when it became known."""
    stream = study.encoded.stream
    code = pd.Categorical.from_codes(stream.key, [key.replace("//", "/") for key in stream.keys])
    return pd.DataFrame({"subject_id": stream.patient, "time": stream.time, "code": code, "value": stream.value})


def cases_with_labels(study: Study, folder: Path, names: list[str]) -> pd.DataFrame:
    """Gives a row for each patient of the first label file, and a column for each file."""
    paths = {name: folder / "labels" / f"{name}.csv" for name in names}
    cases = read_queries(paths[names[0]], study.cohort).astype({"patient_id": str})
    for name, path in paths.items():
        cases[name] = cases.patient_id.map(pd.read_csv(path, dtype={"patient_id": str}, index_col="patient_id").label)
    patient = study.cohort.patient_ids.get_indexer(cases.patient_id)
    return cases.assign(part=study.parts[patient]).set_index(pd.Index(patient, name="subject_id")).sort_index()


def first_occurrence(events: pd.DataFrame, cases: pd.DataFrame, hours: float) -> pd.Series:
    """Says whether the first of some events comes within some hours, and is NaN where it came before."""
    wait = events.groupby("subject_id").time.min().reindex(cases.index, fill_value=np.inf) - cases.time
    return (wait <= hours * HOUR).astype(float).where(wait > 0)


def cases_of(name: str, folder: Path, study: Study, events: pd.DataFrame) -> pd.DataFrame:
    """Gives a column for each task. After the label files, the tasks are first occurrences of events."""
    if name == "physionet":
        cases = cases_with_labels(study, folder, ["death", "long_stay"])
        cases["time"] -= 24 * HOUR
        for threshold in ICU_THRESHOLDS:
            item, comparison = threshold.split(" ", 1)
            beyond = events[events.code == f"lab/{item}"].query(f"value {comparison}")
            cases[threshold] = first_occurrence(beyond, cases, 24)
        return cases
    cases = cases_with_labels(study, folder, ["admitted", "costly", "poor_health"])
    diagnoses = events[events.code.str.startswith("diagnosis/")].groupby("code", observed=True)
    labels = pd.DataFrame({code: first_occurrence(own, cases, 366 * 24) for code, own in diagnoses})
    return cases.join(labels[labels[cases.part == "train"].sum().nlargest(TASKS - 3).index])


def write_tasks(name: str, folder: Path, out: Path) -> None:
    """Writes what `protocol.py` reads. A peer gets only the events up to the time of asking."""
    cohort = mpvaa.read(folder)
    config = mpvaa.load_config("default")
    study = Study(cohort, split_patients(cohort, config.split).to_numpy(), config, needs_codes=False)
    events = events_of(study)
    cases = cases_of(name, folder, study, events)
    known = events[events.time <= events.subject_id.map(cases.time)]
    out.mkdir(parents=True, exist_ok=True)
    for file, table in (("events", known), ("cases", cases.reset_index())):
        table.assign(time=pd.to_datetime(table.time, unit="s")).to_parquet(out / f"{file}.parquet", index=False)
    (out / "settings.json").write_text(json.dumps(DIVISIONS[name] | {"records": str(folder.resolve())}))


def interpreter(method: str, out: Path) -> Path:
    if not PACKAGES[method]:
        return Path(sys.executable)
    environment = out / "envs" / method.replace("_", "-")
    if not environment.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "-qq", *PACKAGES[method]], check=True)
    return environment / "bin/python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=DIVISIONS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=PACKAGES, default=list(PACKAGES))
    args = parser.parse_args()
    out = args.out.resolve() / args.name
    if not (out / "settings.json").exists():
        write_tasks(args.name, args.data, out)
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for method in args.methods:
        if not (out / f"{method}.csv").exists():
            command = [interpreter(method, args.out), HERE / f"{method}.py", out]
            subprocess.run(command, env=os.environ | one_thread | {"HF_HUB_OFFLINE": "1"}, check=True)
    results = pd.concat({method: pd.read_csv(out / f"{method}.csv", index_col="task") for method in args.methods})
    print(results[["auroc", "auroc@32"]].unstack(0, sort=False).round(3).to_string())
    by_method = results.groupby(level=0, sort=False)
    print("The first task alone:", by_method.first().round(3), sep="\n")
    summary = {"auroc": "mean", "auroc@32": "mean", "cpu_seconds": "last", "peak_gb": "last"}
    print("All tasks:", by_method.agg(summary).round(3), sep="\n")


if __name__ == "__main__":
    main()
