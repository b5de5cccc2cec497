"""The rows that a predictor is asked about, with the columns that name them as the user did."""

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from mpvaa_jax.readers.queries import QueryTable, is_word, read_queries
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records.cohort import Cohort, check_is_cohort

_MEDS_LABEL = "boolean_value"
_PLAIN_INTEGER = r"-?[1-9]\d{0,17}|0"
"""An id that fits in 64 bits, and reads the same once it is a number."""


def subject_ids(patient_ids: pd.Series) -> Shaped[np.ndarray, " cases"]:
    """Gives the ids as integers, as MEDS has them, unless that would change one."""
    if patient_ids.str.fullmatch(_PLAIN_INTEGER).all():
        return patient_ids.to_numpy(np.int64)
    return patient_ids.to_numpy(object)


def read_with_keys(cohort: Cohort, at: TableLike) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Gives the queries, and the columns that lead their predictions. meds-evaluation needs boolean_value there."""
    check_is_cohort(cohort)
    if is_word(at):
        queries = read_queries(at, cohort)
        return queries, queries.astype(str)

    table = QueryTable(at, cohort, "times")
    labels = [_MEDS_LABEL] if _MEDS_LABEL in table.header else []
    text_ids: set[str] = set()

    def convert(chunk: Chunk) -> dict[str, object]:
        text_ids.update(key for key, name in table.key_names.items() if chunk.stores_text(name))
        return {name: chunk.flags(name) for name in labels}

    queries = table.read(labels, convert)
    keys = queries[list(table.key_names)].copy()
    if "time" in keys and cohort.dated:
        keys["time"] = dates.timestamps(keys.time.to_numpy())
    for key in {"patient_id", "visit_id"}.intersection(keys):
        # An id goes back as the number that it came as, and MEDS has only numbers.
        if (key not in text_ids or table.key_names[key] == "subject_id") and keys[key].notna().all():
            keys[key] = subject_ids(keys[key])
    if labels and queries[_MEDS_LABEL].notna().any():
        keys[_MEDS_LABEL] = queries[_MEDS_LABEL].astype("boolean" if queries[_MEDS_LABEL].hasnans else bool)
    return queries, keys.rename(columns=table.key_names)
