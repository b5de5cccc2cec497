"""The one table layer: finds a table in a folder, and streams it in chunks of typed columns."""

import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.delimited import DelimitedFile, column_name

SUFFIX = re.compile(r"\.(?:[ct]sv(?:\.gz)?|parquet)$", re.IGNORECASE)
_CHUNK_ROWS = 1 << 18
_BATCHES_A_CHUNK = 3
_FREE_TEXT = {
    "text",
    "note_text",
    "name",
    "term",
    "concept_name",
    "long_title",
    "value",
    "value_source_value",
    "text_value",
    "description",
    "lexical_variant",
}
TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame


@dataclass
class Reading:
    """What the tables of one data set share while it is read."""

    options: DataConfig = field(default_factory=DataConfig)
    dropped: Counter[str] = field(default_factory=Counter)
    rows: Counter[str] = field(default_factory=Counter)
    date_orders: set[str] = field(default_factory=set)
    zones: set[str] = field(default_factory=set)


class Table:
    """A table in one or more files, or in a DataFrame."""

    def __init__(self, name: str, parts: Sequence[Path | pd.DataFrame], reading: Reading) -> None:
        self.name, self.parts, self.reading = name, parts, reading

    @classmethod
    def of(cls, source: TableLike, name: str, reading: Reading | None = None) -> "Table":
        """A table that the user pointed at directly."""
        if isinstance(source, pd.DataFrame):
            return cls(name, [source], reading or Reading())
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"{name} must be a DataFrame or a path, not {type(source).__name__}.")
        path = Path(source)
        parts = _parts(path) if path.is_dir() else [path]
        if not parts or not path.exists():
            raise InputError(f"The {name} file {path} does not exist.")
        return cls(name, parts, reading or Reading())

    def columns(self, expected: Sequence[str]) -> list[str]:
        """The header. `expected` helps to find it under title rows."""
        return _Part(self, self.parts[0], expected).columns

    def pick(self, *alternatives: Sequence[str]) -> list[str]:
        """Of each list of names for one column, the first that the table has, or else the first."""
        present = self.columns([name for names in alternatives for name in names])
        return [next((name for name in names if name in present), names[0]) for names in alternatives]

    def chunks(self, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
        """At least one chunk a part. A column in `optional` that the table lacks reads as missing values."""
        for source in self.parts:
            part = _Part(self, source, [*required, *optional])
            absent = [name for name in required if name not in part.columns]
            if absent:
                # Without a match the "header" may be a row of data, and data stays out of messages.
                known = set(part.columns) & {*required, *optional}
                has = f" Its columns are: {', '.join(part.columns[:30])}." if known else ""
                raise InputError(f"{part.label} has no column {' or '.join(absent)}.{has}")
            names = [name for name in dict.fromkeys([*required, *optional]) if name in part.columns]
            for chunk in part.chunks(names):
                self.reading.rows[self.name] += len(chunk)
                yield chunk.drop(chunk.blank(), "blank row")

    def frame(
        self,
        convert: Callable[[Chunk], dict[str, object]],
        required: Sequence[str],
        optional: Sequence[str] = (),
    ) -> pd.DataFrame:
        """The whole of a small table, with each chunk's columns made by `convert`."""
        frames = [pd.DataFrame(convert(chunk)) for chunk in self.chunks(required, optional)]
        plain = [f.astype({name: "string" for name in f if f[name].dtype == "category"}) for f in frames]
        return pd.concat(plain, ignore_index=True)


class _Part:
    """One file or DataFrame of a table."""

    def __init__(self, table: Table, source: Path | pd.DataFrame, expected: Sequence[str]) -> None:
        self.table_name, self.reading, self._source = table.name, table.reading, source
        self.label = f"The {table.name} table" if isinstance(source, pd.DataFrame) else str(source)
        self.settled: dict[str, set[str]] = {}
        self.delimiter, self._text = "", None
        if isinstance(source, pd.DataFrame):
            self._headers = list(source.columns)
        elif source.suffix.lower() == ".parquet":
            try:
                self._headers = pyarrow.parquet.read_schema(source).names
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"{source} is truncated or damaged ({error}). Copy it again.") from None
        else:
            self._text = DelimitedFile(source, expected, table.reading.options)
            self._headers, self.delimiter = self._text.columns, self._text.delimiter
        self.columns = [column_name(header) for header in self._headers]

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        first, limit = 1, self.reading.options.max_field_bytes
        for columns in self._batches(names):
            for name, values in columns.items():
                is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
                if is_text and values.nbytes > limit and (pc.max(pc.binary_length(values)).as_py() or 0) > limit:
                    raise InputError(
                        f"{self.label}: a value of {name} is longer than data.max_field_bytes ({limit:,}). "
                        "Look for a quote that is not closed, or raise the limit."
                    )
            size = len(columns[names[0]])
            yield Chunk(self, columns, np.arange(first, first + size))
            first += size
        if first == 1:
            yield Chunk(self, {name: pa.array([], pa.string()) for name in names}, np.arange(0))

    def _batches(self, names: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        headers = {name: self._headers[self.columns.index(name)] for name in names}
        if self._text:
            yield from _read_ahead(self._text.batches(names, _FREE_TEXT))
        elif isinstance(self._source, pd.DataFrame):
            yield {name: _arrow(self._source.iloc[:, self.columns.index(name)]) for name in names}
        else:
            try:
                file = pyarrow.parquet.ParquetFile(self._source)
                for batch in file.iter_batches(_CHUNK_ROWS, columns=list(headers.values())):
                    yield {name: _decoded(batch[header]) for name, header in headers.items()}
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"{self.label} is truncated or damaged ({error}). Copy it again.") from None


