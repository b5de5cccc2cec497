"""Divides patients among shards, and sorts the copied rows by shard. DuckDB does the work, and spills it to disk."""

import glob
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from jaxtyping import Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mpvaa_jax.stores.shard_folder import Batch
from mpvaa_jax.stores.spool import Spool

_MEMORY_LIMIT = "1GB"
_THREADS = 2
"""Each thread needs its own share of the memory."""
_NO_ROWS = "SELECT 0 AS part, 0 AS weight, '' AS patient, '' AS visit, '' AS note, false AS lists_visits LIMIT 0"
_OWNERS = """
    CREATE TABLE visit_owners AS
    SELECT visit, min(patient) AS owner FROM ids WHERE lists_visits AND visit IS NOT NULL GROUP BY visit;

    CREATE TABLE note_owners AS
    SELECT note, min(coalesce(patient, owner)) AS owner FROM ids LEFT JOIN visit_owners USING (visit)
    WHERE note IS NOT NULL GROUP BY note;
"""
_WITH_OWNERS = """
    SELECT source.*, coalesce(source.patient, visit_owners.owner, note_owners.owner) AS whose,
        visit_owners.owner AS visit_owner, note_owners.owner AS note_owner
    FROM {source} AS source LEFT JOIN visit_owners USING (visit) LEFT JOIN note_owners USING (note)
"""
_PATIENTS = """
    SELECT whose, sum(weight)::BIGINT AS weight FROM owned WHERE whose IS NOT NULL
    GROUP BY whose ORDER BY min(part), whose
"""
"""Patients of one file stay together, so that a shard has rows of few files."""
_LINKS = "SELECT DISTINCT whose, {owner} AS owner FROM owned WHERE whose <> {owner}"
_SORTED = """
    SELECT coalesce(shard, 0) AS shard, part, row, COLUMNS('^value_')
    FROM ({rows}) LEFT JOIN shards USING (whose) ORDER BY shard
"""


def _connect(folder: Path) -> duckdb.DuckDBPyConnection:
    settings = {
        "memory_limit": _MEMORY_LIMIT,
        "threads": _THREADS,
        "temp_directory": str(folder / "spilled"),
        "preserve_insertion_order": True,  # Without it, DuckDB 2.0 streams even a sorted result out of order.
        "autoinstall_known_extensions": False,
    }
    connection = duckdb.connect(config=settings)  # type: ignore[arg-type]
    connection.execute("SET enable_progress_bar = false")
    return connection


def _shard_numbers(patients: pd.DataFrame, links: pd.DataFrame, shard_rows: int) -> Int[np.ndarray, " patients"]:
    """Fills shard after shard. Patients whose rows name one visit or note stay together, as a reader compares them."""
    ids = pd.Index(patients.whose)
    pairs = (ids.get_indexer(links.whose), ids.get_indexer(links.owner))
    graph = sparse.coo_array((np.ones(len(links)), pairs), (len(ids), len(ids)))
    _, group = connected_components(graph, directed=False)
    group, _ = pd.factorize(group)
    weight = np.bincount(group, patients.weight)
    shard, _ = pd.factorize((np.cumsum(weight) - weight) // shard_rows)
    return shard[group]


def _sorted_file(folder: Path, spool: Spool, shard: int) -> Path:
    return folder / f"shard-{shard}-{spool.name}"


def _by_shard(batches: pa.RecordBatchReader) -> Iterator[tuple[int, pa.RecordBatch]]:
    for batch in batches:
        for shard in pc.unique(batch["shard"]):
            yield shard.as_py(), batch.filter(pc.equal(batch["shard"], shard))


def _write_by_shard(batches: pa.RecordBatchReader, folder: Path, spool: Spool) -> None:
    rows = {}
    for shard, pieces in itertools.groupby(_by_shard(batches), lambda piece: piece[0]):
        rows[shard] = 0
        with pyarrow.parquet.ParquetWriter(_sorted_file(folder, spool, shard), batches.schema) as writer:
            for _, piece in pieces:
                writer.write_batch(piece)
                rows[shard] += len(piece)
    if sum(rows.values()) != pyarrow.parquet.read_metadata(folder / spool.name).num_rows:
        raise OSError(f"DuckDB {duckdb.__version__} did not give back every row of the {spool.table} table in order.")


def sort_into_shards(folder: Path, spools: Sequence[Spool], shard_rows: int, *, by_note: bool) -> int:
    """Writes each shard's rows of each copied file to a file of their own. Rows of nobody's go to shard 0."""
    try:
        with _connect(folder) as connection:
            return _sort(connection, folder, spools, shard_rows, by_note=by_note)
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise OSError(f"Could not sort the rows in {folder}: {error}") from None


def _sort(
    connection: duckdb.DuckDBPyConnection, folder: Path, spools: Sequence[Spool], shard_rows: int, *, by_note: bool
) -> int:
    selects = [_NO_ROWS]
    for number, spool in enumerate(spools):
        file = connection.read_parquet(glob.escape(str(folder / spool.name)), hive_partitioning=False)
        file.select("*" if by_note else "* REPLACE (NULL::VARCHAR AS note)").create_view(f"spool_{number}")
        selects.append(f"SELECT part, weight, patient, visit, note, {spool.lists_visits} FROM spool_{number}")
    connection.execute("CREATE VIEW ids AS " + " UNION ALL ".join(f"({select})" for select in selects))
    connection.execute(_OWNERS)
    connection.execute("CREATE VIEW owned AS " + _WITH_OWNERS.format(source="ids"))

    patients = connection.execute(_PATIENTS).df()
    owners = ["visit_owner", "note_owner"] if by_note else ["visit_owner"]
    links = pd.concat([connection.execute(_LINKS.format(owner=owner)).df() for owner in owners])
    shard = _shard_numbers(patients, links, shard_rows)
    connection.register("shards", pa.table({"whose": pa.array(patients.whose, pa.string()), "shard": shard}))

    for number, spool in enumerate(spools):
        query = _SORTED.format(rows=_WITH_OWNERS.format(source=f"spool_{number}"))
        _write_by_shard(connection.sql(query).to_arrow_reader(spool.rows_at_once), folder, spool)
    return int(shard.max(initial=0)) + 1


def shard_rows_of(folder: Path, spools: Sequence[Spool], shard: int, table: str) -> Iterator[Batch]:
    """Reads back one shard's rows of a table."""
    pieces = []
    for spool in spools:
        file = _sorted_file(folder, spool, shard)
        if spool.table == table and file.exists():
            rows = pyarrow.parquet.ParquetFile(file).read().sort_by([("part", "ascending"), ("row", "ascending")])
            parts, firsts, counts = np.unique(rows["part"], return_index=True, return_counts=True)
            for part, first, count in zip(parts.tolist(), firsts, counts, strict=True):
                pieces.append((part, spool, rows.slice(first, count)))
    for part, spool, rows in sorted(pieces, key=lambda piece: piece[0]):
        yield part, spool.columns_of(rows), rows["row"].to_numpy()
