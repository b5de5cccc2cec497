"""Reads annotations that another program made on the notes: a table of spans, or MetaMap's output."""

import re
from pathlib import Path

import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.delimited import open_lines
from mpvaa_jax.readers.tables.listing import TABLE_SUFFIX
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.tables.table import Table

# MetaMap's fielded output is id|MMI|score|name|CUI|types|triggers|location|positions|tree codes.
_ID_FIELD = 0
_TYPE_FIELD = 1
_CONCEPT_FIELD = 4
_TRIGGERS_FIELD = 6
_FEWEST_FIELDS = 9
_ABBREVIATION_TYPES = ("AA", "UA")
_CONCEPT_TYPES = ("MMI", "MM")
_POSITION = r"(\d+)[/:](\d+)"
"""A start and a length. Older versions part them with a colon."""
_NEGATION_FLAG = r'"-(?!tx-|ti-|ab-)\w*-([01])(?=,|\]?$)'
"""The end of a trigger: its text's closing quote, its part of speech, and 1 if it is negated.
The place of a trigger, such as tx-1, is spelled alike."""
_PLACEHOLDER_IDS = ("USER", "00000000")
_Annotation = tuple[str, int, int, str]
"""A note's id, the start and the end in characters, and a concept."""


def read_annotations(path: Path, reading: Reading) -> pd.DataFrame:
    """Reads annotations. Files that are not named as tables are taken for MetaMap's fielded (MMI) output.

    Returns the columns note_id, start, end and concept. The start and the end count characters.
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
    with open_lines(path, reading.options.encoding) as lines:
        for number, line in enumerate(filter(str.strip, lines), 1):
            fields = line.rstrip("\r\n").split("|")
            reading.rows["annotations"] += 1
            if len(fields) > _TYPE_FIELD and fields[_TYPE_FIELD] in _ABBREVIATION_TYPES:
                reading.dropped["annotations: abbreviation line"] += 1
                continue
            if len(fields) < _FEWEST_FIELDS or fields[_TYPE_FIELD] not in _CONCEPT_TYPES:
                raise InputError(
                    f"{path}, line {number}, is not MetaMap MMI output. "
                    "A span table must end in .csv, .tsv or .parquet."
                )
            note_id = _note_id(fields, path)
            for positions, is_negated in _mentions(fields):
                if is_negated:
                    reading.dropped["annotations: negated term"] += 1
                    continue
                for start, length in re.findall(_POSITION, positions):
                    annotations.append((note_id, int(start), int(start) + int(length), fields[_CONCEPT_FIELD]))
    return annotations


def _note_id(fields: list[str], path: Path) -> str:
    """Without ids in its input MetaMap writes a placeholder, and the file's name is the note's id."""
    written = re.sub(r"\.txt?$", "", fields[_ID_FIELD].strip("'"))
    return path.name.split(".")[0] if written in _PLACEHOLDER_IDS else written


def _mentions(fields: list[str]) -> list[tuple[str, bool]]:
    """Gives the positions of each mention of a line's concept, and whether it is negated.

    A trigger may hold a bar, and older versions part their positions with bars, so fields are told by their form.
    """
    rest = fields[_TRIGGERS_FIELD:]
    places = [place for place, field in enumerate(rest) if re.fullmatch(rf"(?:{_POSITION}|[,;\[\]])+", field)]
    if not places:
        return []
    positions = ";".join(rest[place] for place in places).split(";")
    # The field before the positions says which part of the text they are in.
    triggers = "|".join(rest[: places[0] - 1])
    negated = [flag == "1" for flag in re.findall(_NEGATION_FLAG, triggers)]
    if len(negated) != len(positions):
        negated = [bool(negated) and all(negated)] * len(positions)
    return list(zip(positions, negated, strict=True))
