"""Keeps records that have been read, keyed on the files, the options and the reading code.

An entry is one file, `<name>-<key>.joblib.gz`. The name stands for the folder and the options, and the key for
everything that makes an entry stale. joblib stores the tables, and gzip's checksum tells a whole entry from one that
is damaged or still being written.
"""

import dataclasses
import gzip
import hashlib
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import warn
from mpvaa_jax.files import files_under
from mpvaa_jax.records.base import Records

_PACKAGE = Path(__file__).parent.parent
_SUFFIX = ".joblib.gz"
_NOTES_AT_ONCE = 1 << 10
"""Pickling text makes several copies of it, so the notes are stored this many at a time."""
_NOTE_TABLES = ("notes", "other_notes")


def cache_root(options: DataConfig) -> Path:
    """Finds the cache's folder.

    Returns `data.cache_dir`, else `$MPVAA_CACHE`, else `mpvaa-jax` in the user's cache folder. It need not exist yet.
    """
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = options.cache_dir or os.environ.get("MPVAA_CACHE") or user_caches / "mpvaa-jax"
    return Path(root).expanduser().resolve()


def cached(source: Path, options: DataConfig, read: Callable[[], Records]) -> Records:
    """Gives a folder's records from the cache, or reads and keeps them.

    There is one entry for each folder and set of options, so a stale entry is replaced and never piles up.
    A cache that cannot be used gives a warning, and the folder is read without it.

    `read` reads the folder with those settings.
    """
    root = cache_root(options)
    if root.is_relative_to(source):
        warn(f"The cache folder {root} is inside the data folder, so nothing is cached. Set data.cache_dir.")
        return read()
    if os.path.exists(root) and not _only_this_user_writes(root.stat()):
        warn(
            f"The cache folder {root} belongs to another user, or others can write in it, so nothing is cached. "
            "Set data.cache_dir to a folder of your own, or run chmod go-w on this one."
        )
        return read()

    name = _digest((source, options))
    path = root / f"{name}-{_key(source, options)}{_SUFFIX}"
    records = _load(path)
    if records is None:
        records = read()
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            _remove_entries(root, name)
            _store(path, records)
        except OSError as error:
            warn(f"Could not write the cache in {root} ({error.strerror or error}). Set data.cache_dir.")
    return records


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def file_stamps(source: Path, options: DataConfig) -> list[tuple[str, int, int, int]]:
    """Lists what shows that a data set's files have changed.

    Returns the path, the size and the times of each file.
    """
    inputs = [source, *(Path(file) for file in (options.lexicon, options.annotations) if file)]
    stamps = []
    for path in inputs:
        for file in sorted(files_under(path)):
            status = file.stat()
            stamps.append((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamps


def _key(source: Path, options: DataConfig) -> str:
    """Digests the input files' sizes and times, the reading code, and the versions that a pickle depends on."""
    modules = [*sorted((_PACKAGE / "records").rglob("*.py")), _PACKAGE / "arrays.py"]
    code = [module.read_bytes() for module in modules]
    versions = [sys.version_info[:2], joblib.__version__, np.__version__, pd.__version__, pa.__version__]
    return _digest([file_stamps(source, options), code, versions])


def _only_this_user_writes(status: os.stat_result) -> bool:
    """Says whether a file or a folder can be trusted: loading an entry runs whatever code was put in it."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _load(path: Path) -> Records | None:
    """Gives None if the entry is missing, damaged, unfinished, or could have been written by someone else."""
    try:
        with gzip.open(path) as file:
            # The open file is checked too, as a shared folder above the cache lets others swap the whole cache.
            if not _only_this_user_writes(os.fstat(file.fileno())):
                return None
            file.seek(0, os.SEEK_END)  # Reaching the end verifies the checksum, before anything is unpickled.
            file.seek(0)
            return _unpickle(file)
    except Exception:  # A pickle that was cut short can raise nearly anything.
        return None


def _store(path: Path, records: Records) -> None:
    """Writes a new file, readable by its owner alone as it holds patient data."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:  # Another process is writing the same entry.
        return
    try:
        # gzip is here for its checksum. Compressing would make storing and loading slow.
        with open(descriptor, "wb") as raw, gzip.open(raw, "wb", compresslevel=0) as file:
            _pickle(records, file)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _pickle(records: Records, file: gzip.GzipFile) -> None:
    """Writes everything but the notes' text, and then the text of each table of notes in at least one block."""
    tables = {name: getattr(records, name) for name in _NOTE_TABLES}
    blanked = {name: notes.assign(text=None) for name, notes in tables.items()}
    joblib.dump(dataclasses.replace(records, **blanked), file)
    for notes in tables.values():
        for first in _block_starts(notes):
            joblib.dump(notes.text.iloc[first : first + _NOTES_AT_ONCE], file)


def _unpickle(file: gzip.GzipFile) -> Records:
    records = joblib.load(file)
    for name in _NOTE_TABLES:
        notes = getattr(records, name)
        text = pd.concat([joblib.load(file) for _ in _block_starts(notes)])
        records = dataclasses.replace(records, **{name: notes.assign(text=text)})
    return records


def _block_starts(notes: pd.DataFrame) -> range:
    return range(0, max(len(notes), 1), _NOTES_AT_ONCE)


def _remove_entries(root: Path, name: str) -> None:
    """Deletes the entries of one folder and set of options, and nothing else."""
    any_key = "[0-9a-f]" * len(name)
    for path in root.glob(f"{name}-{any_key}{_SUFFIX}"):
        path.unlink(missing_ok=True)
