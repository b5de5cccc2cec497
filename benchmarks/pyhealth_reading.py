"""PyHealth 2 on the files of reading.py, up to its table of events. It runs in PyHealth's own environment."""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from pyhealth.datasets import BaseDataset


def table(name: str, timestamp: str | None, attributes: list[str], *join: dict) -> dict:
    described = {"file_path": f"{name}.csv.gz", "patient_id": "subject_id", "timestamp": timestamp}
    return described | {"attributes": attributes, "join": list(join)}


def joined(name: str, on: str, columns: list[str]) -> dict:
    return {"file_path": f"{name}.csv.gz", "on": on, "how": "inner", "columns": columns}


# Its own MIMIC-III description, cut to the columns that the generated files have.
TABLES = {
    "patients": table("PATIENTS", None, ["gender", "dob"]),
    "admissions": table("ADMISSIONS", "admittime", ["hadm_id", "dischtime"]),
    "diagnoses_icd": table(
        "DIAGNOSES_ICD", "dischtime", ["hadm_id", "icd9_code"], joined("ADMISSIONS", "hadm_id", ["dischtime"])
    ),
    "labevents": table(
        "LABEVENTS", "charttime", ["itemid", "label", "value", "valuenum"], joined("D_LABITEMS", "itemid", ["label"])
    ),
}


def watch(peak: list[int]) -> None:
    """The memory of this process and its workers together."""
    while True:
        try:
            own = psutil.Process()
            peak[0] = max(peak[0], sum(process.memory_info().rss for process in [own, *own.children(recursive=True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.2)


if __name__ == "__main__":
    peak = [0]
    threading.Thread(target=watch, args=(peak,), daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tables.yaml").write_text(json.dumps({"version": "1.4", "tables": TABLES}))
        start = time.perf_counter()
        dataset = BaseDataset(sys.argv[1], list(TABLES), config_path=f"{scratch}/tables.yaml", cache_dir=scratch)
        patients = len(dataset.unique_patient_ids)
        print(json.dumps({"seconds": time.perf_counter() - start, "peak_gb": peak[0] / 1e9, "patients": patients}))