def _read_ahead(batches: Generator[dict[str, pa.Array], None, None]) -> Iterator[dict[str, pa.Array]]:
    """Parses the next few batches on another thread, and joins them: each chunk has a fixed cost."""

    def some() -> dict[str, pa.Array]:
        found = list(itertools.islice(batches, _BATCHES_A_CHUNK))
        return {name: pa.concat_arrays([batch[name] for batch in found]) for name in found[0]} if found else {}

    with contextlib.closing(batches), ThreadPoolExecutor(1) as pool:
        pending = pool.submit(some)
        while columns := pending.result():
            pending = pool.submit(some)
            yield columns


def _decoded(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _arrow(column: pd.Series) -> pa.Array:
    if column.dtype != object:
        return _decoded(pa.array(column, from_pandas=True))
    # Inference would give every timestamp the first one's zone, and rejects numbers mixed with text.
    return _decoded(pa.array(column.astype("string"), from_pandas=True))


def _parts(folder: Path) -> list[Path]:
    visible = (p for p in folder.rglob("*") if not any(s[0] in "._" for s in p.relative_to(folder).parts))
    return sorted(path for path in visible if SUFFIX.search(path.name) and path.is_file())


class Folder:
    """A data set's folder."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading

    def find(self, name: str, *others: str) -> Table | None:
        """The first of these tables that exists, in any letter case. A name may start with a subfolder."""
        for candidate in (name, *others):
            *parents, stem = candidate.split("/")
            folders = [self.path]
            for parent in parents:
                folders = [p for f in folders for p in f.iterdir() if p.name.lower() == parent and p.is_dir()]
            entries = sorted(p for f in folders for p in f.iterdir() if SUFFIX.sub("", p.name).lower() == stem)
            found = [p for p in entries if (_parts(p) if p.is_dir() else SUFFIX.search(p.name))]
            # An unpacked file beside its own archive is one table.
            found = [p for p in found if not (p.suffix.lower() == ".gz" and p.with_suffix("") in found)]
            if len(found) > 1:
                raise InputError(f"{found[0]} and {found[1].name} are both the {stem} table. Remove one.")
            if found:
                return Table.of(found[0], stem, self.reading)
        return None

    def expect(self, name: str) -> Table | None:
        """A table of codes that a data set nearly always has, so that its absence is worth a warning."""
        table = self.find(name)
        if table is None:
            warn(f"{self.path} has no {name} table, so the cohort has none of its codes.")
        return table

    def require(self, name: str, *others: str) -> Table:
        table = self.find(name, *others)
        if table is None:
            raise InputError(f"{self.path} has no {name} table (.csv, .tsv, either gzipped, or .parquet).")
        return table
