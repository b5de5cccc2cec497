"""Keeps read cohorts, keyed on the files, the options and the reading code."""

import dataclasses
import hashlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import DataWarning, warn
from mpvaa_jax.files import files_under
from mpvaa_jax.records.cohort import Cohort

_TABLES = ("visits", "codes", "labs", "notes", "spans", "links", "sources")
_GROUP_ROWS = 1 << 20


def cache_root(options: DataConfig) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpvaa-jax"
    return Path(options.cache_dir or os.environ.get("MPVAA_CACHE") or home).expanduser().resolve()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _stamps(path: Path) -> list[tuple[object, ...]]:
    files = sorted(files_under(path))
    return [(str(file), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]


def cached(source: Path, options: DataConfig, read: Callable[[], Cohort]) -> Cohort:
    """One entry for each folder and set of options, so a stale entry is replaced and never piles up."""
    root = cache_root(options)
    if root.is_relative_to(source):
        warn(f"The cache folder {root} is inside the data folder, so nothing is cached. Set data.cache_dir.")
        return read()
    entry = root / _digest((source, options))
    inputs = [source, *(Path(file) for file in (options.lexicon, options.annotations) if file)]
    key = _digest([*map(_stamps, inputs), [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]])
    found = _load(entry, key)
    if found is None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            cohort = read()
        found = cohort, [str(warning.message) for warning in caught if warning.category is DataWarning]
        try:
            _store(entry, key, *found)
        except OSError as error:
            warn(f"Could not write the cache in {root} ({error.strerror or error}). Set data.cache_dir.")
    for message in found[1]:
        warn(message)
    return found[0]


def _load(entry: Path, key: str) -> tuple[Cohort, list[str]] | None:
    try:
        checksum, body = (entry / "cohort.json").read_text().split("\n", 1)
        stored = json.loads(body)
        if stored["key"] != key or checksum != _digest(body):
            return None
        tables = {name: _read_table(entry / f"{name}.parquet", stored["categories"][name]) for name in _TABLES}
        return Cohort(**tables, **stored["fields"]), stored["warnings"]
    except (OSError, ValueError, KeyError, pa.ArrowException):
        return None


def _read_table(path: Path, categories: dict[str, list[str]]) -> pd.DataFrame:
    file, columns = pyarrow.parquet.ParquetFile(path, page_checksum_verification=True), {}
    for name in file.schema_arrow.names:
        values = file.read([name]).to_pandas(self_destruct=True)[name]
        if name in categories:
            values = pd.Categorical.from_codes(values.to_numpy(), pd.Index(categories[name], dtype="string"))
        columns[name] = values
        pa.default_memory_pool().release_unused()
    return pd.DataFrame(columns, copy=False)


def _store(entry: Path, key: str, cohort: Cohort, messages: list[str]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    # The folder is readable by its owner alone, as it holds patient data.
    partial = Path(tempfile.mkdtemp(prefix=f".{entry.name}.", dir=entry.parent))
    try:
        categories = {}
        for name in _TABLES:
            table = getattr(cohort, name)
            coded = [column for column in table if table[column].dtype == "category"]
            categories[name] = {column: table[column].cat.categories.tolist() for column in coded}
            plain = pd.DataFrame({c: table[c].array.codes if c in coded else table[c] for c in table}, copy=False)
            pyarrow.parquet.write_table(
                pa.Table.from_pandas(plain, preserve_index=False),
                partial / f"{name}.parquet",
                row_group_size=_GROUP_ROWS,
                use_dictionary=False,
                write_statistics=False,
                write_page_checksum=True,
            )
        fields = {f.name: getattr(cohort, f.name) for f in dataclasses.fields(cohort) if f.name not in _TABLES}
        body = json.dumps({"key": key, "fields": fields, "categories": categories, "warnings": messages})
        (partial / "cohort.json").write_text(f"{_digest(body)}\n{body}")
        shutil.rmtree(entry, ignore_errors=True)
        try:
            partial.rename(entry)
        except OSError:
            if not entry.exists():  # Otherwise another process has just written the same entry.
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
