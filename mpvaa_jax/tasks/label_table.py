"""A table of labels as moments and numbers."""

import dataclasses
import functools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.queries import QueryTable
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.numbers import parse_flags, parse_numbers
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.tasks.label_layout import (
    INDICATOR_PREFIX,
    LABEL_COLUMNS,
    MOST_CLASSES,
    LabelLayout,
    find_layout,
    members_of,
    without_currency,
)


@dataclass(frozen=True, eq=False)
class LabelTable:
    """Labels of any kind, in the order of their rows.

    Attributes:
        kind: "binary", "multiclass", "multilabel", "regression" or "survival".
        moments: What each label is about, as `QueryTable.read` gives it.
        truth: The labels, with NaN in a row that has none, [rows, columns]. Binary and regression labels have one
            column. Multiclass and multilabel ones have 1 or 0 for each class. Survival has the duration, and then 1
            if the event ended it or 0 if it was censored.
        classes: The names of the classes, if the kind has any.
        unit: The unit of any durations, if the table gives it.
    """

    kind: str
    queries: pd.DataFrame
    truth: Float[np.ndarray, "rows columns"]
    classes: tuple[str, ...] = ()
    unit: str = ""

    @property
    def has_label(self) -> Bool[np.ndarray, " rows"]:
        """Which rows have a label, [rows]."""
        return ~np.isnan(self.truth).any(axis=1)

    def with_classes(self, classes: Sequence[str]) -> "LabelTable":
        """Lays the labels out over a predictor's classes."""
        if not classes:
            return self
        by_letters = {_letters(name): name for name in classes}
        own = [name if name in classes else by_letters.get(_letters(name), name) for name in self.classes]
        unknown = [name for name in own if name not in classes]
        if unknown:
            raise InputError(f"The labels have the class {unknown[0]!r}, which the predictor was not fitted on.")
        truth = pd.DataFrame(self.truth, columns=own).reindex(columns=list(classes), fill_value=0.0)
        return dataclasses.replace(
            self, truth=np.where(self.has_label[:, None], truth.to_numpy(float), np.nan), classes=tuple(classes)
        )


def _letters(name: str) -> str:
    """Gives what all spellings of one class share."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _flags(chunk: Chunk, name: str, problem: str) -> Float[np.ndarray, " rows"]:
    """Reads yes or no, and refuses any other value in the words of `problem`."""
    column = categories.relabel(chunk.text(name), categories.without_missing)
    flags = categories.per_row(column, parse_flags(categories.labels(column)), np.nan)
    is_neither = np.isnan(flags) & ~column.isna()
    if is_neither.any():
        chunk.fail(name, is_neither, problem)
    return flags


def _check_all_or_none(chunk: Chunk, columns: dict[str, np.ndarray]) -> None:
    """Refuses a row that has only part of a label."""
    has_some = ~np.isnan(list(columns.values())).all(axis=0)
    for name, values in columns.items():
        if (has_some & np.isnan(values)).any():
            chunk.fail(name, has_some & np.isnan(values), "is missing, though the row has the rest of its label.")


def _survival_columns(chunk: Chunk) -> dict[str, np.ndarray]:
    duration = chunk.numbers("duration")
    if (duration < 0).any():
        chunk.fail("duration", duration < 0, "is negative. A duration counts from the row's time.")
    problem = "is not 1 for an event, or 0 for censoring. Competing risks are not a supported kind of label."
    return {"duration": duration, "event": _flags(chunk, "event", problem)}


def _class_lists(chunk: Chunk, name: str) -> pd.Categorical:
    """Reads lists of classes as text. An empty cell is an empty list, and NULL and its like are missing."""
    column = chunk.text(name)
    lists = [members_of(value) for value in categories.labels(column)]
    repeats = categories.per_row(column, np.array([len(set(names)) < len(names) for names in lists], bool), False)
    if repeats.any():
        problem = f"names a class twice. For a 1 or 0 for each label, give columns named {INDICATOR_PREFIX}NAME."
        chunk.fail(name, repeats, problem)
    return column


def _convert(layout: LabelLayout, chunk: Chunk) -> dict[str, object]:
    """Reads a chunk's labels: as text if a column names classes, and otherwise as numbers."""
    first = layout.columns[0]
    if layout.kind == "binary":
        problem = "is not 1, 0, true or false. For another kind of label, set eval.label_kind."
        return {first: _flags(chunk, first, problem)}
    if layout.kind == "regression":
        return {first: chunk.numbers_within(first, without_currency)}
    if layout.kind == "multiclass":
        return {first: categories.relabel(chunk.text(first), _class_names)}
    if first in LABEL_COLUMNS and layout.kind == "multilabel":
        return {first: _class_lists(chunk, first)}
    if layout.kind == "survival":
        columns = _survival_columns(chunk)
    else:
        columns = {name: chunk.flags(name) for name in layout.columns}
    _check_all_or_none(chunk, columns)
    return dict(columns)


