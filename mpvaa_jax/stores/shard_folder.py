"""A data set's folder whose tables of patients give only the rows of one shard."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from jaxtyping import Int
from typing_extensions import override

from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.delimited import Columns
from mpvaa_jax.readers.tables.findings import Findings
from mpvaa_jax.readers.tables.folder import Folder
from mpvaa_jax.readers.tables.parts import Part, Source
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.tables.typed import ConvertedRows

ID_COLUMNS = {
    "patient": ("patient_id", "subject_id", "person_id", "uniquepid"),
    "visit": ("visit_id", "hadm_id", "visit_occurrence_id", "patientunitstayid"),
    "note": ("note_id",),
}
"""The names under which readers ask for ids. A table without any, such as a dictionary, is whole in every shard."""
Batch = tuple[int, Columns, Int[np.ndarray, " rows"]]
"""The number of a table's part, some of its rows, and their numbers in it."""
RowSource = Callable[[str], Iterator[Batch]]
"""Gives one shard's rows of the table with some name, in their order."""


def no_rows(table: str) -> Iterator[Batch]:
    """Stands for a shard without patients."""
    return iter(())


class ShardTable(Table):
    """A table that gives one shard's rows. How it spells dates and numbers is still settled by all of its rows.

    Attributes:
        wanted: The columns that the reader has asked for, if any of them is an id.
    """

    def __init__(self, table: Table, folder: "ShardFolder") -> None:
        super().__init__(table.name, table.parts, table.reading, table.root)
        self._folder = folder
        self._opened: dict[tuple[str, ...], Part] = {}
        self.wanted: list[str] = []

    @override
    def open(self, source: Source, expected: Sequence[str]) -> Part:
        key = (str(source), *expected)
        if key not in self._opened:
            self._opened[key] = super().open(source, expected)
        return self._opened[key]

    @override
    def _stored_chunks(self, required: Sequence[str], wanted: Sequence[str]) -> Iterator[Chunk]:
        ids = {name for names in ID_COLUMNS.values() for name in names if name in wanted}
        if not any(ids.intersection(header) for header in self.headers(wanted)):
            yield from super()._stored_chunks(required, wanted)
            return
        self.wanted = list(dict.fromkeys([*self.wanted, *wanted]))
        is_empty = True
        for number, columns, rows in self._folder.source(self.name):
            part, names = self._checked_part(self.parts[number], required, wanted)
            yield Chunk(part, {name: columns[name] for name in names}, rows)
            is_empty = False
        if is_empty:
            parts = [self._checked_part(source, required, wanted) for source in self.parts]
            part, names = parts[0]
            yield Chunk(part, {name: pa.array([], pa.string()) for name in names}, np.arange(0))


class ShardFolder(Folder):
    """A data set's folder, to be read once for each shard.

    Attributes:
        source: Gives the rows of the present shard.
        tables: The tables that the reader has found, by name.
    """

    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        self.source: RowSource = no_rows
        self.tables: dict[str, ShardTable] = {}
        self._found: dict[tuple[str, ...], Table | None] = {}

    def turn_to(self, source: RowSource, facts: set[str]) -> None:
        """Starts the reading of a shard."""
        self.source = source
        self.reading.rows = Counter()
        self.reading.dropped = Counter()
        self.reading.findings = Findings(facts=set(facts))

    @override
    def find(self, name: str, *others: str) -> Table | None:
        names = (name, *others)
        if names not in self._found:
            self._found[names] = super().find(*names)
        table = self._found[names]
        if table is None:
            return None
        return self.tables.setdefault(table.name, ShardTable(table, self))

    @override
    def converted(self, convert: Callable[[Folder], dict[str, ConvertedRows]]) -> dict[str, Table]:
        if not self.tables:
            self.tables = {name: ShardTable(table, self) for name, table in super().converted(convert).items()}
        return dict(self.tables)
