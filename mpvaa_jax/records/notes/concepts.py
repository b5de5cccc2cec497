"""Concepts in notes, from a user's lexicon or from annotations made elsewhere."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pandas as pd

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.notes.lexicons import open_lines, read_lexicon
from mpvaa_jax.records.notes.words import Matcher, Words, blocks, word_starts
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.table import SUFFIX, Reading, Table

_MMI_FIELDS = 9


def add_concepts(cohort: Cohort, reading: Reading) -> Cohort:
    """With both options, the annotations give the spans and the lexicon ties their concepts to codes."""
    options = reading.options
    if not (options.lexicon or options.annotations):
        return cohort
    if cohort.notes.empty:
        warn("data.lexicon or data.annotations is set, but the cohort has no notes.")
    if options.lexicon:
        terms, links = read_lexicon(Path(options.lexicon), cohort.codes.code.cat.categories, reading)
        cohort = dataclasses.replace(cohort, links=links)
        if not options.annotations:
            cohort = dataclasses.replace(cohort, spans=_match(cohort, terms))
    if options.annotations:
        cohort = with_character_spans(cohort, _read_spans(Path(options.annotations), reading), "annotations", reading)
    if len(cohort.notes) and cohort.spans.empty:
        raise InputError(
            f"{options.annotations or options.lexicon} marks no concept in any note. Check its terms or note ids."
        )
    return dataclasses.replace(cohort, rows=dict(reading.rows), dropped=dict(sorted(reading.dropped.items())))


def _spans_table(frames: list[pd.DataFrame], cohort: Cohort) -> pd.DataFrame:
    if not frames:
        return cohort.spans
    spans = pd.concat(frames).drop_duplicates().sort_values(["note", "start", "stop", "concept"], ignore_index=True)
    concept = text.concatenate([text.categorical(np.arange(len(spans)), spans.concept)])
    return spans.astype(dict.fromkeys(["note", "start", "stop"], np.int32)).assign(concept=concept)


def _match(cohort: Cohort, terms: pd.DataFrame) -> pd.DataFrame:
    matcher, concepts, frames = Matcher(terms.term), terms.concept.to_numpy(object), []
    for first, texts in blocks(cohort.notes.text, cohort.notes.visit.to_numpy()):
        words = Words.of(texts)
        found = matcher.find(words)
        note = words.text[found.start]
        base = words.firsts(len(texts))[note]
        columns = {"note": note + first, "start": found.start - base, "stop": found.stop - base}
        frames.append(pd.DataFrame(columns | {"concept": concepts[found.phrase]}))
    return _spans_table(frames, cohort)


def with_character_spans(cohort: Cohort, rows: pd.DataFrame, name: str, reading: Reading) -> Cohort:
    """`rows` has note_id, concept, and start and end as character offsets."""
    if rows.empty:
        return cohort
    ids = cohort.notes.note_id.astype("string")
    if ids[ids.isin(rows.note_id)].dropna().duplicated().any():
        raise InputError("Annotations need each note to have its own id. Add a note_id column to the notes.")
    note = rows.note_id.map(pd.Series(ids.index, ids)[~ids.duplicated().to_numpy()])
    usable = note.notna() & rows.notna().all(axis=1)
    reading.dropped[f"{name}: unknown note, or no concept or position"] += int((~usable).sum())
    frames = []
    for number, own in rows[usable].groupby(note[usable].astype(int)):
        body = cohort.notes.text.iloc[number]
        starts = word_starts(body)
        start, stop = np.searchsorted(starts, own.start, side="right") - 1, np.searchsorted(starts, own.end)
        inside = ((own.start >= 0) & (own.start < len(body))).to_numpy() & (stop > np.maximum(start, 0))
        reading.dropped[f"{name}: position outside its note"] += int((~inside).sum())
        columns = {"note": number, "start": np.maximum(start, 0), "stop": stop, "concept": own.concept}
        frames.append(pd.DataFrame(columns)[inside])
    reading.dropped = +reading.dropped
    return dataclasses.replace(
        cohort, spans=_spans_table(frames, cohort), dropped=dict(sorted(reading.dropped.items()))
    )


def _read_spans(path: Path, reading: Reading) -> pd.DataFrame:
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    if path.exists() and files and not SUFFIX.search(files[0].name):
        return pd.DataFrame(
            [span for file in files for span in _read_mmi(file, reading)],
            columns=["note_id", "start", "end", "concept"],
        )
    table = Table.of(path, "annotations", reading)
    note, concept = table.pick(["note_id", "visit_id"], ["concept", "cui"])
    return table.frame(
        lambda c: {
            "note_id": c.ids(note),
            "start": c.numbers("start"),
            "end": c.numbers("end"),
            "concept": c.ids(concept),
        },
        [note, "start", "end", concept],
    )


def _read_mmi(path: Path, reading: Reading) -> list[tuple[str, int, int, str]]:
    """MetaMap's fielded output: id|MMI|score|name|CUI|types|triggers|location|positions|tree codes."""
    spans = []
    with open_lines(path) as lines:
        for number, line in enumerate(filter(str.strip, lines), 1):
            fields = line.rstrip("\r\n").split("|")
            reading.rows["annotations"] += 1
            if len(fields) > 1 and fields[1] in ("AA", "UA"):
                reading.dropped["annotations: abbreviation line"] += 1
                continue
            if len(fields) < _MMI_FIELDS or fields[1] != "MMI":
                raise InputError(
                    f"{path}, line {number}, is not MetaMap MMI output. "
                    "A span table must end in .csv, .tsv or .parquet."
                )
            # Without ids in its input MetaMap writes a placeholder, and the file's name is the note's id.
            note = (
                path.name.split(".")[0]
                if fields[0].strip("'") in ("USER", "00000000")
                else fields[0].strip("'").removesuffix(".txt")
            )
            # A trigger may hold a bar, so the positions are found from the right.
            positions = next((field for field in fields[:6:-1] if re.fullmatch(r"[\d/,;\[\]]+", field)), "")
            spans += [
                (note, int(at), int(at) + int(size), fields[4]) for at, size in re.findall(r"(\d+)/(\d+)", positions)
            ]
    return spans
