"""Streams MEDS events together with what their codes mean."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.arrays import pair_keys, split_pair_keys
from mpvaa_jax.readers.formats.meds.meanings import Meaning, interpreter
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.timing import BILLING_SYSTEMS
from mpvaa_jax.records import categories

_FROM_BILLING = rf"^(?:PROCEDURE//)?{BILLING_SYSTEMS}(?:/|$)"
_STATIC = r"^(?:MIMIC_IV_)?(?:RACE|ETHNICITY|GENDER|SEX|LANGUAGE)(?:/|$)"
_DISCHARGE_SUMMARY = r"^NOTE.*DISCHARGE|^LOINC/18842-5$"


@dataclass(frozen=True)
class RowMeanings:
    """The fields of `Meaning` for each row of a chunk, and what else its code tells. Each is [rows]."""

    role: pd.Categorical
    code: pd.Categorical
    system: pd.Categorical
    name: pd.Categorical
    unit: pd.Categorical
    is_billing: Bool[np.ndarray, " rows"]
    is_summary: Bool[np.ndarray, " rows"]
    may_be_static: Bool[np.ndarray, " rows"]
    """Which codes are known to describe a patient from the first, if they have no time."""


def meanings_table(meanings: Iterable[Meaning]) -> pd.DataFrame:
    """Lays meanings out as a table, with a column of text for each field."""
    return pd.DataFrame(list(meanings), columns=Meaning._fields, dtype="string")


def interpreted_chunks(table: Table, optional: list[str]) -> Iterator[tuple[Chunk, RowMeanings]]:
    """Yields each chunk of events and what its rows mean. It interprets each distinct code of a chunk once."""
    interpret = interpreter(table.reading.options.meds_prefixes)
    static = "|".join([_STATIC, *(f"^{re.escape(prefix)}" for prefix in table.reading.options.meds_static)])
    for chunk in table.chunks(["subject_id", "time", "code"], [*optional, "table"]):
        code = chunk.text("code")
        source = chunk.text("table")
        pair, pairs = pd.factorize(pair_keys(code.codes.astype(np.int32) + 1, source.codes.astype(np.int32) + 1))
        code_places, source_places = split_pair_keys(pairs)
        codes = np.append("", code.categories.to_numpy(object))[code_places]
        sources = np.append("", source.categories.to_numpy(object))[source_places]
        distinct = meanings_table(map(interpret, codes, sources))
        by_row = {field: categories.categorical(pair, distinct[field]) for field in distinct}
        flags = {
            "is_billing": categories.matches(code, _FROM_BILLING),
            "is_summary": categories.matches(code, _DISCHARGE_SUMMARY),
            "may_be_static": categories.matches(code, static) | categories.matches(source, "^person$"),
        }
        yield chunk, RowMeanings(**by_row, **flags)
