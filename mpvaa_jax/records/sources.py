"""Picks the reader for a folder, and adds what all formats share: note concepts and the cache."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.records import cache
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.formats import meds, mimic, omop, plain
from mpvaa_jax.records.notes.concepts import add_concepts
from mpvaa_jax.records.tables.table import Folder, Reading, Table

SYNTHETIC_MARKER = "SYNTHETIC.txt"
_READERS: dict[str, Callable[[Folder], Cohort]] = {
    "plain": plain.read_folder,
    "mimic3": mimic.read_mimic3,
    "mimic4": mimic.read_mimic4,
    "meds": meds.read_folder,
    "omop": omop.read_folder,
}


def detect_format(folder: Folder) -> str:
    if folder.find("visits"):
        return "plain"
    if folder.find("hosp/admissions", "hosp/patients"):
        return "mimic4"
    if folder.find("admissions", "diagnoses_icd"):
        patients = folder.find("patients")
        return "mimic4" if patients and "anchor_age" in patients.columns(["subject_id", "anchor_age"]) else "mimic3"
    if folder.find("visit_occurrence", "person"):
        return "omop"
    if folder.find("codes"):
        return "plain"
    if (events := folder.find("data")) and "subject_id" in events.columns(["subject_id"]):
        return "meds"
    raise InputError(
        f"{folder.path} holds no data set that can be read. Expected visits and codes tables (plain), ADMISSIONS "
        "(MIMIC-III), hosp/admissions (MIMIC-IV), data/**/*.parquet (MEDS) or visit_occurrence (OMOP)."
    )


def read_folder(path: str | os.PathLike[str], options: DataConfig) -> Cohort:
    if "://" in str(path):
        raise InputError(f"Data is read from local folders, not from {path}. Copy it here, or mount the bucket.")
    root = Path(path).expanduser().resolve()
    if not root.is_dir():
        raise InputError(
            f"{path} is a file: give the folder that holds the tables."
            if root.exists()
            else f"The data folder {path} does not exist."
        )
    files = {name: getattr(options, name) for name in ("lexicon", "annotations")}
    options = dataclasses.replace(options, **{name: os.path.abspath(file) for name, file in files.items() if file})

    def read() -> Cohort:
        folder = Folder(root, Reading(options))
        cohort = _READERS[detect_format(folder) if options.format == "auto" else options.format](folder)
        return dataclasses.replace(add_concepts(cohort, folder.reading), synthetic=(root / SYNTHETIC_MARKER).exists())

    cohort = cache.cached(root, options, read) if options.cache else read()
    return dataclasses.replace(cohort, origin={"path": str(root), "options": dataclasses.asdict(options)})


def read_frames(
    visits: pd.DataFrame,
    codes: pd.DataFrame,
    labs: pd.DataFrame | None,
    notes: pd.DataFrame | None,
    options: DataConfig,
) -> Cohort:
    reading = Reading(options)
    cohort = plain.read_tables(
        Table.of(visits, "visits", reading),
        Table.of(codes, "codes", reading),
        None if labs is None else Table.of(labs, "labs", reading),
        None if notes is None else Table.of(notes, "notes", reading),
    )
    return dataclasses.replace(add_concepts(cohort, reading), origin={"options": dataclasses.asdict(options)})