def _class_names(values: pd.Series) -> pd.Series:
    """Makes 2.0 the same class as 2, since a missing value turns a column of whole numbers into floats."""
    return categories.without_missing(values).str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)


def _indicators(cells: pd.Series, layout: LabelLayout) -> tuple[Float[np.ndarray, "rows classes"], tuple[str, ...]]:
    """Turns each row's class, or its list of classes, into a 1 or a 0 for every class."""
    if layout.kind == "multilabel":
        if cells.isna().any():
            warn(f"{cells.isna().sum():,} rows of the labels are empty, and count as having none of the classes.")
        cells = categories.without_missing(cells.fillna("|"))
    cell, distinct = pd.factorize(cells)
    lists = [members_of(value) if layout.kind == "multilabel" else [value] for value in distinct]
    rows_with = Counter[str]()
    for members, count in zip(lists, np.bincount(cell[cell >= 0]), strict=True):
        rows_with.update(dict.fromkeys(members, count))
    # The commonest spelling of a class comes last, and so names it.
    spelling = {_letters(name): name for name in sorted(sorted(rows_with), key=rows_with.__getitem__)}
    lists = [[spelling[_letters(name)] for name in members] for members in lists]
    names = pd.Series(sorted(spelling.values()), dtype="string")
    if len(names) > MOST_CLASSES:
        raise InputError(f"The labels have {len(names):,} classes, and at most {MOST_CLASSES} are supported.")
    # Numbers go in their own order, before any words.
    classes = tuple(names.iloc[np.argsort(parse_numbers(names, settle=lambda value: "."), kind="stable")])
    by_value = [[float(name in members) for name in classes] for members in lists]
    rows = np.array([*by_value, [np.nan] * len(classes)])
    if not classes:
        return np.full((len(cell), 1), np.nan), classes
    return rows[cell], classes


def read_labels(source: TableLike, cohort: Cohort, kind: str = "auto", *, timeless: bool = False) -> LabelTable:
    """Reads a table of labels with the cohort's options for ids and dates. Repeats and contradictions get no label.

    Examples:
        >>> table = pd.DataFrame({"visit_id": ["a", "b", "c"], "label": ["home", "hospice", None]})
        >>> labels = read_labels(table, mpvaa.read("data/records"))
        >>> labels.kind, labels.classes, labels.truth.tolist()
        ('multiclass', ('home', 'hospice'), [[1.0, 0.0], [0.0, 1.0], [nan, nan]])
    """
    table = QueryTable(source, cohort, "labels", LABEL_COLUMNS, timeless=timeless)
    layout = find_layout(table, kind)
    rows = table.read(layout.columns, functools.partial(_convert, layout))
    queries = rows.drop(columns=list(layout.columns))
    first = layout.columns[0]
    if layout.kind in ("multiclass", "multilabel") and first in LABEL_COLUMNS:
        return _each_history_once(LabelTable(layout.kind, queries, *_indicators(rows[first], layout)))
    classes = tuple(name.removeprefix(INDICATOR_PREFIX) for name in layout.columns if name not in LABEL_COLUMNS)
    truth = rows[list(layout.columns)].to_numpy(float)
    return _each_history_once(LabelTable(layout.kind, queries, truth, classes, layout.unit))


def _each_history_once(table: LabelTable) -> LabelTable:
    """Takes the label off each row that repeats another, and off all the rows of a history whose labels disagree."""
    keys = table.queries[["visit_id"]] if "visit_id" in table.queries else table.queries
    rows = np.flatnonzero(table.has_label)
    history = keys.iloc[rows].groupby(list(keys), sort=False).ngroup().to_numpy()
    is_repeat = pd.DataFrame(table.truth[rows]).assign(history=history).duplicated().to_numpy()
    disagrees = np.bincount(history[~is_repeat])[history] > 1
    if 2 * disagrees.sum() > len(rows):
        raise InputError(
            f"{disagrees.sum():,} of {len(rows):,} labels disagree with another for the same history. Give one row for "
            f"each history, and a file for each task. Several classes go in columns named {INDICATOR_PREFIX}NAME."
        )
    if not (is_repeat | disagrees).any():
        return table
    warn(
        f"{(is_repeat & ~disagrees).sum():,} labels repeat an earlier row, and {disagrees.sum():,} disagree with "
        "another for the same history. They are left out."
    )
    truth = table.truth.copy()
    truth[rows[is_repeat | disagrees]] = np.nan
    return dataclasses.replace(table, truth=truth)
