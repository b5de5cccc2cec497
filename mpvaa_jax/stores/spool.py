"""Copies a table's rows to Parquet as they are stored, each with its place and with the ids that it names."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from mpvaa_jax.readers.formats.omop.concepts import NO_CONCEPT
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.delimited import Columns
from mpvaa_jax.records import categories
from mpvaa_jax.stores.shard_folder import ID_COLUMNS, ShardTable

_VALUE = "value_"
"""Starts the names of the table's own columns."""
_BYTES_A_ROW = 256
"""A row counts as one row more for each so many bytes of it, so that a shard of notes is no larger than others."""
_ROW_GROUP_BYTES = 1 << 24
_LISTING_VISITS = ("visits", "admissions", "visit_occurrence", "data", "patient", "encounter")
"""The tables that say whose each visit is."""


@dataclass(frozen=True)
class Spool:
    """One file of copied rows. A table has one for each schema among its parts.

    Attributes:
        name: The file's name.
        table: The table's name.
        schema: The types of the table's own columns, as Arrow serialises them, in hexadecimal.
        rows_at_once: How many of its rows to handle at a time.
    """

    name: str
    table: str
    schema: str
    rows_at_once: int

    @property
    def lists_visits(self) -> bool:
        """Whether its table says whose each visit is."""
        return self.table in _LISTING_VISITS

    def columns_of(self, rows: pa.Table) -> Columns:
        """Gives copied rows their own types back."""
        schema = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(self.schema)))
        return {field.name: _restored(rows[_VALUE + field.name].combine_chunks(), field.type) for field in schema}


def _portable(values: pa.Array) -> pa.Array:
    """Changes the types that DuckDB would round or move to another time zone."""
    if pa.types.is_temporal(values.type):
        return values.view(f"int{values.type.bit_width}")
    if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
        return values.cast(pa.string())
    return values


def _restored(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_null(kind):
        return pa.nulls(len(values))
    return values.view(kind) if pa.types.is_temporal(kind) else values.cast(kind)


def _ids(chunk: Chunk, names: list[str], table: str) -> pa.Array:
    """Reads the first of these columns that the chunk has, as the reader will."""
    name = next((name for name in names if name in chunk), "")
    ids = chunk.ids(name)
    if name == "visit_occurrence_id" and table not in _LISTING_VISITS:
        ids = categories.relabel(ids, lambda labels: labels.mask(labels == NO_CONCEPT))
    return pa.array(ids).dictionary_decode().cast(pa.string())


def spool_table(table: ShardTable, folder: Path) -> list[Spool]:
    """Copies the columns of a table that its reader wants.

    Returns the files. Each has the columns part, row, weight, patient, visit and note, and then the table's own.
    """
    spools: dict[pa.Schema, Spool] = {}
    writers: dict[pa.Schema, pyarrow.parquet.ParquetWriter] = {}
    id_names = {kind: [name for name in table.wanted if name in names] for kind, names in ID_COLUMNS.items()}
    with contextlib.ExitStack() as files:
        for number, source in enumerate(table.parts):
            part = table.open(source, table.wanted)
            for columns, rows in part.batches([name for name in table.wanted if name in part.columns]):
                if not len(rows):
                    continue
                values = pa.table(columns)
                row_bytes = values.nbytes / len(rows)
                chunk = Chunk(part, columns, rows)
                copied = pa.table(
                    {
                        "part": np.full(len(rows), number, np.int32),
                        "row": rows,
                        "weight": np.full(len(rows), 1 + row_bytes // _BYTES_A_ROW, np.int32),
                        **{kind: _ids(chunk, names, table.name) for kind, names in id_names.items()},
                        **{_VALUE + name: _portable(column) for name, column in columns.items()},
                    }
                )
                if values.schema not in spools:
                    name = f"{table.name}-{len(spools)}.parquet"
                    schema = values.schema.serialize().to_pybytes().hex()
                    rows_at_once = int(_ROW_GROUP_BYTES / (row_bytes + _BYTES_A_ROW / 4)) + 1
                    spools[values.schema] = Spool(name, table.name, schema, rows_at_once)
                    writer = pyarrow.parquet.ParquetWriter(folder / name, copied.schema)
                    writers[values.schema] = files.enter_context(writer)
                writers[values.schema].write_table(copied, spools[values.schema].rows_at_once)
    return list(spools.values())
