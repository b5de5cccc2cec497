"""Picks the reader for a folder, and adds what all formats share: names, concepts, and the judging of the whole."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from mpvaa_jax.config import Config, DataConfig
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.files import in_bucket
from mpvaa_jax.readers.codes.naming import with_names_and_matches
from mpvaa_jax.readers.doubts import conclude, repeat_doubts, with_doubts
from mpvaa_jax.readers.formats import eicu, fhir, meds, mimic, omop, plain
from mpvaa_jax.readers.notes.concepts import add_concepts
from mpvaa_jax.readers.tables.folder import Folder, some_of
from mpvaa_jax.readers.tables.listing import READABLE_KINDS
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.records.cohort import Cohort

SYNTHETIC_MARKER = "SYNTHETIC.txt"
"""A file of this name marks its folder as holding made-up patients."""
READING_RULES = 3
"""Raise it when the same files come to read differently. A run stores it, to tell that from a change of the files."""
_ONE_FILE = ("lexicon", "annotations", "matches")
_READERS: dict[str, Callable[[Folder], Cohort]] = {
    "plain": plain.read_folder,
    "mimic3": mimic.read_mimic3,
    "mimic4": mimic.read_mimic4,
    "meds": meds.read_folder,
    "omop": omop.read_folder,
    "eicu": eicu.read_folder,
    "fhir": fhir.read_folder,
}


def _completed(records: Cohort, reading: Reading) -> Cohort:
    return add_concepts(with_names_and_matches(records, reading), reading)


def read_frames(frames: dict[str, pd.DataFrame], settings: dict[str, Any]) -> Cohort:
    """Reads plain tables that are DataFrames, by name, with some `data.*` settings."""
    reading = Reading(with_absolute_paths(Config().replace({"data": settings}).data))

    def read() -> Cohort:
        tables = {name: Table.of(frame, name, reading) for name, frame in frames.items()}
        records = _completed(plain.read_tables(tables), reading)
        conclude(records, reading)
        return records

    records = with_doubts(read)
    repeat_doubts(records)
    return dataclasses.replace(records, origin={"options": dataclasses.asdict(reading.options)})


def format_of(root: Path, options: DataConfig) -> str:
    """Says which format to read a folder as."""
    return detect_format(Folder(root, Reading(options))) if options.format == "auto" else options.format


def detect_format(folder: Folder) -> str:
    """Tells a data set's format from the tables that it has."""
    format_name = _format_by_tables(folder)
    if format_name:
        return format_name
    subfolders = [path for path in sorted(folder.path.iterdir()) if path.is_dir() and os.access(path, os.R_OK)]
    below = [str(path) for path in subfolders if _format_by_tables(Folder(path, Reading(folder.reading.options)))]
    if not below and any(fhir.resource_files(folder)):
        return "fhir"
    message = f"{folder.path} holds no data set that can be read."
    if below:
        raise InputError(f"{message} There is one in {some_of(below)}: give that folder.")
    message += (
        " Expected codes, labs, notes, events or vectors (plain), ADMISSIONS (MIMIC-III), hosp/admissions (MIMIC-IV), "
        "data/**/*.parquet (MEDS), visit_occurrence (OMOP), patient (eICU), or .ndjson or .json files (FHIR)."
    )
    unread = folder.unread()
    raise InputError(f"{message} It holds {some_of(unread)}." if unread else message)


def _format_by_tables(folder: Folder) -> str | None:
    if folder.find("visits"):
        return "plain"
    if folder.find("hosp/admissions", "hosp/patients"):
        return "mimic4"
    if folder.find("admissions", "diagnoses_icd"):
        patients = folder.find("patients")
        if patients and "anchor_age" in patients.columns(["subject_id", "anchor_age"]):
            return "mimic4"
        return "mimic3"
    if folder.find("visit_occurrence", "person"):
        return "omop"
    if folder.find("codes", "labs", "notes"):
        return "plain"
    events = folder.find("data")
    if events and "subject_id" in events.columns(["subject_id"]):
        return "meds"
    stays = folder.find("patient")
    if stays and "patientunitstayid" in stays.columns(["patientunitstayid"]):
        return "eicu"
    return "plain" if folder.find(*plain.EVENT_TABLES) else None


def local_folder(path: str | os.PathLike[str]) -> Path:
    """Finds a data folder."""
    if in_bucket(path):
        raise InputError(f"Data is read from local folders, not from {path}. Copy it here, or mount the bucket.")
    root = Path(path).expanduser().resolve()
    if not root.exists():
        raise InputError(f"The data folder {path} does not exist.")
    if not root.is_dir():
        raise InputError(f"{path} is a file: give the folder that holds the tables.")
    return root


def with_absolute_paths(options: DataConfig) -> DataConfig:
    """Makes the options mean the same in any working folder, since the cohort and the cache keep them."""
    paths = {name: os.path.abspath(path) for name in _ONE_FILE if (path := getattr(options, name))}
    paths["names"] = os.pathsep.join(os.path.abspath(path) for path in options.names.split(os.pathsep) if path)
    if os.path.isdir(options.name_encoder) or options.name_encoder.startswith("."):
        paths["name_encoder"] = os.path.abspath(options.name_encoder)
    return dataclasses.replace(options, **paths)


def read_tables(folder: Folder, format_name: str) -> Cohort:
    """Runs a format's reader, and applies the user's names, matches and note concepts.

    Returns the records. What is in doubt about them is in `folder.reading.findings`, for `finish_reading`.
    """
    return _completed(_READERS[format_name](folder), folder.reading)


def finish_reading(records: Cohort, folder: Folder) -> Cohort:
    """Judges the reading of a whole data set, and warns of all that it leaves in doubt."""
    conclude(records, folder.reading)
    passed_over = folder.passed_over()
    if passed_over:
        warn(f"A table may be incomplete.{passed_over} A table is one file or folder of its name: {READABLE_KINDS}.")
    is_synthetic = (folder.path / SYNTHETIC_MARKER).exists()
    return dataclasses.replace(records, synthetic=is_synthetic, unread=tuple(folder.unread()))


def read_records(root: Path, options: DataConfig) -> Cohort:
    folder = Folder(root, Reading(options))
    return finish_reading(read_tables(folder, format_of(root, options)), folder)
