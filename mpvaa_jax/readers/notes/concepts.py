"""Marks concepts in notes, from a user's lexicon or from annotations made elsewhere."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.notes.annotations import read_annotations
from mpvaa_jax.readers.notes.lexicons import read_lexicon
from mpvaa_jax.readers.notes.words import Matcher, Words, blocks, word_starts
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.schema import CODE_PREFIXES, spans_of, table_of

_UNKNOWN_NOTE = "unknown note, or no concept or position"
_OUTSIDE_NOTE = "position outside its note"


def add_concepts(records: Cohort, reading: Reading) -> Cohort:
    """Applies `data.lexicon` and `data.annotations`.

    With both, the annotations give the spans and the lexicon ties their concepts to codes.
    """
    options = reading.options
    if not (options.lexicon or options.annotations):
        return records
    if options.lexicon:
        keys = records.events.code.cat.categories
        terms, links = read_lexicon(Path(options.lexicon), keys[keys.str.startswith(CODE_PREFIXES)], reading)
        records = dataclasses.replace(records, links=table_of("links", links))
        if not options.annotations:
            records = _with_spans(records, _match_terms(records.documents, terms))
    if options.annotations:
        annotations = read_annotations(Path(options.annotations), reading)
        records = with_character_spans(records, annotations, "annotations", reading)
    if len(records.documents):
        source = options.annotations or options.lexicon
        message = f"{source} marks no concept in any note. Check its terms or note ids."
        reading.findings.refuse_unless("a concept", len(records.spans) > 0, message)
    return dataclasses.replace(records, rows=dict(reading.rows), dropped=dict(sorted(reading.dropped.items())))


def with_character_spans(records: Cohort, annotations: pd.DataFrame, table: str, reading: Reading) -> Cohort:
    """Turns annotations that count characters into spans that count words.

    `annotations` has note_id, concept, and start and end as character offsets.
    """
    if annotations.empty:
        return records
    notes = records.documents
    note_ids = notes.note_id.astype("string")
    annotated_ids = note_ids[note_ids.isin(annotations.note_id)].dropna()
    if annotated_ids.duplicated().any():
        raise InputError("Annotations need each note to have its own id. Add a note_id column to the notes.")

    is_whole = annotations.notna().all(axis=1)
    note = annotations.note_id.map(pd.Series(annotated_ids.index, annotated_ids)).where(is_whole)
    reading.dropped[f"{table}: {_UNKNOWN_NOTE}"] += int(note.isna().sum())
    frames = []
    for number, note_annotations in annotations[note.notna()].groupby(note.dropna().astype(int)):
        frames.append(_word_spans(number, notes.text.iloc[number], note_annotations))
        reading.dropped[f"{table}: {_OUTSIDE_NOTE}"] += len(note_annotations) - len(frames[-1])
    reading.dropped = +reading.dropped  # A Counter's unary plus removes the reasons that counted no row.
    return dataclasses.replace(_with_spans(records, frames), dropped=dict(sorted(reading.dropped.items())))


def _word_spans(note: int, body: str, annotations: pd.DataFrame) -> pd.DataFrame:
    """Finds the words that one note's annotations touch, and leaves out those that touch none."""
    first_characters = word_starts(body)
    start = np.maximum(np.searchsorted(first_characters, annotations.start, side="right") - 1, 0)
    stop = np.searchsorted(first_characters, annotations.end)
    starts_inside = ((annotations.start >= 0) & (annotations.start < len(body))).to_numpy()
    spans = pd.DataFrame({"note": note, "start": start, "stop": stop, "concept": annotations.concept})
    return spans[starts_inside & (stop > start)]


def _match_terms(notes: pd.DataFrame, terms: pd.DataFrame) -> list[pd.DataFrame]:
    """Searches the notes for a lexicon's terms, and gives the spans."""
    if notes.empty:
        return []
    matcher = Matcher(terms.term)
    concepts = terms.concept.to_numpy(object)
    frames = []
    for first_note, texts in blocks(notes.text, np.arange(len(notes))):
        words = Words.of(texts)
        matches = matcher.find(words)
        note = words.text[matches.start]
        first_word = words.text_starts(len(texts))[note]
        columns = {
            "note": note + first_note,
            "start": matches.start - first_word,
            "stop": matches.stop - first_word,
            "concept": concepts[matches.phrase],
        }
        frames.append(pd.DataFrame(columns))
    return frames


def _with_spans(records: Cohort, frames: list[pd.DataFrame]) -> Cohort:
    """Sets a cohort's spans, from some whose `note` is a row of its documents."""
    if not frames:
        return records
    return dataclasses.replace(records, spans=spans_of(records.documents, pd.concat(frames).drop_duplicates()))
