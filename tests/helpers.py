"""Small made-up cohorts, and ways to run the command line."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import mpvaa_jax as mpvaa

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.toml"
TINY_SKETCH = ROOT / "tests" / "tiny-sketch.toml"
FAMILIES = 4
WORDS = ["stable", "worse", "improving", "severe", "resolved", "recurrent"]


def code_name(family, member):
    return f"{'abcd'[family]}{'klmnop'[member]}osis"


def frames_of(patients, seed):
    """Each patient keeps to one of four families of codes. Family 0 tends to get heart failure."""
    rng = np.random.default_rng(seed)
    visits, codes, labs, notes = [], [], [], []
    for number in range(patients):
        patient, family, age = f"pt{number:04d}x", rng.integers(FAMILIES), rng.integers(0, 90)
        gender, start = (
            rng.choice(["M", "F"]),
            pd.Timestamp("2020-01-13") + pd.Timedelta(days=int(rng.integers(300))),
        )
        for step in range(rng.integers(1, 5)):
            visit, end = f"{patient}-{step}", start + pd.Timedelta(days=int(rng.integers(1, 6)))
            visits.append((patient, visit, start, end, age + step, gender, float(rng.integers(40, 110)), "inpatient"))
            members = rng.choice(6, rng.integers(1, 4), replace=False)
            codes += [(visit, "diagnosis", "ICD9", f"{family + 5}0{m}1", code_name(family, m)) for m in members]
            if rng.random() < (0.6 if family == 0 else 0.1):
                codes.append((visit, "diagnosis", "ICD9", "4280", "heart failure"))
            if rng.random() < 0.7:
                codes.append((visit, "medication", "NDC", f"{family * 2 + rng.integers(2) + 1:011d}", None))
            if rng.random() < 0.2:
                codes.append((visit, "procedure", "ICD9", f"0{family}11", None))
            labs += [
                (visit, item, round(rng.normal(5, 2), 2), 4, 6.5) for item in ("sodium", "urea") if rng.random() < 0.6
            ]
            if rng.random() < 0.7:
                said = [
                    f"{rng.choice(WORDS)} {code_name(family, m)} {rng.choice(WORDS)}"
                    for m in members
                    if rng.random() < 0.6
                ]
                notes.append((visit, " ".join(["patient arrived feeling poorly", *said])))
            start = end + pd.Timedelta(days=int(rng.integers(1, 90)))
    return {
        "visits": pd.DataFrame(
            visits, columns=["patient_id", "visit_id", "start", "end", "age", "gender", "weight_kg", "type"]
        ),
        "codes": pd.DataFrame(codes, columns=["visit_id", "kind", "system", "code", "name"]),
        "labs": pd.DataFrame(labs, columns=["visit_id", "item", "value", "low", "high"]),
        "notes": pd.DataFrame(notes, columns=["visit_id", "text"]),
    }


def write_frames(frames, folder, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in frames.items():
        frame.to_csv(folder / f"{name}.csv", index=False, **options)
    return folder


def write_files(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def read_files(folder, options=None, **files):
    """Writes CSV files, whose names spell a subfolder with two underscores, and reads them without the cache."""
    for name, content in files.items():
        *subfolders, stem = name.split("__")
        write_files(folder.joinpath(*subfolders), **{stem: content})
    return mpvaa.read(folder, cache=False, **(options or {}))


def read_meds(folder, rows, columns="time code visit_id", **options):
    """Reads one patient's events."""
    (folder / "data").mkdir(parents=True, exist_ok=True)
    events = pd.DataFrame(rows, columns=columns.split()).assign(subject_id=1)
    times = {name: pd.to_datetime(events[name], format="ISO8601") for name in ("time", "end") if name in events}
    events.assign(**times).to_parquet(folder / "data" / "0.parquet")
    return mpvaa.read(folder, cache=False, **options)


def spelled(times):
    return [f"{pd.Timestamp(time, unit='s'):%Y-%m-%d %H:%M}" for time in times]


def doubt_with(cohort, *words):
    """Gives the cohort's one doubt that has all these words."""
    (doubt,) = (doubt for doubt in cohort.doubts if all(word in doubt for word in words))
    return doubt


