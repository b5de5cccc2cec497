"""Marks concepts in notes, from a user's lexicon or from annotations made elsewhere."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.base import Records, no_spans
from mpvaa_jax.records.notes.annotations import read_annotations
from mpvaa_jax.records.notes.lexicons import read_lexicon
from mpvaa_jax.records.notes.words import Matcher, Words, blocks, word_starts
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.reading import Reading

_UNKNOWN_NOTE = "unknown note, or no concept or position"
_OUTSIDE_NOTE = "position outside its note"


def add_concepts(records: Records, reading: Reading) -> Records:
    """Applies `data.lexicon` and `data.annotations`.

    With both, the annotations give the spans and the lexicon ties their concepts to codes.
    """
    options = reading.options
    if not (options.lexicon or options.annotations):
        return records
    if options.lexicon:
        terms, links = read_lexicon(Path(options.lexicon), records.codes.code.cat.categories, reading)
        records = dataclasses.replace(records, links=links)
        if not options.annotations:
            spans = _match_terms(records.notes, terms)
            records = dataclasses.replace(records, spans=spans, other_spans=_match_terms(records.other_notes, terms))
    if options.annotations:
        annotations = read_annotations(Path(options.annotations), reading)
        records = with_character_spans(records, annotations, "annotations", reading)
    if len(records.notes) or len(records.other_notes):
        source = options.annotations or options.lexicon
        message = f"{source} marks no concept in any note. Check its terms or note ids."
        reading.findings.refuse_unless("a concept", len(records.spans) + len(records.other_spans) > 0, message)
    return dataclasses.replace(records, rows=dict(reading.rows), dropped=dict(sorted(reading.dropped.items())))


def with_character_spans(records: Records, annotations: pd.DataFrame, table: str, reading: Reading) -> Records:
    """Turns annotations that count characters into spans that count words.

    `annotations` has note_id, concept, and start and end as character offsets.
    """
    if annotations.empty:
        return records
    note_ids = records.notes.note_id.astype("string")
    if note_ids[note_ids.isin(annotations.note_id)].dropna().duplicated().any():
        raise InputError("Annotations need each note to have its own id. Add a note_id column to the notes.")
    is_whole = annotations.notna().all(axis=1)
    note = _annotated_notes(records.notes, annotations).where(is_whole)
    other_note = _annotated_notes(records.other_notes, annotations).where(is_whole & note.isna())
    reading.dropped[f"{table}: {_UNKNOWN_NOTE}"] += int((note.isna() & other_note.isna()).sum())

    def spans_of(notes: pd.DataFrame, row: pd.Series) -> pd.DataFrame:
        frames = []
        for number, note_annotations in annotations[row.notna()].groupby(row.dropna().astype(int)):
            spans = _word_spans(number, notes.text.iloc[number], note_annotations)
            reading.dropped[f"{table}: {_OUTSIDE_NOTE}"] += len(note_annotations) - len(spans)
            frames.append(spans)
        return _spans_table(frames)

    spans = spans_of(records.notes, note)
    other_spans = spans_of(records.other_notes, other_note)
    reading.dropped = +reading.dropped  # A Counter's unary plus removes the reasons that counted no row.
    dropped = dict(sorted(reading.dropped.items()))
    return dataclasses.replace(records, spans=spans, other_spans=other_spans, dropped=dropped)


def _annotated_notes(notes: pd.DataFrame, annotations: pd.DataFrame) -> pd.Series:
    """Gives each annotation's row in the notes, or NaN unless exactly one has its id."""
    note_ids = notes.note_id.astype("string")
    note_by_id = pd.Series(note_ids.index, index=note_ids)
    return annotations.note_id.map(note_by_id[~note_ids.duplicated(keep=False).to_numpy()])


def _word_spans(note: int, body: str, annotations: pd.DataFrame) -> pd.DataFrame:
    """Finds the words that one note's annotations touch, and leaves out those that touch none."""
    first_characters = word_starts(body)
    start = np.maximum(np.searchsorted(first_characters, annotations.start, side="right") - 1, 0)
    stop = np.searchsorted(first_characters, annotations.end)
    starts_inside = ((annotations.start >= 0) & (annotations.start < len(body))).to_numpy()
    spans = pd.DataFrame({"note": note, "start": start, "stop": stop, "concept": annotations.concept})
    return spans[starts_inside & (stop > start)]


def _match_terms(notes: pd.DataFrame, terms: pd.DataFrame) -> pd.DataFrame:
    """Searches the notes for a lexicon's terms, and gives the spans."""
    if notes.empty:
        return no_spans()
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
    return _spans_table(frames)


def _spans_table(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Joins spans into one sorted table without repeats."""
    if not frames:
        return no_spans()
    spans = pd.concat(frames).drop_duplicates()
    spans = spans.sort_values(["note", "start", "stop", "concept"], ignore_index=True)
    concept = text.categorical(np.arange(len(spans)), spans.concept)
    concept = text.concatenate([concept])  # This sorts the categories.
    return spans.astype({"note": np.int32, "start": np.int32, "stop": np.int32}).assign(concept=concept)
