"""Streams MEDS events together with what their codes mean."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.records.formats.meds.meanings import BILLED, Meaning, interpreter
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import Table

_BILLING_SYSTEMS = ["ICD9", "ICD10", BILLED]


@dataclass(frozen=True)
class RowMeanings:
    """The fields of `Meaning` for each row of a chunk, each [rows]."""

    role: pd.Categorical
    code: pd.Categorical
    system: pd.Categorical
    name: pd.Categorical

    @functools.cached_property
    def is_diagnosis(self) -> Bool[np.ndarray, " rows"]:
        """Which rows are diagnoses, [rows]."""
        return np.asarray(self.role == "diagnosis")

    @functools.cached_property
    def billed(self) -> Bool[np.ndarray, " rows"]:
        """Which rows come from billing, and so are not known before discharge, [rows]."""
        return self.is_diagnosis | self.system.isin(_BILLING_SYSTEMS)


def meanings_table(meanings: Iterable[Meaning]) -> pd.DataFrame:
    """Lays meanings out as a table.

    Args:
        meanings: One for each row.

    Returns:
        A column of text for each field of `Meaning`.
    """
    return pd.DataFrame(list(meanings), columns=Meaning._fields, dtype="string")


def interpreted_chunks(table: Table, optional: list[str]) -> Iterator[tuple[Chunk, RowMeanings]]:
    """Streams the events, and interprets each distinct code of a chunk once.

    Args:
        table: The events, with subject_id, time and code.
        optional: The other columns to read, where the table has them.

    Yields:
        Each chunk, and what its rows mean.

    Raises:
        InputError: A column is missing, or `data.meds_prefixes` is malformed.
    """
    interpret = interpreter(table.reading.options.meds_prefixes)
    for chunk in table.chunks(["subject_id", "time", "code"], optional):
        code = chunk.text("code")
        distinct = meanings_table(map(interpret, code.categories))
        by_row = {field: text.categorical(code.codes, distinct[field]) for field in Meaning._fields}
        yield chunk, RowMeanings(**by_row)
