"""The files of a store. docs/scale.md describes the layout."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa
import pydantic
from etils import epath

from mpvaa_jax.errors import InputError
from mpvaa_jax.files import write_atomically
from mpvaa_jax.migrations.stores import upgraded_index, upgraded_info, upgraded_tables
from mpvaa_jax.readers.tables.findings import Findings
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.schema import Description
from mpvaa_jax.records.vectors import VECTOR

STORE_VERSION = 2
STORE_FILE = "mpvaa-store.json"
"""It is written last, so a folder that has it is a whole store."""
UNFINISHED_FILE = ".mpvaa-preparing"
_INDEX_FILE = "patients.arrow"
SHARDS_FOLDER = "shards"
_SHARD_FILE = "shard.json"
_KEPT_IN_ARROW = {VECTOR.pyarrow_dtype: VECTOR}

T = TypeVar("T")


@dataclass(frozen=True)
class ShardInfo:
    """What shard.json holds.

    Attributes:
        description: The shard's names and counts.
        findings: What the warnings of the whole reading are worded from.
        checksums: The CRC-32 of each table's file, by the table's name.
    """

    description: Description
    findings: Findings
    checksums: dict[str, int]


@dataclass(frozen=True)
class StoreInfo:
    """What mpvaa-store.json holds.

    Attributes:
        format_version: The version of the layout.
        key: A digest of the files and the settings that the store was prepared from.
        options: Those `data.*` settings.
        shards: How many shards there are.
        patients_checksum: The CRC-32 of patients.arrow, which has each patient's shard and numbers of rows.
        sizes: The whole cohort's `sizes`.
        fingerprint: Its `fingerprint`, if that was taken.
        description: Its names and counts.
    """

    format_version: int
    key: str
    options: dict[str, Any]
    shards: int
    patients_checksum: int
    sizes: dict[str, int]
    fingerprint: dict[str, str] | None
    description: Description


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Copy the store again, or prepare a new one.")


def write_json(path: Path, content: Any) -> None:
    """Writes a dataclass as JSON, atomically."""
    write_atomically(epath.Path(path), pydantic.TypeAdapter(type(content)).dump_json(content))


def read_json(path: Path, kind: type[T]) -> T:
    """Undoes `write_json`."""
    try:
        return pydantic.TypeAdapter(kind).validate_json(path.read_bytes())
    except (FileNotFoundError, pydantic.ValidationError):
        raise _damaged(path) from None


def _write_frame(path: Path, frame: pd.DataFrame) -> int:
    """Writes a table as an Arrow file that can be memory-mapped, and gives its checksum."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)
    with pa.memory_map(str(path)) as file:
        return zlib.crc32(file.read_buffer())


def _read_frame(path: Path, checksum: int) -> pd.DataFrame:
    """Undoes `_write_frame`. Text, and numbers that are never missing, stay in the mapped file."""
    if not path.is_file():
        raise _damaged(path)
    content = pa.memory_map(str(path)).read_buffer()
    if zlib.crc32(content) != checksum:
        raise _damaged(path)
    frame = pa.ipc.open_file(content).read_all().to_pandas(split_blocks=True, types_mapper=_KEPT_IN_ARROW.get)
    for name in frame.select_dtypes("category"):
        frame[name] = frame[name].cat.rename_categories(frame[name].cat.categories.astype("string"))
    return frame


def shard_folder(store: Path, number: int) -> Path:
    """Names a shard's folder."""
    return store / SHARDS_FOLDER / f"{number:05d}"


def has_shard(folder: Path) -> bool:
    """Says whether a shard has been written to its end."""
    return (folder / _SHARD_FILE).exists()


def write_shard(folder: Path, cohort: Cohort, findings: Findings) -> None:
    """Writes one shard, in place of any that was there."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _SHARD_FILE).unlink(missing_ok=True)
    checksums = {name: _write_frame(folder / f"{name}.arrow", table) for name, table in cohort.tables.items()}
    write_json(folder / _SHARD_FILE, ShardInfo(Description(**cohort.described()), findings, checksums))


def read_shard_info(folder: Path) -> ShardInfo:
    """Reads what a shard holds besides its tables."""
    return read_json(folder / _SHARD_FILE, ShardInfo)


def read_tables(folder: Path, version: int = STORE_VERSION, only: str = "") -> dict[str, pd.DataFrame]:
    """Reads the tables of a shard, by name. With `only`, the others may be left out."""
    info = read_json(folder / _SHARD_FILE, dict[str, Any])
    try:
        names = [only] if only and version > 1 else info["checksums"]
        tables = {name: _read_frame(folder / f"{name}.arrow", info["checksums"][name]) for name in names}
        return tables if version > 1 else upgraded_tables(tables, info)
    except KeyError:
        raise _damaged(folder / _SHARD_FILE) from None


def read_shard(folder: Path) -> Cohort:
    """Undoes `write_shard`."""
    tables = read_tables(folder)
    editable = {name: tables[name].copy() for name in ("patients", "visits")}  # The others stay in their mapped files.
    return Cohort(**tables | editable, **read_shard_info(folder).description.described())


def write_index(store: Path, index: pd.DataFrame) -> int:
    """Writes the list of a store's patients, and gives its checksum."""
    return _write_frame(store / _INDEX_FILE, index)


def read_index(store: Path, info: StoreInfo) -> pd.DataFrame:
    """Reads patient_id, shard, and how many visits and rows in all each patient has, in the cohort's order."""
    index = _read_frame(store / _INDEX_FILE, info.patients_checksum)
    return index if info.format_version > 1 else upgraded_index(index)


def read_store_info(store: Path) -> StoreInfo:
    """Reads what describes a whole store, or says why it cannot be opened."""
    path = store / STORE_FILE
    if not path.exists():
        raise InputError(f"{store} is an unfinished store. Run the same `mpvaa prepare` again to finish it.")
    info = read_json(path, dict[str, Any])
    version = info.get("format_version")
    if isinstance(version, int) and version > STORE_VERSION:
        raise InputError(f"{store} is a store of format version {version}. Upgrade mpvaa-jax to open it.")
    try:
        return pydantic.TypeAdapter(StoreInfo).validate_python(upgraded_info(info) if version == 1 else info)
    except (KeyError, pydantic.ValidationError):
        raise _damaged(path) from None
