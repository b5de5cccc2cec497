"""The files of a store. docs/scale.md describes the layout."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa
import pydantic
from etils import epath

from mpvaa_jax.errors import InputError
from mpvaa_jax.files import write_atomically
from mpvaa_jax.records.base import Records
from mpvaa_jax.records.tables.findings import Findings

STORE_VERSION = 2
STORE_FILE = "mpvaa-store.json"
"""It is written last, so a folder that has it is a whole store."""
UNFINISHED_FILE = ".mpvaa-preparing"
PATIENTS_FILE = "patients.arrow"
SHARDS_FOLDER = "shards"
_SHARD_FILE = "shard.json"
_TABLES = (
    "visits", "codes", "labs", "notes", "spans", "links", "sources", "stays", "events", "other_notes", "other_spans",
)  # fmt: skip
_REVISED = "revised_"
T = TypeVar("T")


@dataclass(frozen=True)
class Facts:
    """The fields of `Records` that a whole store and each of its shards keep as JSON. `Records` explains them."""

    dated: bool
    format: str
    synthetic: bool
    names: dict[str, str]
    rows: dict[str, int]
    dropped: dict[str, int]
    timeline_only: dict[str, int]
    doubts: tuple[str, ...]
    unread: tuple[str, ...]
    # A store of version 1 has neither of these.
    units: dict[str, str] = field(default_factory=dict)
    zones: tuple[str, ...] = ()

    @classmethod
    def of(cls, records: Records) -> "Facts":
        """Takes the fields from some records."""
        return cls(**{name: getattr(records, name) for name in cls.__annotations__})


@dataclass(frozen=True)
class ShardInfo:
    """What shard.json holds.

    Attributes:
        facts: The shard's names and counts.
        parts: The data set's own split, by patient id.
        deaths: When each patient who died did so, by id.
        other_patients: The ids of the patients who have no visit.
        findings: What the warnings of the whole reading are worded from.
        checksums: The CRC-32 of each table's file, by the table's name.
    """

    facts: Facts
    parts: dict[str, str]
    deaths: dict[str, float]
    other_patients: tuple[str, ...]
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
        patients_checksum: The CRC-32 of patients.arrow.
        sizes: How many rows each table of the whole cohort has.
        fingerprint: The whole cohort's `fingerprint`.
        event_fingerprint: Its `event_fingerprint`.
        facts: Its names and counts.
    """

    format_version: int
    key: str
    options: dict[str, Any]
    shards: int
    patients_checksum: int
    sizes: dict[str, int]
    fingerprint: dict[str, str]
    event_fingerprint: str
    facts: Facts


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


def write_frame(path: Path, frame: pd.DataFrame) -> int:
    """Writes a table as an Arrow file that can be memory-mapped.

    The index is left out.
    """
    table = pa.Table.from_pandas(frame, preserve_index=False)
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)
    with pa.memory_map(str(path)) as file:
        return zlib.crc32(file.read_buffer())


def read_frame(path: Path, checksum: int) -> pd.DataFrame:
    """Undoes `write_frame`. Text, and numbers that are never missing, stay in the mapped file."""
    if not path.is_file():
        raise _damaged(path)
    content = pa.memory_map(str(path)).read_buffer()
    if zlib.crc32(content) != checksum:
        raise _damaged(path)
    frame = pa.ipc.open_file(content).read_all().to_pandas(split_blocks=True)
    for name in frame.select_dtypes("category"):
        frame[name] = frame[name].cat.rename_categories(frame[name].cat.categories.astype("string"))
    return frame


def shard_folder(store: Path, number: int) -> Path:
    """Names a shard's folder."""
    return store / SHARDS_FOLDER / f"{number:05d}"


def has_shard(folder: Path) -> bool:
    """Says whether a shard has been written to its end."""
    return (folder / _SHARD_FILE).exists()


def write_shard(folder: Path, records: Records, findings: Findings) -> None:
    """Writes one shard, in place of any that was there."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _SHARD_FILE).unlink(missing_ok=True)
    tables = {name: getattr(records, name) for name in _TABLES}
    tables |= {_REVISED + name: table for name, table in records.revisions.items()}
    checksums = {name: write_frame(folder / f"{name}.arrow", table) for name, table in tables.items()}
    info = ShardInfo(Facts.of(records), records.parts, records.deaths, records.other_patients, findings, checksums)
    write_json(folder / _SHARD_FILE, info)


def read_shard_info(folder: Path) -> ShardInfo:
    """Reads what a shard holds besides its tables."""
    return read_json(folder / _SHARD_FILE, ShardInfo)


def read_shard(folder: Path) -> Records:
    """Undoes `write_shard`."""
    info = read_shard_info(folder)
    tables = {name: read_frame(folder / f"{name}.arrow", checksum) for name, checksum in info.checksums.items()}
    revised = [name for name in tables if name.startswith(_REVISED)]
    revisions = {name.removeprefix(_REVISED): tables.pop(name) for name in revised}
    return Records(
        **tables,
        **vars(info.facts),
        parts=info.parts,
        deaths=info.deaths,
        other_patients=info.other_patients,
        revisions=revisions,
    )
