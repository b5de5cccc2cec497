"""Derives the tables of codes, labs and notes, in which each row lies in a finished visit.

In each, `visit` is a row of `cohort.visits`, and `time` is when hindsight says that the row became known.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.records import categories
from mpvaa_jax.records.schema import CODE_PREFIXES, IN_WORDS, LAB


def starts_with(code: pd.Series, prefixes: str | tuple[str, ...]) -> Bool[np.ndarray, " events"]:
    """Finds the events of some kinds, by how their codes start."""
    return categories.per_row(code.array, code.cat.categories.str.startswith(prefixes).astype(bool), False)


def _in_visits(table: pd.DataFrame, columns: list[str], prefixes: str | tuple[str, ...] = "") -> pd.DataFrame:
    """Takes some columns of the rows that have a visit, with that visit and their time."""
    visit = table.hindsight_visit_id.array.codes
    is_wanted = (visit >= 0) & (starts_with(table.code, prefixes) if prefixes else True)
    rows = {name: table[name].array[is_wanted] for name in columns}
    rows |= {name: categories.concatenate([column]) for name, column in rows.items() if column.dtype == "category"}
    time = table.hindsight_time.to_numpy()[is_wanted]
    return pd.DataFrame({"visit": visit[is_wanted].astype(np.int32), **rows, "time": time}, copy=False)


def codes_in_visits(events: pd.DataFrame) -> pd.DataFrame:
    """Keeps each code once in a visit, at the time that it was first known."""
    return _in_visits(events, ["code"], CODE_PREFIXES).groupby(["visit", "code"], observed=True).min().reset_index()


def sources_in_visits(events: pd.DataFrame) -> pd.DataFrame:
    """Lists the distinct source values behind each visit's mapped codes."""
    rows = _in_visits(events[events.source.notna()], ["code", "source"])
    return rows.drop(columns="time").drop_duplicates(ignore_index=True)


def labs_in_visits(events: pd.DataFrame) -> pd.DataFrame:
    """Parts each result's item from its words."""
    rows = _in_visits(events, ["code", "value", "level"], LAB)
    code = rows.code.array
    parts = [key.removeprefix(LAB).partition(IN_WORDS) for key in code.categories.tolist()]
    item = categories.concatenate([categories.categorical(code.codes, [item for item, _, _ in parts])])
    words = categories.concatenate(
        [categories.categorical(code.codes, pd.Series([words or None for _, _, words in parts]))]
    )
    return rows.assign(item=item, text=words)[["visit", "item", "value", "text", "level", "time"]]


def notes_in_visits(documents: pd.DataFrame) -> pd.DataFrame:
    """Keeps the notes that have a visit."""
    return _in_visits(documents, ["note_id", "text"])
