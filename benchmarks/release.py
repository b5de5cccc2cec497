"""Embedding in this checkout against an earlier one: a single patient, and a whole store.

    git worktree add ../earlier COMMIT
    python benchmarks/release.py ../earlier --patients 100000

Each checkout prepares its own store of the same generated records, and trains its own model for a few steps.
They take turns, and a ratio is the earlier one's CPU time over this one's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import report
from out_of_core import BRIEFLY, measured, write_hospital
from timeline_cost import TYPICAL_VISITS, outpatient_tables

ONE_PATIENT = """
import sys, time, numpy as np, mpvaa_jax as mpvaa
model, cohort = mpvaa.restore(sys.argv[1]), mpvaa.read(sys.argv[2])
ids = cohort.patient_ids[np.argsort(abs(cohort.visits.groupby(cohort.visit_patient).size() - 10))[:50]]
for _ in range(2):  # The first pass compiles.
    seconds = []
    for one in [cohort.select([patient]) for patient in ids]:
        start = time.process_time()
        model.embed(one)
        seconds.append(time.process_time() - start)
print(1000 * np.median(seconds))
"""


def costs(checkout: Path, folder: Path, out: Path) -> dict[str, float]:
    os.chdir(checkout)  # `python -m` and `python -c` import the package of the folder that they start in.
    for config, records in (("default", "outpatients"), ("demo", "few")):
        measured(
            "train", "train", "--data", folder / records, "--config", config, "--out", out / config, "--set", *BRIEFLY
        )
    command = [sys.executable, "-W", "ignore", "-c", ONE_PATIENT, out / "default", folder / "outpatients"]
    one = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    preparing = measured("prepare", "prepare", folder / "many", "--out", out / "store")
    before = os.times()
    embedding = measured("embed", "embed", out / "demo", "--data", out / "store", "--out", out / "vectors.parquet")
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    return preparing | {"one_ms": one, "embed_cpu_seconds": seconds, "embed_peak_gb": embedding["embed_peak_gb"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("earlier", type=Path)
    parser.add_argument("--patients", type=int, default=1_000_000)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    checkouts = {"earlier": args.earlier.resolve(), "now": Path(__file__).resolve().parents[1]}
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["MPVAA_CACHE"] = str(folder / "cache")
        write_hospital(folder / "few", 5000)
        write_hospital(folder / "many", args.patients)
        (folder / "outpatients").mkdir()
        for name, table in outpatient_tables(np.random.default_rng(0).geometric(1 / TYPICAL_VISITS, 3000)).items():
            table.to_csv(folder / "outpatients" / f"{name}.csv", index=False)
        for name, checkout in checkouts.items():
            results |= {f"{name}_{key}": value for key, value in costs(checkout, folder, folder / name).items()}
    for key in ("one_ms", "embed_cpu_seconds"):
        results[f"{key}_ratio"] = results[f"earlier_{key}"] / results[f"now_{key}"]
    report(results, as_json=args.json)


if __name__ == "__main__":
    main()