OMOP = {
    "person": "person_id,year_of_birth,gender_concept_id\n1,1960,8507\n",
    "visit_occurrence": "person_id,visit_occurrence_id,visit_concept_id,visit_start_datetime,visit_end_datetime\n"
    "1,1,9201,2021-03-01 10:00,2021-03-09 12:00\n",
    "condition_occurrence": "person_id,visit_occurrence_id,condition_concept_id\n1,1,5\n",
    "procedure_occurrence": "person_id,procedure_concept_id\n",
    "drug_exposure": "person_id,drug_concept_id\n",
}
MIMIC = {
    "admissions": "subject_id,hadm_id,admittime,dischtime\n1,1,2021-03-01 10:00,2021-03-09 12:00\n",
    "patients": "subject_id,gender,anchor_age,anchor_year\n1,F,60,2021\n",
    "diagnoses_icd": "subject_id,hadm_id,icd_code,icd_version\n1,1,4019,9\n",
    "procedures_icd": "subject_id,hadm_id,icd_code,icd_version\n",
    "prescriptions": "subject_id,hadm_id,ndc\n",
}
PLAIN = {
    "visits": "patient_id,visit_id,start,end,type\n1,1,2021-03-01 10:00,2021-03-09 12:00,inpatient\n",
    "codes": "visit_id,kind,system,code\n1,diagnosis,ICD9,4019\n",
}
"""The same one stay, in three formats."""


def codes_by_visit(cohort, prefix=""):
    rows = zip(cohort.visits.visit_id.to_numpy()[cohort.codes.visit], cohort.codes.code, strict=True)
    return {(visit, code) for visit, code in rows if code.startswith(prefix)}


@contextlib.contextmanager
def optimised():
    """Compiles with XLA's optimisations, which pay for themselves in a training of hundreds of steps."""
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", True)


def environment(devices=1):
    return os.environ | {
        "JAX_PLATFORMS": "cpu" if devices > 1 else os.environ["JAX_PLATFORMS"],
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    }


def python(*args, devices=1, check=True, **options):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=environment(devices),
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


def cli(*args):
    from mpvaa_jax.cli import main

    return main([str(arg) for arg in args])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, *names, text="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def assert_same_cohort(store, cohort):
    """Checks that a store holds what one reading of its folder gives. Some tables have no order."""
    assert store.patient_ids.equals(cohort.patient_ids)
    assert (store.fingerprint, repr(store).partition(", in ")[0] + ")") == (cohort.fingerprint, repr(cohort))
    pd.testing.assert_frame_equal(store.patients, cohort.patients)
    for name in ("dated", "format", "synthetic", "names", "parts", "rows", "dropped", "timeline_only", "unread"):
        assert getattr(store, name) == getattr(cohort, name), name
    assert sorted(store.doubts) == sorted(cohort.doubts)
    whole = store.whole()
    assert whole.fingerprint == cohort.fingerprint
    for name in ("patients", "gaps", "visits", "stays", "codes", "notes", "documents", "spans"):
        pd.testing.assert_frame_equal(getattr(whole, name), getattr(cohort, name), obj=name, check_categorical=False)


def labels_of(frames, kind):
    """A label of each kind for every visit, which follows from its patient's family of codes."""
    rng = np.random.default_rng(0)
    visits, codes = frames["visits"], frames["codes"].query("kind == 'diagnosis' and code != '4280'")
    family = visits.visit_id.map(codes.groupby("visit_id").code.first().str[0].astype(int) - 5).to_numpy()
    seen = np.where(rng.random(len(family)) < 0.85, family, rng.integers(FAMILIES, size=len(family)))
    event, end = rng.exponential(30 / 3.0**family), rng.exponential(30, len(family))
    columns = {
        "binary": {"label": seen < 2},
        "multiclass": {"label": np.array(["=home", "ward", "<b>ICU", "$hospice$"])[seen]},
        "multilabel": {"label_odd": seen % 2, "label_high": seen // 2},
        "regression": {"label": 1000 * (family + rng.normal(size=len(family)) / 2)},
        "survival": {"duration": np.minimum(event, end), "event": event < end},
    }
    return visits[["patient_id", "end"]].rename(columns={"end": "time"}).assign(**columns[kind])
