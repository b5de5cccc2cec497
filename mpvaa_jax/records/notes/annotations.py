"""Reads annotations that another program made on the notes: a table of spans, or MetaMap's output."""

import re
from pathlib import Path

import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.notes.lexicons import open_lines
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.tables.table import TABLE_SUFFIX, Table

# MetaMap's fielded output is id|MMI|score|name|CUI|types|triggers|location|positions|tree codes.
_ID_FIELD = 0
_TYPE_FIELD = 1
_CONCEPT_FIELD = 4
_TRIGGERS_FIELD = 6
_FEWEST_FIELDS = 9
_ABBREVIATION_TYPES = ("AA", "UA")
_PLACEHOLDER_IDS = ("USER", "00000000")
_Annotation = tuple[str, int, int, str]
"""A note's id, the start and the end in characters, and a concept."""


def read_annotations(path: Path, reading: Reading) -> pd.DataFrame:
    """Reads annotations. Files that are not named as tables are taken for MetaMap's fielded (MMI) output.

    Args:
        path: A file, or a folder of files of one kind.
        reading: The reading that is under way.

    Returns:
        The columns note_id, start, end and concept. The start and the end count characters.

    Raises:
        InputError: The path does not exist, or a file is neither a table of spans nor MetaMap's output.
    """
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    is_metamap = path.exists() and files and not TABLE_SUFFIX.search(files[0].name)
    if not is_metamap:
        return _read_table(Table.of(path, "annotations", reading))
    annotations = []
    for file in files:
        annotations += _read_metamap(file, reading)
    return pd.DataFrame(annotations, columns=["note_id", "start", "end", "concept"])


def _read_table(table: Table) -> pd.DataFrame:
    note_column, concept_column = table.pick(["note_id", "visit_id"], ["concept", "cui"])

    def convert(chunk: Chunk) -> dict[str, object]:
        return {
            "note_id": chunk.ids(note_column),
            "start": chunk.numbers("start"),
            "end": chunk.numbers("end"),
            "concept": chunk.ids(concept_column),
        }

    return table.frame(convert, [note_column, "start", "end", concept_column])


def _read_metamap(path: Path, reading: Reading) -> list[_Annotation]:
    annotations = []
    with open_lines(path) as lines:
        for number, line in enumerate(filter(str.strip, lines), 1):
            fields = line.rstrip("\r\n").split("|")
            reading.rows["annotations"] += 1
            if len(fields) > _TYPE_FIELD and fields[_TYPE_FIELD] in _ABBREVIATION_TYPES:
                reading.dropped["annotations: abbreviation line"] += 1
                continue
            if len(fields) < _FEWEST_FIELDS or fields[_TYPE_FIELD] != "MMI":
                raise InputError(
                    f"{path}, line {number}, is not MetaMap MMI output. "
                    "A span table must end in .csv, .tsv or .parquet."
                )
            note_id = _note_id(fields, path)
            for start, length in re.findall(r"(\d+)/(\d+)", _positions(fields)):
                annotations.append((note_id, int(start), int(start) + int(length), fields[_CONCEPT_FIELD]))
    return annotations


def _note_id(fields: list[str], path: Path) -> str:
    """Without ids in its input MetaMap writes a placeholder, and the file's name is the note's id."""
    written = fields[_ID_FIELD].strip("'")
    if written in _PLACEHOLDER_IDS:
        return path.name.split(".")[0]
    return written.removesuffix(".txt")


def _positions(fields: list[str]) -> str:
    """Finds the field of `start/length` pairs. A trigger may hold a bar, so it is sought from the right."""
    for field in reversed(fields[_TRIGGERS_FIELD + 1 :]):
        if re.fullmatch(r"[\d/,;\[\]]+", field):
            return field
    return ""
