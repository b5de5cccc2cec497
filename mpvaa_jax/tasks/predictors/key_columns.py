"""The rows that a predictor is asked about, with the columns that name them as the user did."""

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from mpvaa_jax.records.cohort import Cohort, check_is_cohort
from mpvaa_jax.records.moments import MomentTable, is_word, read_moments
from mpvaa_jax.records.tables import dates
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import TableLike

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
        moments = read_moments(at, cohort)
        return moments, moments.astype(str)

    table = MomentTable(at, cohort, "times")
    labels = [_MEDS_LABEL] if _MEDS_LABEL in table.header else []
    text_ids: set[str] = set()

    def convert(chunk: Chunk) -> dict[str, object]:
        text_ids.update(key for key, name in table.key_names.items() if chunk.stores_text(name))
        return {name: chunk.flags(name) for name in labels}

    moments = table.read(labels, convert)
    keys = moments[list(table.key_names)].copy()
    if "time" in keys and cohort.dated:
        keys["time"] = dates.timestamps(keys.time.to_numpy())
    for key in {"patient_id", "visit_id"}.intersection(keys):
        # An id goes back as the number that it came as, and MEDS has only numbers.
        if (key not in text_ids or table.key_names[key] == "subject_id") and keys[key].notna().all():
            keys[key] = subject_ids(keys[key])
    if labels and moments[_MEDS_LABEL].notna().any():
        keys[_MEDS_LABEL] = moments[_MEDS_LABEL].astype("boolean" if moments[_MEDS_LABEL].hasnans else bool)
    return moments, keys.rename(columns=table.key_names)
