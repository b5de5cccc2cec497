"""Picks the reader for a folder, and adds what all formats share: note concepts and the cache."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import in_bucket
from mpvaa_jax.records.base import Records
from mpvaa_jax.records.cache import cached
from mpvaa_jax.records.cohort import Cohort, as_cohort
from mpvaa_jax.records.formats import meds, mimic, omop, plain
from mpvaa_jax.records.notes.concepts import add_concepts
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.tables.table import Folder

SYNTHETIC_MARKER = "SYNTHETIC.txt"
"""A file of this name marks its folder as holding made-up patients."""
_READERS: dict[str, Callable[[Folder], Records]] = {
    "plain": plain.read_folder,
    "mimic3": mimic.read_mimic3,
    "mimic4": mimic.read_mimic4,
    "meds": meds.read_folder,
    "omop": omop.read_folder,
}


def read_folder(path: str | os.PathLike[str], options: DataConfig) -> Cohort:
    """Reads a data set in any format, through the cache unless `options.cache` is false.

    Args:
        path: The local folder that holds the tables.
        options: The `data.*` settings.

    Returns:
        The cohort.

    Raises:
        InputError: The path is no local folder, or its tables are missing or cannot be read.
    """
    root = _local_folder(path)
    options = _with_absolute_paths(options)
    read = functools.partial(_read_records, root, options)
    records = cached(root, options, read) if options.cache else read()
    return as_cohort(records, origin={"path": str(root), "options": dataclasses.asdict(options)})


def detect_format(folder: Folder) -> str:
    """Tells a data set's format from the tables that it has.

    Args:
        folder: The data set's folder.

    Returns:
        One of plain, mimic3, mimic4, meds and omop.

    Raises:
        InputError: The folder has the tables of none of them.
    """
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
    if folder.find("codes"):
        return "plain"
    events = folder.find("data")
    if events and "subject_id" in events.columns(["subject_id"]):
        return "meds"
    raise InputError(
        f"{folder.path} holds no data set that can be read. Expected a visits table (plain), ADMISSIONS "
        "(MIMIC-III), hosp/admissions (MIMIC-IV), data/**/*.parquet (MEDS) or visit_occurrence (OMOP)."
    )


def _local_folder(path: str | os.PathLike[str]) -> Path:
    """Resolves the path, and refuses it unless it is a folder on this machine."""
    if in_bucket(path):
        raise InputError(f"Data is read from local folders, not from {path}. Copy it here, or mount the bucket.")
    root = Path(path).expanduser().resolve()
    if not root.exists():
        raise InputError(f"The data folder {path} does not exist.")
    if not root.is_dir():
        raise InputError(f"{path} is a file: give the folder that holds the tables.")
    return root


def _with_absolute_paths(options: DataConfig) -> DataConfig:
    """Makes the options mean the same in any working folder, since the cohort and the cache keep them."""
    if options.lexicon:
        options = dataclasses.replace(options, lexicon=os.path.abspath(options.lexicon))
    if options.annotations:
        options = dataclasses.replace(options, annotations=os.path.abspath(options.annotations))
    return options


def _read_records(root: Path, options: DataConfig) -> Records:
    folder = Folder(root, Reading(options))
    format_name = detect_format(folder) if options.format == "auto" else options.format
    records = _READERS[format_name](folder)
    records = add_concepts(records, folder.reading)
    return dataclasses.replace(records, synthetic=(root / SYNTHETIC_MARKER).exists())
